"""Each family and each module of sentence-transformers, against Transformers in float32."""

import json

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from depthbatch import LLM
from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.frontend.encoding import EncodeParams
from tests.encoders.tiny import (
    FAMILIES,
    WORDS,
    add_modules,
    hidden_states,
    scores,
    texts,
    tiny_encoder,
    vectors,
    write_json,
)

TEXTS = texts(1, 7, 290, 40, 17)
CLASSIFIER = "ModelForSequenceClassification"


def exact(folder, **options):
    return LLM(folder, dtype="float32", threads=1, **options)


def assert_close(ours, expected):
    np.testing.assert_allclose(ours, np.array(expected), atol=1e-4, rtol=1e-4)


def unit(x):
    return x / np.linalg.norm(x, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    ("family", "head", "changes"),
    [
        *((family, "Model", {}) for family in FAMILIES),
        ("bert", "ModelForMaskedLM", {"hidden_act": "relu", "layer_norm_eps": 0.1}),
        ("xlm-roberta", "ModelForMaskedLM", {"hidden_act": "gelu_new", "type_vocab_size": 2}),
    ],
)
def test_vectors_match_transformers(tmp_path, family, head, changes):
    model, tokenizer = tiny_encoder(tmp_path, family, head, **changes)
    inputs = [*TEXTS, "w1 [PAD] w2"]  # which RoBERTa's positions pass over
    ids, results = tokenizer(inputs)["input_ids"], exact(tmp_path).embed(inputs)
    assert [result.prompt_token_ids for result in results] == ids
    states = [hidden_states(model, each) for each in ids]
    assert_close(vectors(results), [x[-1] if family == "qwen3" else x.mean(0) for x in states])


@pytest.mark.parametrize("family", FAMILIES)
def test_scores_match_transformers_whole_and_cut(tmp_path, family):
    model, tokenizer = tiny_encoder(tmp_path, family, CLASSIFIER, num_labels=1)
    llm, [query] = exact(tmp_path), texts(9, seed=1)
    for limit in (300, 16):
        results = llm.score(query, TEXTS, truncate_prompt_tokens=limit)
        pairs = [
            tokenizer(query, text, truncation=True, max_length=limit, return_tensors="pt")
            for text in TEXTS
        ]
        assert [r.prompt_token_ids for r in results] == [p.input_ids[0].tolist() for p in pairs]
        assert_close(scores(results), [model(**p).logits.sigmoid().item() for p in pairs])


@pytest.mark.parametrize("is_tied", [False, True])
def test_a_decoder_scores_by_yes_against_no(tmp_path, is_tied):
    model, _ = tiny_encoder(tmp_path, "qwen3", "ModelForCausalLM", tie_word_embeddings=is_tied)
    results = exact(tmp_path, convert="classify").score("w1 w2", ["w3", "w4 w5 w6"])
    for result, document in zip(results, ([9], [10, 11, 12]), strict=True):
        words = [token for token in result.prompt_token_ids if token >= WORDS.index("w0")]
        assert words[:2] == [7, 8] and words[2:] == document[:-1]  # the last abuts <|im_end|>
        logits = model(torch.tensor([result.prompt_token_ids])).logits[0, -1]
        assert_close(result.outputs.score, logits[[4, 5]].softmax(0)[0].item())


@pytest.mark.parametrize("family", ["mpnet", "qwen3"])
@pytest.mark.parametrize("options", [{"dtype": "float32"}, {}, {"quantization": "int8"}], ids=str)
def test_a_vector_has_the_same_bits_in_any_batch(tmp_path, family, options):
    tiny_encoder(tmp_path, family)
    add_modules(tmp_path, Pooling={"pooling_mode": "mean"}, Normalize=None)
    inputs = texts(*range(1, 40, 3), 270, 290, 64)
    lone = LLM(tmp_path, threads=1, policy="none", **options)
    expected = np.concatenate([vectors(lone.embed(text)) for text in inputs])
    assert (expected * vectors(exact(tmp_path).embed(inputs))).sum(1).min() > 0.995
    for threads, rows in ((2, 2000), (3, 50)):
        llm = LLM(tmp_path, threads=threads, max_num_batched_tokens=rows, **options)
        np.testing.assert_array_equal(vectors(llm.embed(inputs[::-1]))[::-1], expected)


@pytest.fixture
def bert(tmp_path):
    """A function from a text to its tokens' vectors."""
    model, tokenizer = tiny_encoder(tmp_path)
    return lambda text: hidden_states(model, tokenizer(text)["input_ids"])


def test_every_pooling_joined_in_the_old_files_order(tmp_path, bert):
    modes = "lasttoken", "weightedmean_tokens", "mean_sqrt_len_tokens", "mean_tokens", "max_tokens"
    add_modules(tmp_path, Pooling={f"pooling_mode_{m}": True for m in (*modes, "cls_token")})
    x = bert(TEXTS[1])
    weighted = np.average(x, 0, np.arange(1, len(x) + 1))
    expected = x[0], x.max(0), x.mean(0), x.sum(0) / 3, weighted, x[-1]
    assert_close(vectors(exact(tmp_path).embed(TEXTS[1]))[0], np.concatenate(expected))


def test_a_dense_head_a_norm_and_dimensions(tmp_path, bert):
    dense = {"in_features": 48, "out_features": 21}
    add_modules(tmp_path, Pooling={"pooling_mode": "cls"}, Dense=dense, Normalize=None)
    weight = np.random.default_rng(0).normal(0, 0.1, (21, 49)).astype("f")
    tensors = {"linear.weight": weight[:, 1:].copy(), "linear.bias": weight[:, 0].copy()}
    save_file(tensors, tmp_path / "2_Dense" / "model.safetensors")
    expected = np.tanh([weight @ [1, *bert(text)[0]] for text in TEXTS])
    llm = exact(tmp_path)
    assert_close(vectors(llm.embed(TEXTS, dimensions=21)), unit(expected))
    with pytest.raises(RequestError, match="not trained for dimensions 8, only 21"):
        llm.embed("w1", dimensions=8)
    config = json.loads((tmp_path / "config.json").read_text())
    write_json(tmp_path, "config.json", config | {"matryoshka_dimensions": [8]})
    assert_close(vectors(exact(tmp_path).embed(TEXTS, dimensions=8)), unit(expected[:, :8]))


def test_prompts_case_and_the_length_limit(tmp_path, bert):
    add_modules(tmp_path, Pooling={"pooling_mode": "mean", "include_prompt": False})
    prompts = {"prompts": {"query": "w1 w2 ", "document": "w3 "}, "default_prompt_name": "document"}
    write_json(tmp_path, "config_sentence_transformers.json", prompts)
    write_json(tmp_path, "sentence_bert_config.json", {"max_seq_length": 6, "do_lower_case": True})
    llm = exact(tmp_path)
    assert_close(vectors(llm.embed("W9"))[0], bert("w3 w9")[2:].mean(0))
    assert_close(vectors(llm.embed("w9", prompt_name="query"))[0], bert("w1 w2 w9")[3:].mean(0))
    with pytest.raises(RequestError, match=r"length is 6 tokens. prompts\[1\] has 7 tokens"):
        llm.embed(["w1", "w4 w5 w6 w7"])
    cut = llm.embed("w4 w5 w6 w7", truncate_prompt_tokens=-1)
    assert_close(vectors(cut)[0], bert("w3 w4 w5 w6")[2:].mean(0))


def test_without_special_tokens_only_the_prompt_is_left_out_of_pooling(tmp_path, bert):
    add_modules(tmp_path, Pooling={"pooling_mode": "mean", "include_prompt": False})
    params = EncodeParams(instruction="w1 w2 ", add_special_tokens=False)
    assert exact(tmp_path)._texts.embed(["w3 w4"], params, "input").unpooled == 2


def test_an_embedder_scores_by_cosine_and_generates_nothing(tmp_path, bert):
    llm, expected = exact(tmp_path), unit(np.array([bert(text).mean(0) for text in TEXTS]))
    assert_close(scores(llm.score(TEXTS[0], TEXTS)), expected @ expected[0])
    assert_close(scores(llm.score(TEXTS[:2], TEXTS[2:4])), (expected[:2] * expected[2:4]).sum(1))
    with pytest.raises(RequestError, match="is an embedder, and cannot generate text"):
        llm.generate("w1")


@pytest.mark.parametrize(
    ("modules", "config", "cause"),
    [
        ({"LSTM": None}, {}, "module 1 of modules.json is sentence_transformers.models.LSTM"),
        ({"Normalize": None}, {}, "Normalize in 1_Normalize, which is not implemented there"),
        ({"Pooling": {"pooling_mode": "median"}}, {}, "pooling_mode"),
        ({}, {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ({}, {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ({}, {"architectures": ["BertForTokenClassification"]}, "BertForTokenClassification"),
        ({}, {"architectures": ["BertForSequenceClassification"]}, "one label"),
        ({}, {"num_hidden_layers": 1}, "encoder.layer.1"),
    ],
)
def test_what_would_change_the_answer_is_refused_by_name(tmp_path, bert, modules, config, cause):
    add_modules(tmp_path, **modules)
    write_json(tmp_path, "config.json", json.loads((tmp_path / "config.json").read_text()) | config)
    with pytest.raises(ConfigError, match=cause):
        exact(tmp_path)
