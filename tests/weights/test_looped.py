"""Quantized Dory and Inkling on the CPU's kernels, with a mix of depths in the batch."""

import functools

import gguf
import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from depthbatch import LLM, SamplingParams
from depthbatch.backends.cpu.packing import QuantizedMatrix
from depthbatch.core.errors import ConfigError
from tests.models.tiny import ANY_SIZE, assert_matches, random_prompts, tiny_model
from tests.support import answer, edited_copy, run
from tests.weights.test_gguf import write
from tests.weights.test_methods import METHODS, save

OPTIONS = {"dtype": "float32", "kv_cache_tokens": 512}
PROMPTS = random_prompts(3, 20, 41, 9)
MIXED = [
    SamplingParams(max_tokens=5, temperature=0, logprobs=0, ignore_eos=True, depth=depth)
    for depth in (4, 1, 2, 4)
]
# Rows must be multiples of 32 long, or they would be widened.
SIZES = {
    "dory": {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "n_recurrent_loops": 3},
    "inkling": {"hidden_size": 64, "swa_head_dim": 16, "d_rel": 4},
}
GGUF_NAMES = {
    "self_attn.q_proj.weight": "attn_q",
    "self_attn.k_proj.weight": "attn_k",
    "self_attn.v_proj.weight": "attn_v",
    "self_attn.gate_proj.weight": "attn_gate",
    "self_attn.o_proj.weight": "attn_output",
    "self_attn.sqk": "attn_qk_scale",
    "self_attn.s_gate": "attn_gate_scale",
    "lambda_1": "residual_alpha",
    "mlp.gate_proj.weight": "ffn_gate",
    "mlp.up_proj.weight": "ffn_up",
    "mlp.down_proj.weight": "ffn_down",
    "mlp.suv_gate": "ffn_gate_scale",
    "mlp.suv_up": "ffn_up_scale",
    "lambda_2": "residual_alpha",
    "model.embed_tokens.weight": "token_embd",
    "lm_head.weight": "output",
    "lm_head.logit_scale": "output_scale",
}
GGUF_KEYS = {
    "block_count": 12,
    "input_layer_count": 4,
    "recurrent_layer_count": 6,
    "output_layer_count": 2,
    "num_loops": 3,
    "layer_pattern": "S-*-" * 3,
    "recurrent_kv_cache_mode": "per_loop",
    "context_length": 512,
    "embedding_length": 64,
    "feed_forward_length": 96,
    "attention.head_count": 4,
    "attention.head_count_kv": 2,
    "attention.key_length": 16,
    "attention.value_length": 16,
    "attention.sliding_window": 21,
    "rope.dimension_count": 16,
    "rope.profile": [2, 1, 1, 1] * 3,
    "rope.freq_base": 900.0,
    "rope.freq_base_2": 70.0,
    "rope.freq_base_swa": 70.0,
    "init_std": 0.15,
    "alpha_init": 0.4,
    "gate_init": 8.0,
}


def tamed(family, **changes):
    """As the tiny models are, the least rounding would grow until no answer was like another."""
    model = tiny_model(family, **SIZES[family], **changes)
    for name, tensor in model.state_dict().items():
        if "layers." in name and (tensor.ndim > 1 or name.endswith(("sqk", "s_gate"))):
            tensor *= 0.25
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def make(family):
        tamed(family).save_pretrained(path := tmp_path_factory.mktemp(family))
        return path

    return make


def logprobs_in_any_batch(model, **options):
    """Of the prompts' own tokens, so that they compare even where a choice differs."""
    llm = LLM(model, max_num_batched_tokens=7, prefix_caching=False, **OPTIONS, **options)
    alone = [run(llm, [prompt], params)[0] for prompt, params in zip(PROMPTS, MIXED, strict=True)]
    assert list(map(answer, run(llm, PROMPTS, MIXED))) == list(map(answer, alone))
    return llm, logprobs(llm)


def logprobs(llm):
    results = llm.generate(PROMPTS, MIXED, echo=True, progress=False)
    own = [r.outputs[0].logprobs[1 : len(r.prompt_token_ids)] for r in results]
    return np.array([entry.logprob for entries in own for entry in entries])


def quantized_share(llm):
    matrices = llm._loaded.model.backend._matrices
    return np.mean([isinstance(matrix, QuantizedMatrix) for matrix in matrices])


@pytest.mark.parametrize(
    ("family", "quantization", "error"),
    [
        ("dory", "fp8", 0.08),
        ("dory", "int4", 0.2),
        ("inkling", "int8", 0.04),
        ("inkling", "int4", 0.4),
    ],
)
def test_rounded_at_load(saved, family, quantization, error):
    _, ours = logprobs_in_any_batch(saved(family), quantization=quantization)
    assert 0 < np.abs(ours - logprobs(LLM(saved(family), **OPTIONS))).mean() < error


def assert_gives_its_values(plain, folder, tensors, values, config):
    save(values, edited_copy(plain, folder / "floats"))
    save(tensors, edited_copy(plain, folder / "small", quantization_config=config))
    llm, ours = logprobs_in_any_batch(folder / "small")
    assert quantized_share(llm) > 0.2
    assert np.abs(ours - logprobs(LLM(folder / "floats", **OPTIONS))).mean() < 1e-3


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("dory", "awq"),
        ("dory", "nvfp4"),
        ("inkling", "gptq act-order"),
        ("inkling", "fp8 by block"),
    ],
)
def test_safetensors(saved, family, name, tmp_path):
    quantize, config = METHODS[name]
    values = load_file(saved(family) / "model.safetensors")
    tensors = dict(values)
    for stored, weight in list(values.items()):
        prefix, _, suffix = stored.rpartition(".")
        if suffix == "weight" and "layers." in prefix and weight.ndim == 2 and len(weight) >= 16:
            torch.manual_seed(0)  # so that a gate and what it gates have one act-order
            parts, values[stored] = quantize(*tensors.pop(stored).shape)
            tensors |= {f"{prefix}.{part}": tensor for part, tensor in parts.items()}
    assert_gives_its_values(saved(family), tmp_path, tensors, values, config)


def test_inklings_experts_in_nvfp4_and_mxfp8(saved, tmp_path):
    tensors = load_file(saved("inkling") / "model.safetensors")
    torch.manual_seed(0)
    for name, weight in list(tensors.items()):
        experts, rows, inputs = (*weight.shape, 0, 0)[:3]
        if name.endswith("w13_weight"):
            tensors[name] = torch.randint(256, (experts, rows, inputs // 2), dtype=torch.uint8)
            scales = 1 + torch.rand(experts, rows, inputs // 16)
            tensors[f"{name}_scale"] = scales.to(torch.float8_e4m3fn)
            tensors[f"{name}_amax"] = 1 + torch.rand(experts)
            tensors[f"{name}_outer_scale_denominator"] = torch.tensor(90.0)
        elif name.endswith("w2_weight"):
            tensors[name] = (weight * 16).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale"] = torch.randint(122, 125, (experts, rows, 1)).byte()
    save(tensors, edited_copy(saved("inkling"), tmp_path))
    llm, _ = logprobs_in_any_batch(tmp_path)
    assert quantized_share(llm) > 0.2
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **ANY_SIZE)
    assert_matches(llm, model, random_prompts(30), 4)


def dory_gguf(path, kind="F32", mode="per_loop", **changes):
    """The file, and Transformers' model with the values that the file holds."""
    bases = {"full_attention": 900.0, "sliding_attention": 70.0}
    ropes = {name: {"rope_type": "default", "rope_theta": base} for name, base in bases.items()}
    model = tamed("dory", rope_parameters=ropes, recurrent_kv_cache_mode=mode)
    tensors = {}
    for name, tensor in model.state_dict().items():
        block = ""
        if name.startswith("model.layers."):
            _, _, layer, name = name.split(".", 3)
            block = f"blk.{2 * int(layer) + name.startswith(('mlp', 'lambda_2'))}."
        own = gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        data = gguf.quantize(tensor.numpy().copy(), own)
        tensors[f"{block}{GGUF_NAMES[name]}.weight"] = data, own.name
        tensor.copy_(torch.from_numpy(gguf.dequantize(data, own)))
    keys = GGUF_KEYS | {"recurrent_kv_cache_mode": mode} | changes
    metadata = {"general.architecture": "dory"} | {f"dory.{k}": v for k, v in keys.items()}
    return write(path / "dory.gguf", metadata, tensors), model


def test_dorys_gguf_gives_what_transformers_does(tmp_path):
    path, model = dory_gguf(tmp_path)
    assert_matches(LLM(path, **OPTIONS), model, random_prompts(40), 4)


@pytest.mark.parametrize(("kind", "mode"), [("Q8_0", "per_loop"), ("Q4_0", "last_loop")])
def test_dorys_quantized_gguf(kind, mode, tmp_path):
    path, model = dory_gguf(tmp_path, kind, mode)
    model.save_pretrained(tmp_path)
    llm, ours = logprobs_in_any_batch(path)
    assert quantized_share(llm) == 1
    assert llm._loaded.layout.keeps_last_loop == (mode == "last_loop")
    assert np.abs(ours - logprobs(LLM(tmp_path, **OPTIONS))).mean() < 0.02


@pytest.mark.parametrize(
    "changes", [{"rope.profile": [1] * 12}, {"rope.freq_base_swa": 5.0}, {"exit_threshold": 0.5}]
)
def test_what_dorys_gguf_should_not_say_is_refused_by_name(changes, tmp_path):
    with pytest.raises(ConfigError, match=f"dory.{next(iter(changes))}"):
        LLM(dory_gguf(tmp_path, **changes)[0])
