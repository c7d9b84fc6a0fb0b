"""When the GPU is used. test_driver.py has the reasons why it may not be."""

import subprocess
import sys

import pytest
import torch

from depthbatch import LLM
from depthbatch.backends.cuda.backend import TritonBackend
from depthbatch.core import gpu_check
from depthbatch.core.config import Settings
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import EngineOptions
from tests.gpu.support import ON_GPU
from tests.support import GOLDEN

MODEL = GOLDEN / "nanbeige"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"kernels": "reference"}, "kernels 'reference' is not implemented on device 'cuda'"),
        ({"gpu_memory_utilization": 90}, "gpu_memory_utilization must be a number from 0.01 to 1"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ConfigError, match=message):
        LLM(MODEL, device="cuda", **options)


def test_weights_that_do_not_fit_are_named(monkeypatch):
    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(TritonBackend, "matrix", full)
    with pytest.raises(ConfigError, match="too little free memory for the weights in float32"):
        LLM(MODEL, device="cuda")


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ({}, ("cuda", 256, 2048)),
        ({"max_num_seqs": 3}, ("cuda", 3, 2048)),
        ({"device": "cpu"}, ("cpu", 64, 256)),
        ({"kernels": "reference"}, ("cpu", 64, 256)),
        ({"replicas": 2}, ("cpu", 64, 256)),
        ({"replicas": 2, "device": "cuda"}, ("cuda", 256, 2048)),
    ],
    ids=str,
)
def test_the_device_and_its_batch_sizes_beside_a_gpu(monkeypatch, flags, chosen):
    monkeypatch.setattr(gpu_check, "has_usable_gpu", lambda: True)
    options = Settings.gather(None, flags).engine
    assert (options.device, options.max_num_seqs, options.max_num_batched_tokens) == chosen


def test_auto_finds_what_is_there():
    assert EngineOptions().device == ("cuda" if ON_GPU else "cpu")


def test_the_cpu_needs_no_triton():
    script = f"""
import sys
from depthbatch import LLM
sys.modules["llguidance"] = None  # a bare PyTorch image has none
print(LLM({str(MODEL)!r}, kernels="reference")._loaded.summary, "triton" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "CPU threads" in done.stdout and done.stdout.endswith("False\n"), done
