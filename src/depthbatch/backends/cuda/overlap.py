"""What a generation of GPUs can do, above all programmatic dependent launch (PDL).

A layer is a chain of kernels that each last a few microseconds, and a launch takes about one. From
Hopper on, each starts while the one before it still runs, and waits in `wait_for_previous`.

A kernel that is launched with `launch_pdl=overlaps()` must call that in every program. Until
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


def has_tcgen05() -> bool:
    """Blackwell's new tensor-core instructions, which its consumer cards (sm_120) lack."""
    return overlaps() and cuda_capability_geq(10) and not cuda_capability_geq(12)


@triton.jit
def wait_for_previous() -> None:
    """Wait until the kernel before has ended, and let the next one start."""
    if _COMPILES and cuda_capability_geq(9):
        gdc_wait()
        gdc_launch_dependents()
