import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
KERNELS = {"resolve", "rotation", "norm_add_norm", "store", "attend", "gate", "product"}
KERNELS |= {"end_loop", "sample"}


@pytest.mark.parametrize(("capability", "shape"), [(80, "ouro-1.4b"), (90, "llama-3.1-8b")])
def test_the_kernels_compile_for_tensor_cores_and_fit(capability, shape):
    command = [sys.executable, "-m", "tests.gpu.compile_ahead", str(capability), shape]
    lines = subprocess.check_output(
        [*command, "max_num_batched_tokens=32"],
        cwd=ROOT,
        env=os.environ | {"TRITON_INTERPRET": "0"},
    )
    kernels = [json.loads(line) for line in lines.splitlines()]
    assert {kernel["name"][1:] for kernel in kernels} == KERNELS
    for kernel in kernels:
        uses = set(kernel["uses"])
        assert kernel["shared_bytes"] <= 99 << 10, kernel  # the least of any card from sm_80 on
        assert "cos.approx" not in uses  # which is useless at large angles
        if kernel["name"] in ("_attend", "_product"):
            assert uses & {"mma.sync", "wgmma.mma"} and "cp.async.cg" in uses, kernel
            assert kernel["stack_bytes"] == 0, kernel
    assert any("wgmma.mma" in kernel["uses"] for kernel in kernels) == (capability == 90)
