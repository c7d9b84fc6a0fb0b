"""When the GPU is used, and what is said when it cannot be."""

import subprocess
import sys

import pytest
import torch
import triton

from depthbatch import LLM
from depthbatch.errors import ConfigError
from depthbatch.kernels.triton.backend import TritonBackend
from tests.support import GOLDEN

MODEL = GOLDEN / "nanbeige"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": "reference"}, "kernels 'reference' is not implemented on device 'cuda'"),
        ({"quantization": "int8"}, "quantization is implemented only in the CPU's"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization must be a number from 0.01 to 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(MODEL, device="cuda", **options)


def test_a_missing_gpu_is_named(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with triton.knobs.runtime.scope():
        triton.knobs.runtime.interpret = False
        with pytest.raises(ConfigError, match="device 'cuda' cannot be used: PyTorch"):
            LLM(MODEL, device="cuda")


def test_weights_that_do_not_fit_are_named(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TritonBackend, "matrix", full)
    with pytest.raises(ConfigError, match="too little free memory for the weights in float32"):
        LLM(MODEL, device="cuda")


def test_auto_keeps_to_the_cpu_and_imports_no_triton_beside_a_gpu():
    script = f"""
import sys, torch
from depthbatch import LLM
torch.cuda.device_count = lambda: 1
sys.modules["llguidance"] = None  # a bare PyTorch image has none
print(LLM({str(MODEL)!r}, kernels="reference")._loaded.summary, "triton" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "CPU threads" in done.stdout and done.stdout.endswith("False\n"), done
    assert "--device cuda uses the GPU" in done.stderr
