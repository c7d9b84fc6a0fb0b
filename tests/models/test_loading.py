"""What we don't implement is refused by name, and a damaged checkpoint says what is wrong."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from depthbatch import LLM, SamplingParams
from depthbatch.core.errors import ConfigError, RequestError
from tests.support import GOLDEN, HI, answer, edited_copy, run

GREEDY = SamplingParams(max_tokens=8, temperature=0, ignore_eos=True, logprobs=0)


def with_tensors(folder, change, family="ouro", **config):
    tensors = load_file(edited_copy(GOLDEN / family, folder, **config) / "model.safetensors")
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}
    change(tensors)
    save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize(
    ("family", "changes", "named"),
    [
        (
            "ouro",
            {"model_type": "gemma2", "architectures": ["Gemma2ForCausalLM"]},
            "Gemma2For.*gpt_oss",
        ),
        ("ouro", {"architectures": ["OuroForSequenceClassification"]}, "SequenceClassification"),
        ("ouro", {"rope_scaling": {"type": "longrope"}}, "short_factor is missing"),
        ("ouro", {"rope_parameters": {"rope_type": "dynamic"}}, "dynamic"),
        ("ouro", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("ouro", {"hidden_act": "gelu"}, "gelu"),
        ("ouro", {"mlp_bias": True}, "mlp_bias"),
        ("ouro", {"use_sliding_window": True}, "use_sliding_window"),
        ("ouro", {"quantization_config": {"quant_method": "hqq"}}, "quantization_config"),
        ("ouro", {"early_exit_threshold": 0.5}, "early_exit_threshold"),
        ("ouro", {"early_exit_step": 0}, "early_exit_step"),
        ("ouro", {"hidden_size": None}, "hidden_size is missing"),
        ("ouro", {"num_hidden_layers": "3"}, "num_hidden_layers is '3'"),
        ("ouro", {"num_key_value_heads": 3}, "num_key_value_heads"),
        ("ouro", {"num_hidden_layers": 4, "layer_types": None}, "no tensor model.layers.3"),
        ("ouro", {"num_hidden_layers": 2, "layer_types": None}, "such as model.layers.2"),
        ("ouro", {"intermediate_size": 128}, r"gate_proj.weight has shape \[160, 64\]"),
        ("nanbeige", {"loop_share_kv": True}, "loop_share_kv"),
        ("nanbeige", {"emb_neighbor_num": 2}, "emb_neighbor_num"),
        ("huginn", {"bias": True}, "bias"),
        ("huginn", {"injection_type": "add"}, "injection_type"),
    ],
    ids=str,
)
def test_configs_that_are_refused(tmp_path, family, changes, named):
    with pytest.raises(ConfigError, match=named):
        LLM(edited_copy(GOLDEN / family, tmp_path, **changes))


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"depth": 5}, "depth must be an integer from 1 to 4"),
        ({"exit_criterion": "cosine"}, "allowed: gate-cdf"),
        ({"exit_threshold": -1}, "exit_threshold"),
        ({"replay_depths": [1, 9]}, "replay_depths"),
        ({"max_model_len": 4096}, "context is 2048"),
        ({"max_num_seqs": 0}, "max_num_seqs"),
        ({"kv_cache_tokens": 10**13}, "no room for a cache"),
        ({"dtype": "int4"}, "choose from auto, float32, bfloat16"),
    ],
    ids=str,
)
def test_options_that_are_refused(options, named):
    with pytest.raises(ConfigError, match=named):
        LLM(GOLDEN / "ouro", **options)


@pytest.mark.parametrize("file", ["config.json", "model.safetensors", "tokenizer.json"])
def test_a_truncated_file_is_named(tmp_path, file):
    path = edited_copy(GOLDEN / "ouro", tmp_path) / file
    path.write_bytes(path.read_bytes()[:-200])
    with pytest.raises(ConfigError, match=file):
        LLM(tmp_path)


def test_missing_things_are_named(tmp_path):
    with pytest.raises(ConfigError, match="does not exist"):
        LLM(tmp_path / "absent")
    with pytest.raises(ConfigError, match=r"no config\.json"):
        LLM(tmp_path)
    shutil.copy(GOLDEN / "ouro/config.json", tmp_path)
    with pytest.raises(ConfigError, match="Only safetensors"):
        LLM(tmp_path)


def test_an_index_left_from_before_the_shards_were_merged(tmp_path):
    shards = {name: f"model-0000{i}-of-00002.safetensors" for i, name in enumerate("ab", 1)}
    edited_copy(GOLDEN / "ouro", tmp_path, "model.safetensors.index.json", weight_map=shards)
    merged, clean = (run(LLM(model), [7], GREEDY)[0] for model in (tmp_path, GOLDEN / "ouro"))
    assert answer(merged) == answer(clean)
    (tmp_path / "model.safetensors").rename(tmp_path / shards["a"])
    with pytest.raises(ConfigError, match=f"has no {shards['b']}"):
        LLM(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_editors_save_them(tmp_path, encoding):
    config = edited_copy(GOLDEN / "ouro", tmp_path) / "config.json"
    config.write_text(config.read_text(), encoding)
    (tmp_path / "mine.jinja").write_text("{{ messages[0].content }}é\r\n", encoding)
    llm = LLM(tmp_path, chat_template=tmp_path / "mine.jinja")
    assert answer(llm.chat(HI, GREEDY, progress=False)[0]) == answer(run(llm, "Hié", GREEDY)[0])


@pytest.mark.parametrize("family", ["ouro", "huginn", "nanbeige"])
def test_random_weights_need_only_a_config(tmp_path, family):
    shutil.copy(GOLDEN / family / "config.json", tmp_path / "shape.json")
    llm = LLM(tmp_path / "shape.json", random_weights=True)
    first, second = (result.outputs[0] for result in run(llm, [[1, 2, 3], [4]], GREEDY))
    assert (len(first.token_ids), first.text) == (8, "")
    assert first.logprobs != second.logprobs
    with pytest.raises(RequestError, match="send token ids"):
        run(llm, "text", GREEDY)


def test_generation_config_gives_defaults_and_stop_tokens(tmp_path):
    [greedy] = run(LLM(GOLDEN / "ouro"), [9, 8], GREEDY)
    tokens = greedy.outputs[0].token_ids
    file = "generation_config.json"
    llm = LLM(edited_copy(GOLDEN / "ouro", tmp_path, file, top_k=1, eos_token_id=[tokens[4]]))
    [output] = run(llm, [9, 8], None)[0].outputs
    assert output.token_ids == tokens[: tokens.index(tokens[4]) + 1]
    assert output.finish_reason == "stop"
    [own] = run(llm, [9, 8], SamplingParams(max_tokens=8, top_k=0, temperature=50, seed=1))
    assert own.outputs[0].token_ids[0] != tokens[0]
    llm = LLM(edited_copy(GOLDEN / "ouro", tmp_path, file, max_new_tokens=2))
    assert len(run(llm, [9, 8], None)[0].outputs[0].token_ids) == 2
    with pytest.raises(ConfigError, match="num_beams"):
        LLM(edited_copy(GOLDEN / "ouro", tmp_path, file, num_beams=4))


def test_huginn_may_leave_out_its_tied_head(tmp_path):
    folder = with_tensors(tmp_path, lambda tensors: tensors.pop("lm_head.weight"), "huginn")
    results = (run(LLM(model), [7], GREEDY)[0] for model in (folder, GOLDEN / "huginn"))
    assert answer(next(results)) == answer(next(results))


def test_integers_without_scales_are_refused(tmp_path):
    def quantize(tensors):
        tensors["lm_head.weight"] = tensors["lm_head.weight"].to(torch.int8)

    with pytest.raises(ConfigError, match=r"lm_head\.weight is stored as int8"):
        LLM(with_tensors(tmp_path, quantize))


def test_a_request_that_meets_nan_harms_no_other(tmp_path):
    def poison(tensors):
        tensors["model.embed_tokens.weight"][300] = torch.nan

    llm, prompt = LLM(with_tensors(tmp_path, poison)), list(range(40))
    results = run(llm, [[*prompt, 300], [5]], GREEDY)
    assert [result.outputs[0].finish_reason for result in results] == ["error", "length"]
    [expected] = run(LLM(GOLDEN / "ouro"), prompt, GREEDY)
    assert answer(run(llm, prompt, GREEDY)[0]) == answer(expected)


def test_float16_weights_are_not_rounded_silently(tmp_path, caplog):
    LLM(with_tensors(tmp_path, lambda t: t.update({name: x.half() for name, x in t.items()})))
    assert "--dtype float32" in caplog.text
