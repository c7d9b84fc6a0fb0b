"""Whether there is a GPU to run on. It asks the driver, since the front imports no torch."""

import ctypes
import functools
import importlib.util
import logging
import os
import shutil
from pathlib import Path

LEAST_CAPABILITY = 8
_CAPABILITY_MAJOR = 75  # the driver's number for this attribute


@functools.cache
def has_usable_gpu() -> bool:
    capability = _capability()
    if capability and (obstacle := _obstacle(capability)):
        logging.getLogger("depthbatch").warning("Using the CPU and not the GPU: %s.", obstacle)
        return False
    return bool(capability)


def _capability() -> int:
    """Of the first card that CUDA_VISIBLE_DEVICES leaves, or 0."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    card, major = ctypes.c_int(), ctypes.c_int()
    if driver.cuInit(0) == 0 and driver.cuDeviceGet(ctypes.byref(card), 0) == 0:
        driver.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, card)
    return major.value


def _obstacle(capability: int) -> str | None:
    torch = importlib.util.find_spec("torch")
    if capability < LEAST_CAPABILITY:
        return f"its compute capability is under {LEAST_CAPABILITY}.0"
    if not (torch and (Path(torch.origin or "").parent / "lib/libtorch_cuda.so").exists()):
        return "PyTorch is built without CUDA"
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return "Triton finds no C compiler"
    return None
