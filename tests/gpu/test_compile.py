import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KERNELS = {"resolve", "rotation", "norm_add_norm", "store", "attend", "gate", "product"}
KERNELS |= {"end_loop", "sample"}


@pytest.mark.parametrize(
    ("capability", "shape", "shared_kib"), [(80, "ouro-1.4b", 99), (90, "llama-3.1-8b", 227)]
)
def test_the_kernels_compile_for_tensor_cores_and_fit(capability, shape, shared_kib):
    """99 KiB is the least shared memory of any card from sm_80 on."""
    command = [sys.executable, "-m", "tests.gpu.compile_ahead", str(capability), shape]
    lines = subprocess.check_output(
        [*command, "max_num_batched_tokens=16", "deterministic=false"],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    kernels = [json.loads(line) for line in lines.splitlines()]
    # On Hopper, such small batches keep to our own product, which applies the gate itself.
    assert {kernel["name"][1:] for kernel in kernels} == KERNELS - {"gate" * (capability == 90)}
    for kernel in kernels:
        uses = set(kernel["uses"])
        assert kernel["shared_bytes"] <= shared_kib << 10, kernel
        assert "cos.approx" not in uses  # which is useless at large angles
        if kernel["name"] in ("_attend", "_product"):
            assert ("wgmma.mma" if capability == 90 else "mma.sync") in uses, kernel
            assert uses & {"cp.async.cg", "cp.async.bulk"}, kernel
        if kernel["name"] == "_product":
            assert kernel["stack_bytes"] == 0, kernel
