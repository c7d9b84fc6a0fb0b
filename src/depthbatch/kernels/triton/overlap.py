"""From Hopper on, a kernel can start while the one before it still runs.

A layer is a chain of short kernels, and memory would stand idle between them. So each starts early
and waits in `take_turn`, and a product uses the wait to ask for its weights.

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


@triton.jit
def take_turn() -> None:
    """Wait until the kernel before has ended, and let the next one start."""
    if _COMPILES and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(starts: tl.tensor, size: tl.tensor) -> None:
    """Ask for `size` bytes from each start to be brought into L2. All are multiples of 16."""
    if _COMPILES and cuda_capability_geq(9):
        instruction: tl.constexpr = "cp.async.bulk.prefetch.L2.global [$1], $2; // $0"
        tl.inline_asm_elementwise(instruction, "=r,l,r", [starts, size], tl.int32, False, 1)
