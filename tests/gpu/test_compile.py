import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.compile_ahead import unset_registers

ROOT = Path(__file__).parents[2]
KERNELS = {"resolve", "rotation", "norm_add_norm", "store", "attend", "gate", "product"}
KERNELS |= {"end_loop", "sample"}


def run(script, *arguments):
    command = [sys.executable, "-m", f"tests.gpu.{script}", *map(str, arguments)]
    lines = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    return [json.loads(line) for line in lines.splitlines()]


@pytest.mark.parametrize(
    ("capability", "shape", "shared_kib"), [(80, "ouro-1.4b", 99), (90, "llama-3.1-8b", 227)]
)
def test_the_kernels_compile_for_tensor_cores_and_fit(capability, shape, shared_kib):
    """99 KiB is the least shared memory of any card from sm_80 on."""
    options = "max_num_batched_tokens=16", "deterministic=false"
    kernels = run("compile_ahead", capability, shape, *options)
    # On Hopper, such small batches keep to our own product, which applies the gate itself.
    assert {kernel["name"][1:] for kernel in kernels} == KERNELS - {"gate" * (capability == 90)}
    for kernel in kernels:
        uses = set(kernel["uses"])
        assert kernel["shared_bytes"] <= shared_kib << 10, kernel
        assert not kernel["unset_registers"], kernel  # see `_DECODE` in attention.py
        assert "cos.approx" not in uses  # which is useless at large angles
        if kernel["name"] in ("_attend", "_product"):
            assert ("wgmma.mma" if capability == 90 else "mma.sync") in uses, kernel
            assert uses & {"cp.async.cg", "cp.async.bulk"}, kernel
        if kernel["name"] == "_product":
            assert kernel["stack_bytes"] == 0, kernel


INKLING = {
    "num_hidden_layers": 2,
    "layer_types": ["hybrid_sliding", "hybrid"],
    "n_layers_per_attn_res_block": 1,
    "loop_layer_index_start": 1,
    "loop_layer_index_end": 2,
    "n_routed_experts": 8,
}
GEMMA4 = {
    "model_type": "gemma4_text",
    "final_logit_softcapping": 30,
    "hidden_size_per_layer_input": 0,
}


@pytest.mark.parametrize(
    ("capability", "shape", "config", "wanted"),
    [
        (90, "qwen3-30b-a3b", {}, {"route", "sort", "expert_product", "combine"}),
        (80, "qwen3.5-0.8b", {"full_attention_interval": 2}, {"convolve", "delta", "multiply"}),
        (90, "inkling-2-mini", INKLING, {"convolve", "blend", "clip", "biases", "attend"}),
        (80, "gemma-3-1b", GEMMA4, {"attend", "multiply"}),
    ],
)
def test_other_families_kernels_compile_and_fit(capability, shape, config, wanted):
    options = "max_num_batched_tokens=1", f"config={json.dumps(config)}"
    kernels = run("compile_ahead", capability, shape, *options)
    assert wanted < {kernel["name"][1:] for kernel in kernels}
    for kernel in kernels:
        assert kernel["shared_bytes"] <= (227 if capability == 90 else 99) << 10, kernel
        assert not kernel["unset_registers"], kernel
        if kernel["name"] in ("_expert_product", "_delta"):
            assert kernel["stack_bytes"] == 0, kernel
        if kernel["name"] == "_expert_product":
            assert "wgmma.mma" in kernel["uses"], kernel


@pytest.mark.parametrize(
    ("capability", "shape", "weights", "cache"),
    [(90, "qwen3-30b-a3b", "int4", "fp8"), (80, "llama-3.1-8b", "fp8", "int8")],
)
def test_quantized_weights_and_caches_compile_for_tensor_cores(capability, shape, weights, cache):
    options = f'quantization="{weights}"', f'kv_cache_dtype="{cache}"', "max_num_batched_tokens=1"
    kernels = run("compile_ahead", capability, shape, *options)
    assert "_decode_rows" in {kernel["name"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["shared_bytes"] <= (227 if capability == 90 else 99) << 10, kernel
        assert not kernel["unset_registers"], kernel
        if kernel["name"] in ("_attend", "_product", "_expert_product"):
            assert {"wgmma.mma", "mma.sync"} & set(kernel["uses"]), kernel
            assert kernel["stack_bytes"] == 0, kernel


MPNET = {"model_type": "mpnet", "hidden_size": 768, "num_attention_heads": 12, "pad_token_id": 1}
QWEN3 = {"model_type": "qwen3", "hidden_size": 1024, "num_attention_heads": 16, "head_dim": 128}


@pytest.mark.parametrize(
    ("capability", "config", "wanted"),
    [(80, MPNET, "_layer_norm"), (90, QWEN3 | {"num_key_value_heads": 8}, "_turn")],
)
def test_an_encoders_kernels_compile_for_tensor_cores_and_fit(capability, config, wanted):
    config = config | {"intermediate_size": 3072, "max_position_embeddings": 514}
    kernels = run("compile_ahead", capability, "encoder", f"config={json.dumps(config)}")
    assert {wanted, "_attend_packed"} <= {kernel["name"] for kernel in kernels}
    for kernel in kernels:
        assert kernel["shared_bytes"] <= (227 if capability == 90 else 99) << 10, kernel
        assert not kernel["unset_registers"], kernel
        if kernel["name"] == "_attend_packed":
            assert {"wgmma.mma", "mma.sync"} & set(kernel["uses"]), kernel
            assert kernel["stack_bytes"] == 0, kernel


def test_a_register_that_is_read_before_it_is_set_is_found():
    """Lines of attention with one stage, as ptxas 12.8.93 compiles it for Hopper."""
    sass = """
        /*09b0*/  ULDC UR5, c[0x0][0x250] ;
        /*09d0*/  USHF.R.S32.HI UR4, URZ, 0x1f, UR5 ;
        /*09f0*/  UIADD3 UR14, UP0, UR14, 0x20, URZ ;
        /*0a30*/  UIADD3.X UR15, UR15, -0x3ffffff0, URZ, UP0, !UPT ;
        /*0a50*/  UIADD3 UR30, UP1, UR14, 0x20, URZ ;
    """
    assert unset_registers(sass) == [14, 15]


def test_every_tile_that_may_serve_a_row_takes_the_same_instruction():
    """Or the row's bits might depend on its batch."""
    [found] = run("compile_tiles", 80, 90, 100)
    # The one mixture. On Hopper both give the same bits, which test_ops.py checks on the GPU.
    assert found["90"].pop("attention") == ["mma.sync", "wgmma"]
    assert found == {
        "80": {
            "bfloat16": ["mma.sync"],
            "int8": ["kWidth 4 + mma.sync"],
            "attention": ["mma.sync"],
        },
        "90": {"bfloat16": ["wgmma"], "int8": ["wgmma"], "int8 without TMA": ["wgmma"]},
        "100": {"bfloat16": ["tcgen05"], "int8": ["tcgen05"], "attention": ["mma.sync"]},
    }
