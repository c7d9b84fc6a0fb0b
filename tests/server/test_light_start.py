"""Serving on a CPU loads no torch."""

import subprocess
import sys

import psutil
import pytest

from tests.server.running import serving
from tests.support import HI, OURO_MINI


def has_torch(process):
    return any("libtorch" in region.path for region in process.memory_maps())


def test_no_process_of_a_server_loads_torch():
    body = {"messages": HI, "max_tokens": 4, "response_format": {"type": "json_object"}}
    with serving(OURO_MINI, "--device", "cpu") as server:
        assert server.post("chat/completions", body).json()["choices"][0]["message"]["content"]
        front = psutil.Process(server.process.pid)
        assert not any(map(has_torch, [front, *front.children(recursive=True)]))
    pytest.importorskip("torch")
    assert has_torch(psutil.Process())  # so the check can fail


def test_the_python_api_loads_no_torch():
    script = (
        "import sys; from depthbatch import LLM, SamplingParams;"
        f"LLM(sys.argv[1], device='cpu').chat({HI}, SamplingParams(max_tokens=4));"
        "print('numba' in sys.modules, 'torch' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, OURO_MINI], capture_output=True, text=True)
    assert done.stdout == "True False\n", done.stderr
