"""A GPU machine starts, or says why not. The driver is a small C library, and PyTorch a folder."""

import contextlib
import ctypes
import functools
import gc
import importlib.util
import shutil
import subprocess
import sys
import sysconfig
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import triton

from depthbatch import LLM
from depthbatch.backends.cuda import device
from depthbatch.core import gpu_check
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import EngineOptions
from tests.support import GOLDEN

DRIVER = """
int status, version, capability;
int cuInit(unsigned flags) { return status; }
int cuDriverGetVersion(int *out) { *out = version; return 0; }
int cuDeviceGet(int *out, int index) { *out = index; return status; }
int cuDeviceGetAttribute(int *out, int which, int gpu) { *out = which == 75 ? capability : 0; return 0; }
int cuGetErrorString(int error, const char **out) { *out = error == 803 ? "a mismatch" : 0; return 0; }
"""  # noqa: E501


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    if not shutil.which("gcc"):
        pytest.skip("needs gcc")
    path = tmp_path_factory.mktemp("driver") / "libcuda.so.1"
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=DRIVER.encode())
    return path


@pytest.fixture
def machine(library, tmp_path, monkeypatch):
    """Sets one up. By default it has all that it needs."""
    load, find, headers = ctypes.CDLL, importlib.util.find_spec, tmp_path / "include"

    def set_up(path=library, cuda="12.8", has_triton=True, cc="gcc", header="", **state):
        for name, value in ({"status": 0, "version": 12080, "capability": 9} | state).items():
            ctypes.c_int.in_dll(load(library), name).value = value
        (tmp_path / "release").write_text("535.104.05\n")
        (tmp_path / "version.py").write_text(f"cuda: str | None = {cuda!r}\n")
        headers.mkdir()
        if header is not None:
            (headers / "Python.h").write_text(header)
        specs = {"torch": SimpleNamespace(origin=tmp_path / "__init__.py")}
        specs |= {} if has_triton else {"triton": None}
        util = SimpleNamespace(find_spec=lambda name: specs.get(name, find(name)))
        monkeypatch.setattr(gpu_check, "importlib", SimpleNamespace(util=util))
        monkeypatch.setattr(gpu_check, "ctypes", SimpleNamespace(**vars(ctypes)))
        monkeypatch.setattr(gpu_check.ctypes, "CDLL", lambda name: load(path))
        monkeypatch.setattr(
            gpu_check, "sysconfig", mock.Mock(sysconfig, get_path=lambda *_: headers)
        )
        monkeypatch.setattr(gpu_check, "_DRIVER_RELEASE", tmp_path / "release")
        monkeypatch.setattr(gpu_check, "has_usable_gpu", gpu_check.has_usable_gpu.__wrapped__)
        monkeypatch.setenv("CC", cc)

    return set_up


def refusal():
    with triton.knobs.runtime.scope(), pytest.raises(ConfigError) as error:
        triton.knobs.runtime.interpret = False
        LLM(GOLDEN / "nanbeige", device="cuda")
    assert str(error.value).startswith("device 'cuda' cannot be used: ")
    return str(error.value)


@pytest.mark.parametrize("version", [12000, 12020, 12080, 13000])
def test_a_driver_of_the_same_major_version_or_a_later_one_will_do(machine, caplog, version):
    machine(version=version)
    assert (EngineOptions().device, caplog.text) == ("cuda", "")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"cuda": "13.0", "version": 12020}, "535.104.05 is for CUDA 12.2, too old for this PyT"),
        ({"version": 11080}, "is for CUDA 11.8, too old for this PyTorch's CUDA 12.8: update"),
        ({"status": 803}, "driver 535.104.05 fails to start, with CUDA error 803: a mismatch"),
        ({"status": 12345}, "fails to start, with CUDA error 12345: unknown"),
        ({"capability": 7}, "compute capability is under 8.0"),
        ({"cuda": None}, "PyTorch is built without CUDA"),
        ({"has_triton": False}, "Triton is not installed"),
        ({"cc": "/absent/gcc"}, "Triton finds no C compiler"),
        ({"header": None}, "Python.h: No such file"),
        ({"header": "#include <absent_libc.h>"}, "absent_libc.h: No such file"),
    ],
    ids=str,
)
def test_auto_warns_and_takes_the_cpu_and_cuda_refuses(machine, caplog, fault, cause):
    machine(**fault)
    assert EngineOptions().device == "cpu"
    [warning] = caplog.messages
    assert warning.startswith("Using the CPU and not the GPU: ") and cause in warning
    assert cause in refusal()


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"path": "/absent/libcuda.so.1"}, "no NVIDIA driver is installed"),
        ({"status": 100}, "finds no GPU"),
        ({"status": 34}, "finds no GPU"),  # the CUDA toolkit's stub
    ],
    ids=str,
)
def test_a_machine_with_no_gpu_gets_no_warning(machine, caplog, fault, cause):
    machine(**fault)
    assert (EngineOptions().device, caplog.text) == ("cpu", "")
    assert cause in refusal()


def test_what_only_torch_finds_wrong_is_passed_on(machine, monkeypatch):
    machine()
    monkeypatch.setattr(torch.cuda, "init", mock.Mock(side_effect=RuntimeError("it is busy")))
    assert refusal().endswith("it is busy")


@pytest.mark.skipif(torch.version.cuda is not None, reason="needs PyTorch's CPU build")
def test_the_installed_torch_is_read_without_importing_it(library):
    script = """
import ctypes, sys
from depthbatch.core.options import EngineOptions
ctypes.c_int.in_dll(ctypes.CDLL("libcuda.so.1"), "capability").value = 9
print(EngineOptions().device, "torch" in sys.modules)
"""
    command = ["env", f"LD_LIBRARY_PATH={library.parent}", sys.executable, "-c", script]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.stdout == "cpu False\n" and "PyTorch is built without CUDA" in done.stderr, done


def test_graphs_are_captured_with_float32_sums_and_the_callers_settings_return(
    monkeypatch, request
):
    matmul = torch.backends.cuda.matmul
    callers = {
        "allow_bf16_reduced_precision_reduction": True,
        "allow_fp16_reduced_precision_reduction": True,
        "fp32_precision": "tf32",
    }
    for name, value in callers.items():
        request.addfinalizer(functools.partial(setattr, matmul, name, getattr(matmul, name)))
        setattr(matmul, name, value)
    monkeypatch.setattr(torch, "cuda", mock.Mock(stream=contextlib.nullcontext))
    seen = []

    def look():
        seen.append([*(getattr(matmul, name) for name in callers), gc.isenabled()])

    device.Gpu.capture(None, {"program": look})
    look()
    assert seen == [[False, False, "ieee", False]] * 2 + [[True, True, "tf32", True]]
