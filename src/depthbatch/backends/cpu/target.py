"""The vector unit that we compile for, and the tile sizes that follow from it."""

import os

import numba
from llvmlite import binding

from depthbatch.core.errors import ConfigError

_FEATURES = (
    binding.get_host_cpu_features().flatten()
    if numba.config.CPU_FEATURES is None
    else numba.config.CPU_FEATURES
).split(",")

IS_X86 = binding.get_process_triple().startswith("x86_64")
IS_ARM = binding.get_process_triple().startswith(("aarch64", "arm64"))
HAS_FMA = not IS_X86 or "+fma" in _FEATURES


def _lanes() -> int:
    """Floats in a vector. LLVM runs any width anywhere, which is how tests cover all three."""
    native = 16 if "+avx512f" in _FEATURES else 8 if "+avx2" in _FEATURES else 4
    chosen = os.environ.get("DEPTHBATCH_VECTOR_LANES", str(native))
    if chosen not in ("4", "8", "16"):
        raise ConfigError(f"DEPTHBATCH_VECTOR_LANES must be 4, 8 or 16, not {chosen!r}")
    return int(chosen)


LANES = _lanes()
STRIP = 2 * LANES  # columns that one vector of bfloat16 pairs widens into
PANEL = 2 * STRIP  # columns of one task of a matrix product

# The instruction that multiplies pairs of 16-bit integers, if the processor has it at this width.
_FEATURE, _INSTRUCTION = {
    4: ("+sse2", "llvm.x86.sse2.pmadd.wd"),
    8: ("+avx2", "llvm.x86.avx2.pmadd.wd"),
    16: ("+avx512bw", "llvm.x86.avx512.pmaddw.d.512"),
}[LANES]
PAIR_PRODUCT = _INSTRUCTION if _FEATURE in _FEATURES else None

HAS_DOT_INSTRUCTION = LANES == 16 and "+avx512bf16" in _FEATURES


def _bfloat16_dot() -> bool:
    """By default only on AMD's processors, known by SSE4a. Intel's are unmeasured."""
    default = HAS_DOT_INSTRUCTION and "+sse4a" in _FEATURES
    chosen = os.environ.get("DEPTHBATCH_BFLOAT16_DOT", str(int(default)))
    if chosen not in ("0", "1"):
        raise ConfigError(f"DEPTHBATCH_BFLOAT16_DOT must be 0 or 1, not {chosen!r}")
    return chosen == "1"


BFLOAT16_DOT = _bfloat16_dot()

# A tile's sums must stay in registers, of which AVX2 has 16, and AVX-512 and NEON 32.
TILE_ROWS = 6
PANEL_TILE_ROWS = 2 if LANES == 8 else TILE_ROWS
