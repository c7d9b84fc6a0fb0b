"""Quantized safetensors. Each writer here follows its format's definition, a number at a time."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from depthbatch import LLM, SamplingParams
from depthbatch.core.errors import ConfigError
from depthbatch.models.config import Config
from depthbatch.models.quantization import read_method
from depthbatch.weights.formats import FP8_VALUES, to_fp8
from depthbatch.weights.quantizing import to_few_bits, to_fp8_rows
from depthbatch.weights.safetensors import read_safetensors
from depthbatch.weights.weight import Weight
from tests.models.tiny import random_prompts, tiny_model
from tests.support import OURO_MINI, answer, edited_copy, run

FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GREEDY = SamplingParams(max_tokens=5, temperature=0, logprobs=0, ignore_eos=True)


def words(codes, bits):
    """Each row as a stream of bits, the lowest first."""
    size = -(-codes.shape[1] * bits // 32) * 4
    rows = (sum(c << bits * i for i, c in enumerate(row)) for row in codes.tolist())
    data = bytearray().join(row.to_bytes(size, "little") for row in rows)
    return torch.frombuffer(data, dtype=torch.int32).reshape(len(codes), -1)


def integers(outputs, inputs, bits, group, shuffled=False):
    """Codes, zeros, scales, each input's group, and the values."""
    groups = torch.arange(inputs) // group
    groups = groups[torch.randperm(inputs)] if shuffled else groups
    codes = torch.randint(2**bits, (outputs, inputs))
    zeros = torch.randint(2**bits, (outputs, int(groups.max()) + 1))
    scales = ((torch.rand(zeros.shape) + 1) / 2**bits / 8).half()
    return (
        codes,
        zeros,
        scales,
        groups.int(),
        (codes - zeros[:, groups]) * scales.float()[:, groups],
    )


def awq(outputs, inputs):
    codes, zeros, scales, _, values = integers(outputs, inputs, 4, 32)
    order = torch.arange(outputs).reshape(-1, 8)[:, [0, 2, 4, 6, 1, 3, 5, 7]].flatten()
    packed = {"qweight": words(codes[order].T, 4), "qzeros": words(zeros[order].T, 4)}
    return packed | {"scales": scales.T}, values


def gptq(bits, group, shuffled, less_one):
    def write(outputs, inputs):
        codes, zeros, scales, groups, values = integers(outputs, inputs, bits, group, shuffled)
        stored = words(zeros.T, bits)
        if less_one:
            stored -= words(torch.ones_like(zeros.T), bits)
        packed = {"qweight": words(codes, bits).T, "qzeros": stored}
        return packed | {"scales": scales.T, "g_idx": groups, "bias": torch.zeros(outputs)}, values

    return write


def packed_integers(bits, group, asymmetric=False):
    def write(outputs, inputs):
        codes, zeros, scales, groups, values = integers(outputs, inputs, bits, group, asymmetric)
        tensors = {"weight_packed": words(codes, bits), "weight_scale": scales}
        tensors["weight_shape"] = torch.tensor([outputs, inputs])
        if not asymmetric:
            return tensors, (codes - 2 ** (bits - 1)) * scales.float()[:, groups]
        return tensors | {
            "weight_zero_point": words(zeros.T, bits).T,
            "weight_g_idx": groups,
        }, values

    return write


def eight_bits(dtype, rows, columns, name="weight_scale"):
    def write(outputs, inputs):
        codes = (torch.randn(outputs, inputs) * 40).clamp(-127, 127).to(dtype)
        scales = (torch.rand(-(-outputs // rows), -(-inputs // columns)) + 1) / 600
        spread = scales[torch.arange(outputs) // rows][:, torch.arange(inputs) // columns]
        scales = scales.squeeze() if scales.numel() == 1 else scales
        return {"weight": codes, name: scales, "input_scale": torch.ones(1)}, codes.float() * spread

    return write


def fp4(codes_name, factor_name=None, factor=1.0):
    def write(outputs, inputs):
        codes, group = torch.randint(16, (outputs, inputs)), 16 if factor_name else 32
        tensors = {codes_name: (codes[:, ::2] | codes[:, 1::2] << 4).byte()}
        if factor_name:
            stored = (torch.rand(outputs, inputs // group) * 3).to(torch.float8_e4m3fn)
            tensors[factor_name], scales = torch.tensor([factor]), stored.float() / 64
        else:
            stored = torch.randint(119, 123, (outputs, inputs // group)).byte()
            scales = 2.0 ** (stored.float() - 127)
        return tensors | {"weight_scale": stored}, FP4[codes] * scales.repeat_interleave(group, 1)

    return write


def compressed(format, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    named = {"quant_method": "compressed-tensors", "quantization_status": "frozen"}
    return named | {"format": format, "config_groups": groups}


GPTQ, FP8, WHOLE = {"quant_method": "gptq", "bits": 4}, torch.float8_e4m3fn, 1 << 20
METHODS = {
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "gemm"}),
    "gptq": (gptq(4, 64, False, True), GPTQ | {"group_size": 64}),
    "gptq act-order": (gptq(4, 32, True, True), GPTQ | {"group_size": 32, "desc_act": True}),
    "gptq v2": (gptq(3, 32, False, False), GPTQ | {"bits": 3, "checkpoint_format": "gptq_v2"}),
    "gptq by row": (gptq(8, WHOLE, False, True), GPTQ | {"bits": 8, "group_size": -1}),
    "w4a16": (packed_integers(4, 32), compressed("pack-quantized", num_bits=4, group_size=32)),
    "w4a16 asymmetric": (packed_integers(4, 32, True), compressed("pack-quantized", num_bits=4)),
    "w8a16": (packed_integers(8, WHOLE), compressed("pack-quantized", num_bits=8)),
    "w8a8": (eight_bits(torch.int8, 1, WHOLE), compressed("int-quantized", num_bits=8)),
    "fp8 by channel": (eight_bits(FP8, 1, WHOLE), compressed("float-quantized", num_bits=8)),
    "fp8 by tensor": (eight_bits(FP8, WHOLE, WHOLE), {"quant_method": "fp8"}),
    "fp8 by block": (
        eight_bits(FP8, 48, 64, "weight_scale_inv"),
        {"quant_method": "fp8", "weight_block_size": [48, 64]},
    ),
    "nvfp4": (
        fp4("weight_packed", "weight_global_scale", 64.0),
        compressed("nvfp4-pack-quantized"),
    ),
    "modelopt": (fp4("weight", "weight_scale_2", 1 / 64), {"quant_algo": "NVFP4"}),
    "mxfp4": (fp4("weight_packed"), compressed("mxfp4-pack-quantized")),
}


def save(tensors, folder):
    path = folder / "model.safetensors"
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)
    return path


def check_against_floats(plain, folder, tensors, values, config):
    """The quantized checkpoint against one that holds its values as floats."""
    save(values, edited_copy(plain, folder / "floats"))
    save(tensors, edited_copy(plain, folder / "small", quantization_config=config))
    prompts, options = random_prompts(3, 20, 41), {"dtype": "float32", "kv_cache_tokens": 512}
    expected = run(LLM(folder / "floats", **options), prompts, GREEDY)
    ours = run(llm := LLM(folder / "small", **options), prompts, GREEDY)
    for mine, theirs in zip(ours, expected, strict=True):
        logprobs = [[entry.logprob for entry in x.outputs[0].logprobs] for x in (mine, theirs)]
        np.testing.assert_allclose(*logprobs, atol=5e-3)
    assert answer(run(llm, prompts[1:2], GREEDY)[0]) == answer(ours[1])
    return llm


@pytest.mark.parametrize("name", METHODS)
def test_each_method_gives_its_values(name, tmp_path):
    write, config = METHODS[name]
    tensors, values = write(96, 160)
    path = save({f"w.{suffix}": tensor for suffix, tensor in tensors.items()}, tmp_path)
    stored = read_safetensors([path], read_method(Config({"quantization_config": config})))
    weight = stored.take("w.weight", 96, 160)
    stored.check_all_used()
    np.testing.assert_array_equal(weight.floats(), values)
    np.testing.assert_array_equal(weight.span(13, 59).floats(), values[13:59])
    np.testing.assert_array_equal(weight.columns(32, 96).floats(), values[:, 32:96])
    assert weight.format.has_kernels(160)


@pytest.mark.parametrize("name", ["awq", "gptq act-order", "fp8 by block", "nvfp4"])
@pytest.mark.parametrize("kind", ["experts", "looped"])
def test_models_with_experts_or_loops_and_one_layer_left_out(name, kind, tmp_path):
    plain, (write, config) = OURO_MINI, METHODS[name]
    if kind == "experts":
        sizes = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 32}
        tiny_model("mixtral", **sizes).save_pretrained(plain := tmp_path / "plain")
    values = load_file(plain / "model.safetensors")
    tensors = dict(values)
    for stored in list(values):
        prefix, _, suffix = stored.rpartition(".")
        is_matrix = suffix == "weight" and prefix.endswith(("_proj", "w1", "w2", "w3"))
        if is_matrix and not prefix.endswith("0.self_attn.v_proj"):
            torch.manual_seed(len(stored))  # so that a gate and what it gates have one act-order
            parts, values[stored] = write(*tensors.pop(stored).shape)
            tensors |= {f"{prefix}.{part}": tensor for part, tensor in parts.items()}
    check_against_floats(plain, tmp_path, tensors, values, config)


def test_gpt_oss_as_it_ships(tmp_path):
    tiny_model("gpt_oss", hidden_size=64, intermediate_size=32).save_pretrained(tmp_path / "plain")
    values = load_file(tmp_path / "plain" / "model.safetensors")
    tensors = dict(values)
    for name in [name for name in values if name.endswith(("gate_up_proj", "down_proj"))]:
        count, inputs, outputs = tensors.pop(name).shape
        parts, floats = fp4("codes")(count * outputs, inputs)
        values[name] = floats.reshape(count, outputs, inputs).mT
        tensors[f"{name}_blocks"] = parts["codes"].reshape(count, outputs, -1, 16)
        tensors[f"{name}_scales"] = parts["weight_scale"].reshape(count, outputs, -1)
    check_against_floats(tmp_path / "plain", tmp_path, tensors, values, {"quant_method": "mxfp4"})
    LLM(tmp_path / "small", quantization="mxfp4")
    for flag in "int4", "fp8", "awq":
        with pytest.raises(ConfigError, match="quantized already: mxfp4"):
            LLM(tmp_path / "small", quantization=flag)


@pytest.mark.parametrize(
    ("config", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "bitsandbytes.*awq"),
        ({"quant_method": "awq", "version": "gemv"}, "gemv"),
        (GPTQ | {"checkpoint_format": "marlin"}, "marlin"),
        (compressed("marlin-24"), "marlin-24"),
        (compressed("pack-quantized") | {"transform_config": {"u": 1}}, "transform_config"),
    ],
)
def test_other_methods_are_refused_before_the_weights_are_read(config, named, tmp_path):
    settings = json.loads((OURO_MINI / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(settings | {"quantization_config": config}))
    with pytest.raises(ConfigError, match=named):
        LLM(tmp_path)


@pytest.mark.parametrize("name", METHODS)
def test_a_tensor_that_is_missing_or_of_another_shape_is_named(name, tmp_path):
    write, config = METHODS[name]
    tensors = {f"w.{suffix}": tensor for suffix, tensor in write(96, 160)[0].items()}
    scales = next(key for key in tensors if key.endswith(("scales", "t_scale", "scale_inv")))
    method = read_method(Config({"quantization_config": config}))
    for change in {}, {scales: torch.ones(7, 7).to(tensors[scales].dtype)}:
        path = save({k: v for k, v in tensors.items() if k != scales} | change, tmp_path)
        with pytest.raises(ConfigError, match=r"w\.\w+"):
            read_safetensors([path], method).take("w.weight", 96, 160)


def test_fp8_is_torchs():
    values = (torch.randn(100_000) * 10.0 ** torch.randint(-4, 3, (100_000,))).clamp(-448, 448)
    codes = values.to(FP8).view(torch.uint8)
    np.testing.assert_array_equal(to_fp8(values.numpy()), codes)
    np.testing.assert_array_equal(FP8_VALUES, torch.arange(256).byte().view(FP8).float())


@pytest.mark.parametrize(
    ("rounded", "error"),
    [
        (lambda w: to_few_bits(w, 4), 0.078),
        (lambda w: to_few_bits(w, 6), 0.02),
        (to_fp8_rows, 0.03),
    ],
)
def test_rounding_at_load_stays_close(rounded, error):
    values = np.random.default_rng(0).normal(0, 0.02, (64, 576)).astype(np.float32)
    values[1], values[2] = 0, np.abs(values[2])
    ours = rounded(Weight.of(values)).floats()
    assert 0 < np.linalg.norm(ours - values) < error * np.linalg.norm(values)
    assert not ours[1].any()


@pytest.mark.parametrize("quantization", ["int4", "fp8"])
def test_a_looped_model_rounded_at_load_is_the_same_in_any_batch(quantization):
    prompts = random_prompts(3, 20, 41)
    plain, alone, crowded = (
        [answer(result) for result in run(LLM(OURO_MINI, **options), prompts, GREEDY)]
        for options in (
            {},
            {"quantization": quantization, "max_num_seqs": 1},
            {"quantization": quantization, "max_num_batched_tokens": 7},
        )
    )
    assert plain != alone == crowded
