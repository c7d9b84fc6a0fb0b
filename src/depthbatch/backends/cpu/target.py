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


def _at_this_width(*choices: str) -> str | None:
    """Of an x86 instruction for each width, ours if the processor has it."""
    index = (4, 8, 16).index(LANES)
    has_it = ("+ssse3", "+avx2", "+avx512bw")[index] in _FEATURES
    return f"llvm.x86.{choices[index]}" if has_it else None


# Multiply neighbours and add them, for 16-bit integers and for bytes. Look bytes up in a table.
PAIR_PRODUCT = _at_this_width("sse2.pmadd.wd", "avx2.pmadd.wd", "avx512.pmaddw.d.512")
BYTE_PRODUCT = _at_this_width("ssse3.pmadd.ub.sw.128", "avx2.pmadd.ub.sw", "avx512.pmaddubs.w.512")
BYTE_LOOKUP = _at_this_width("ssse3.pshuf.b.128", "avx2.pshuf.b", "avx512.pshuf.b.512")
# VNNI sums four products of bytes in 32 bits.
_HAS_VNNI = "+avx512vnni" in _FEATURES or (LANES < 16 and "+avxvnni" in _FEATURES)
BYTE_DOT = f"llvm.x86.avx512.vpdpbusd.{32 * LANES}" if _HAS_VNNI and LANES > 4 else None
HAS_FLOAT16 = IS_ARM or "+f16c" in _FEATURES

HAS_DOT_INSTRUCTION = LANES == 16 and "+avx512bf16" in _FEATURES


def _switch(name: str, default: bool) -> bool:
    chosen = os.environ.get(name, str(int(default)))
    if chosen not in ("0", "1"):
        raise ConfigError(f"{name} must be 0 or 1, not {chosen!r}")
    return chosen == "1"


# Two ways to multiply a pair of bfloat16 weights at once. The first is known to be fast only on
# AMD's processors, which have SSE4a. The other holds the weights as 16-bit integers.
_DOT_IS_FAST = HAS_DOT_INSTRUCTION and "+sse4a" in _FEATURES
BFLOAT16_DOT = _switch("DEPTHBATCH_BFLOAT16_DOT", _DOT_IS_FAST)
INT16_PRODUCTS = _switch(
    "DEPTHBATCH_INT16_PRODUCTS",
    bool(PAIR_PRODUCT) and LANES > 4 and not (BFLOAT16_DOT or _DOT_IS_FAST),
)

# A tile's sums must stay in registers, of which AVX2 has 16, and AVX-512 and NEON 32.
TILE_ROWS = 6
PANEL_TILE_ROWS = 2 if LANES == 8 else TILE_ROWS


def target_machine() -> binding.TargetMachine:
    """The one that Numba compiles for."""
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    name = numba.config.CPU_NAME or binding.get_host_cpu_name()
    target = binding.Target.from_triple(binding.get_process_triple())
    return target.create_target_machine(name, ",".join(_FEATURES), opt=2, jit=True)
