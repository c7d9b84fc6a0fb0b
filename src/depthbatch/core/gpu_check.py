"""Whether the GPU can be used, and if not, why.

This asks the NVIDIA driver and reads PyTorch's files, since the HTTP process never imports torch.
"""

import ctypes
import functools
import importlib.util
import logging
import os
import runpy
import shutil
import subprocess
import sysconfig
from pathlib import Path

from depthbatch.core.errors import ConfigError

_MIN_CAPABILITY = 8
_DRIVER_RELEASE = Path("/sys/module/nvidia/version")
# From cuda.h.
_ERROR_STUB_LIBRARY, _ERROR_NO_DEVICE = 34, 100
_ATTRIBUTE_CAPABILITY_MAJOR = 75


class _NoGpu(ConfigError):
    """Nothing is wrong: this is a machine for the CPU."""


@functools.cache
def has_usable_gpu() -> bool:
    """For `--device auto`, which warns only if it has to leave a GPU unused."""
    try:
        require_gpu()
    except ConfigError as error:
        if not isinstance(error, _NoGpu):
            logging.getLogger("depthbatch").warning("Using the CPU and not the GPU: %s.", error)
        return False
    return True


def require_gpu() -> None:
    """Raise the first reason why the first GPU in CUDA_VISIBLE_DEVICES cannot be used."""
    driver = _open_driver()
    gpu, capability = ctypes.c_int(), ctypes.c_int()
    driver.cuDeviceGet(ctypes.byref(gpu), 0)
    driver.cuDeviceGetAttribute(ctypes.byref(capability), _ATTRIBUTE_CAPABILITY_MAJOR, gpu)
    if capability.value < _MIN_CAPABILITY:
        raise ConfigError(f"the GPU's compute capability is under {_MIN_CAPABILITY}.0")
    _check_torch(driver)
    _check_triton()


def _open_driver() -> ctypes.CDLL:
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise _NoGpu("no NVIDIA driver is installed") from None
    status = driver.cuInit(0)
    if status in (_ERROR_STUB_LIBRARY, _ERROR_NO_DEVICE):
        raise _NoGpu("the NVIDIA driver finds no GPU")
    if status:
        cause = ctypes.c_char_p()
        driver.cuGetErrorString(status, ctypes.byref(cause))
        text = (cause.value or b"unknown").decode()
        raise ConfigError(f"{_driver_name()} fails to start, with CUDA error {status}: {text}")
    return driver


def _driver_name() -> str:
    release = _DRIVER_RELEASE.read_text() if _DRIVER_RELEASE.exists() else ""
    return f"the NVIDIA driver {release}".strip()


def _check_torch(driver: ctypes.CDLL) -> None:
    torch = importlib.util.find_spec("torch")
    built_for = torch and runpy.run_path(str(Path(torch.origin or "").with_stem("version")))["cuda"]
    if not built_for:
        raise ConfigError("PyTorch is built without CUDA")
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    major, minor = version.value // 1000, version.value % 1000 // 10
    # A driver runs every CUDA of its own major version, so 12.2 will do for a build with 12.8.
    if major < int(built_for.split(".")[0]):
        raise ConfigError(
            f"{_driver_name()} is for CUDA {major}.{minor}, too old for this PyTorch's CUDA"
            f" {built_for}: update the driver, or install a PyTorch built for CUDA {major}"
        )


def _check_triton() -> None:
    """Triton compiles a Python extension at its first launch. Try its compiler on the headers."""
    if importlib.util.find_spec("triton") is None:
        raise ConfigError("Triton is not installed")
    compiler = shutil.which(os.environ.get("CC") or ("gcc" if shutil.which("gcc") else "clang"))
    if not compiler:
        raise ConfigError("Triton finds no C compiler: install gcc, or set CC to a compiler's path")
    headers = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-fsyntax-only", f"-I{headers}", "-xc", "-"]
    done = subprocess.run(command, input="#include <Python.h>", capture_output=True, text=True)
    if done.returncode:
        error = next((line for line in done.stderr.splitlines() if "error" in line), "no message")
        raise ConfigError(
            f"Triton needs {compiler} to compile Python.h, which fails ({error}): install the"
            " headers of Python and of the C library (python3-dev and libc6-dev on Debian)"
        )
