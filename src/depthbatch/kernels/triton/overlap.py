"""From Hopper on, a kernel can start while the one before it still runs.

A layer is a chain of kernels that each last a few microseconds, and a launch takes about one. So
each starts early, and waits in `take_turn`.

A kernel that is launched with `launch_pdl=overlaps()` must call `take_turn` in every program. Until
then it writes nothing, and reads nothing that the kernel before it writes.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

_COMPILES = tl.constexpr(not triton.knobs.runtime.interpret)


def overlaps() -> bool:
    return bool(_COMPILES and cuda_capability_geq(9))


def is_hopper() -> bool:
    return overlaps() and not cuda_capability_geq(10)


@triton.jit
def take_turn() -> None:
    """Wait until the kernel before has ended, and let the next one start."""
    if _COMPILES and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()
