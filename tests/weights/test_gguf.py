"""GGUF files: each family, each type, the tokenizer, and files that are wrong."""

import json
import logging
import shutil
import struct

import gguf
import numpy as np
import pytest
import tokenizers
from safetensors.torch import load_file, save_file

from depthbatch import LLM, SamplingParams
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import EngineOptions
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.weights.gguf.blocks import _TYPES, weight_of
from depthbatch.weights.gguf.header import read_header
from depthbatch.weights.opening import open_checkpoint
from tests.support import DATA, GOLDEN, HI, SMOLLM2, answer, edited_copy, run

CONVERTED = DATA / "gguf"
EXPECTED = json.loads((CONVERTED / "expected.json").read_text())
TOKENS = EXPECTED.pop("tokens")
GREEDY = SamplingParams(max_tokens=6, temperature=0, logprobs=1, ignore_eos=True)
AWKWARD = " Héllo  wörld\n\n\t12345 can't <|im_start|>你好 🦙é  x_y=½ \r\n"


def scores(model, **options):
    llm = LLM(model, dtype="float32", kv_cache_tokens=256, **options)
    params = SamplingParams(max_tokens=1, logprobs=0)
    [result] = llm.generate([TOKENS], params, echo=True, progress=False)
    return [entry.logprob for entry in result.outputs[0].logprobs[-11:-1]]


def write(path, metadata, tensors, **options):
    """A tensor is floats, or a pair of bytes and their type."""
    metadata = dict(metadata)
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, kind = tensor if isinstance(tensor, tuple) else (tensor, None)
        writer.add_tensor(name, data, raw_dtype=kind and gguf.GGMLQuantizationType[kind])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def edited(path, case="qwen2", metadata=(), tensors=(), **options):
    header = read_header(CONVERTED / f"{case}.gguf")
    own = {n: weight_of(n, e).floats().reshape(e.shape) for n, e in header.tensors.items()}
    return write(path, header.metadata | dict(metadata), own | dict(tensors), **options)


def random_blocks(kind, rows, inputs, seed=0):
    """Any bytes at all, but for those that make a scale infinite or huge."""
    block, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = np.random.default_rng(seed).integers(0, 256, (20_000, size), np.uint8)
    with np.errstate(all="ignore"):
        peaks = np.abs(gguf.dequantize(blocks, gguf.GGMLQuantizationType[kind])).max(1)
    return np.resize(blocks[(peaks > 1e-3) & (peaks < 0.5)], (rows, inputs // block * size)), kind


@pytest.mark.parametrize("case", EXPECTED)
def test_a_converted_model_gives_what_transformers_gave_for_the_original(case):
    np.testing.assert_allclose(scores(CONVERTED / f"{case}.gguf"), EXPECTED[case], atol=1e-3)


@pytest.mark.parametrize("kind", [*_TYPES, "IQ3_S"])
def test_each_type_has_the_values_of_its_reference_decoder(kind, tmp_path):
    data, _ = tensor = random_blocks(kind, 40, 512)
    path = write(tmp_path / "a.gguf", {"general.architecture": "llama"}, {"w": tensor})
    ours = weight_of("w", read_header(path).tensors["w"])
    expected = gguf.dequantize(data, gguf.GGMLQuantizationType[kind])
    np.testing.assert_allclose(ours.floats(), expected, rtol=0, atol=0 if kind in _TYPES else 0.002)
    if kind in _TYPES:
        assert ours.format.row_bytes(512) <= 1.2 * data.shape[1]


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A llama with every type in it, and SmolLM2's tokenizer."""
    source = Checkpoint.open(SMOLLM2)
    tokenizer, settings = map(source.read_json, ("tokenizer.json", "tokenizer_config.json"))
    tokens = sorted(vocabulary := tokenizer["model"]["vocab"], key=vocabulary.get)
    special = {token["id"] for token in tokenizer["added_tokens"]}
    sizes = {"block_count": 2, "context_length": 128, "attention.head_count": 4}
    sizes |= {"embedding_length": 256, "feed_forward_length": 256}
    text = {"model": "gpt2", "pre": "smollm", "tokens": tokens, "eos_token_id": 2}
    text["merges"] = tokenizer["model"]["merges"]
    text["token_type"] = [3 if id in special else 1 for id in range(len(tokens))]
    metadata = {"general.architecture": "llama", "general.sampling.temp": 0.3}
    metadata["tokenizer.chat_template"] = settings["chat_template"]
    metadata |= {f"llama.{key}": value for key, value in sizes.items()}
    metadata |= {f"tokenizer.ggml.{key}": value for key, value in text.items()}
    names = "attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down"
    matrices = [f"blk.{layer}.{name}.weight" for layer in (0, 1) for name in names]
    kinds = zip(matrices, [*_TYPES, "IQ3_S"], strict=True)
    tensors = {name: random_blocks(kind, 256, 256) for name, kind in kinds}
    tensors["token_embd.weight"] = random_blocks("Q6_K", len(tokens), 256)
    for norm in "output", "blk.0.attn", "blk.0.ffn", "blk.1.attn", "blk.1.ffn":
        tensors[f"{norm}_norm.weight"] = np.full(256, 0.3, np.float32)
    return write(tmp_path_factory.mktemp("gguf") / "m-Q4_K_M.gguf", metadata, tensors)


def test_the_file_is_enough_for_a_chat_and_a_schema(mixed, caplog):
    (mixed.parent / "generation_config.json").write_text("another model's")
    with caplog.at_level(logging.WARNING):
        llm = LLM(mixed)
    assert "IQ3_S" in caplog.text
    shape = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"enum": ["x", "y"]}}}
    [reply] = llm.chat(HI, response_format=shape, progress=False)
    assert json.loads(reply.outputs[0].text) in ("x", "y")
    info = llm._loaded.info
    assert (info.eos_tokens, info.defaults.temperature) == ((0, 2), 0.3)


@pytest.mark.parametrize("cache", ["auto", "int8"])
def test_mixed_types_give_the_same_bits_in_any_batch(mixed, cache):
    prompts = [TOKENS[:length] for length in (1, 9, 40, 70)]
    alone = LLM(mixed, max_num_seqs=1, threads=1, kv_cache_dtype=cache)
    crowded = LLM(mixed, max_num_batched_tokens=7, kv_cache_tokens=100, kv_cache_dtype=cache)
    first, second = (list(map(answer, run(llm, prompts, GREEDY))) for llm in (alone, crowded))
    assert first == second


def test_its_tokenizer_is_the_originals(mixed):
    ours = Tokenizer(open_checkpoint(mixed, EngineOptions()))
    original = Tokenizer(Checkpoint.open(SMOLLM2))
    tokens = ours.encode(AWKWARD, True, "")
    assert tokens == original.encode(AWKWARD, True, "")
    assert (ours.decode(tokens), ours.special) == (AWKWARD, original.special)


def test_sentencepiece_joins_the_best_pair_first_and_falls_back_on_bytes(tmp_path):
    pieces = {"▁": -9.0, "a": -9.0, "b": -9.0, "c": -9.0, "ab": -2.0, "bc": -1.0, "▁a": -3.0}
    text = {"model": "llama", "tokens": ["<s>", "<0xC3>", "<0xA9>", *pieces], "bos_token_id": 0}
    text |= {"scores": [0.0] * 3 + [*pieces.values()], "token_type": [3, 6, 6] + [1] * 7}
    path = edited(tmp_path / "a.gguf", metadata={f"tokenizer.ggml.{k}": v for k, v in text.items()})
    data = open_checkpoint(path, EngineOptions()).read("tokenizer.json")
    tokenizer = tokenizers.Tokenizer.from_buffer(data)
    encoded = tokenizer.encode("abcé")
    assert encoded.tokens == ["<s>", "▁a", "bc", "<0xC3>", "<0xA9>"]
    assert tokenizer.decode(encoded.ids) == "abcé"


def test_keys_of_the_tokenizer_are_honoured_or_refused(tmp_path):
    def opened(**more):
        text = {"model": "llama", "tokens": ["<s>", "▁", "é", "<|tool_response>"]}
        text |= {"scores": [0.0] * 4, "token_type": [3, 1, 1, 4], **more}
        metadata = {f"tokenizer.ggml.{key}": value for key, value in text.items()}
        return open_checkpoint(edited(tmp_path / "a.gguf", metadata=metadata), EngineOptions())

    checkpoint = opened(**{"normalizer.nfc": True, "metaspace.prepend_scheme": "first"})
    assert Tokenizer(checkpoint).encode("e\u0301<s>é", False, "") == [1, 2, 0, 2]
    assert checkpoint.read_json("config.json")["eos_token_id"] == [3]
    with pytest.raises(ConfigError, match="lowercase"):
        opened(**{"normalizer.lowercase": True})


def test_a_bare_tokenizer_leaves_the_model_its_template_and_special_tokens(mixed, tmp_path):
    bare = shutil.copy(Checkpoint.open(SMOLLM2).folder / "tokenizer.json", tmp_path / "own.json")
    for model in mixed, SMOLLM2:
        template = ChatTemplate(open_checkpoint(model, EngineOptions(tokenizer=bare)))
        assert template.special_tokens["eos_token"] == "<|im_end|>"
        assert "<|im_start|>" in template.source
    bare.write_text("garbage")
    with pytest.raises(ConfigError, match=r"tokenizer\.json .* cannot be read"):
        LLM(mixed, tokenizer=bare)


def test_rope_scaling_is_linear_by_default_and_joins_stored_frequencies(tmp_path):
    scaled = {"llama.rope.scaling.factor": 2.0}
    divisors = weight_of(
        "", read_header(CONVERTED / "llama3-rope.gguf").tensors["rope_freqs.weight"]
    )
    halved = {"rope_freqs.weight": divisors.floats() / 2}
    path = edited(tmp_path / "a.gguf", "llama3-rope", scaled, halved)
    np.testing.assert_allclose(scores(path), EXPECTED["llama3-rope"], atol=1e-3)


def test_an_unknown_tokenizer_is_refused_unless_another_is_named(tmp_path):
    text = {"model": "gpt2", "pre": "novel", "tokens": ["a"]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in text.items()}
    path = edited(tmp_path / "a.gguf", metadata=metadata | {"tokenizer.chat_template": "old"})
    with pytest.raises(ConfigError, match=r"'novel'.*--tokenizer"):
        LLM(path)
    intake = LLM(path, tokenizer=SMOLLM2)._intake
    assert intake.tokenizer.token_id("<|im_end|>") == 2
    assert "<|im_start|>" in intake.template.source


def test_a_split_file_opens_by_any_part_or_by_its_type(tmp_path):
    edited(tmp_path / "m-F32.gguf", split_max_tensors=10)
    _, second, third = sorted(tmp_path.iterdir())
    shutil.copy(third, tmp_path / "mmproj-F32.gguf")
    for name in second, f"{tmp_path}:f32":
        np.testing.assert_allclose(scores(name), EXPECTED["qwen2"], atol=1e-3)
    with pytest.raises(ConfigError, match="no GGUF file of Q8_0; it has m-F32"):
        LLM(f"{tmp_path}:Q8_0")
    third.unlink()
    with pytest.raises(ConfigError, match=third.name):
        LLM(second)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"metadata": {"general.architecture": "mamba"}}, "'mamba'.*qwen3"),
        ({"metadata": {"general.architecture": "inkling2_loop"}}, "'inkling2_loop'.*dory"),
        ({"metadata": {"qwen2.attention.clamp_kqv": 8.0}}, "qwen2.attention.clamp_kqv"),
        ({"metadata": {"qwen2.attention.head_count": "four"}}, "metadata"),
        ({"metadata": {"qwen2.block_count": 2**31 - 1}}, "block_count is more than"),
        ({"metadata": {"qwen2.attention.key_length": 2**30}}, "key_length is more than"),
        ({"metadata": {"qwen2.block_count": 1}}, r"layers\.1\."),
        ({"metadata": {"qwen2.expert_weights_norm": False}}, "expert_weights_norm"),
        ({"metadata": {"tokenizer.ggml.suppress_tokens": [3]}}, "suppress_tokens"),
        ({"metadata": {"general.sampling.mirostat": 2}}, "mirostat"),
        ({"tensors": {"blk.0.novel.weight": np.ones(4, np.float32)}}, "blk.0.novel.weight"),
        ({"tensors": {"blk.0.ffn_up.weight": np.ones((24, 32), np.int32)}}, "ffn_up.*I32"),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(changes, named, tmp_path):
    with pytest.raises(ConfigError, match=named):
        LLM(edited(tmp_path / "a.gguf", **changes))


def test_a_tower_and_keys_that_change_nothing_are_passed_over(tmp_path):
    metadata = {"qwen2.vision.block_count": 9, "qwen2.rope.scaling.attn_factor": 1.0}
    path = edited(tmp_path / "blob", "qwen2", metadata, {"v.a.weight": np.ones(4, np.int32)})
    np.testing.assert_allclose(scores(path), EXPECTED["qwen2"], atol=1e-3)


def test_a_file_cut_anywhere_is_refused(tmp_path):
    data, path = (CONVERTED / "qwen2.gguf").read_bytes(), tmp_path / "a.gguf"
    for length in [*range(0, 3000, 7), len(data) - 40]:
        path.write_bytes(data[:length])
        with pytest.raises(ConfigError, match=r"a\.gguf is (damaged or incomplete|no GGUF)"):
            open_checkpoint(path, EngineOptions())


def test_a_huge_number_anywhere_in_a_header_is_refused_or_harmless(tmp_path):
    data, path, refused = (CONVERTED / "qwen2.gguf").read_bytes(), tmp_path / "a.gguf", 0
    for at in range(4, 2000):
        path.write_bytes(data[:at] + struct.pack("<I", 2**31 - 1) + data[at + 4 :])
        try:
            open_checkpoint(path, EngineOptions())
        except ConfigError:
            refused += 1
    assert refused > 1000


def test_a_converted_looped_model_gives_what_the_original_does(tmp_path):
    path = edited_copy(GOLDEN / "nanbeige", tmp_path) / "model.safetensors"
    tensors = load_file(path).items()
    save_file({name: x.bfloat16() if x.ndim > 1 else x for name, x in tensors}, path)
    assert scores(CONVERTED / "nanbeige.gguf") == scores(tmp_path)
