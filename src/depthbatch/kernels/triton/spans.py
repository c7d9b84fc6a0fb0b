"""Attention sums a sequence in *spans* of absolute positions, and merges those in order.

So it does not matter to the bits whether one program takes all spans or several share them. The
first eight are of one size, which then doubles every four, so that a long context has few.
"""

import triton
import triton.language as tl

_SIZE = tl.constexpr(256)
NO_PEAK = tl.constexpr(-1e30)  # finite, since a lane may see none of a block


def count_spans(length: int) -> int:
    units = (length - 1) // _SIZE.value
    doublings = max(0, units.bit_length() - 3)
    return int(4 * doublings + (units >> doublings) + 1)


@triton.jit
def span_of(position: tl.tensor) -> tl.tensor:
    units, doublings = position // _SIZE, position * 0
    while units >= 8:
        units //= 2
        doublings += 1
    return 4 * doublings + units


@triton.jit
def start_of(span: tl.tensor) -> tl.tensor:
    doublings = tl.maximum(span // 4 - 1, 0)
    return ((span - 4 * doublings) << doublings) * _SIZE


@triton.jit
def empty(LANES: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The highest score, the sum of the weights under it, and the sum of the weighted values."""
    peak = tl.full((LANES,), NO_PEAK, tl.float32)
    return peak, tl.zeros((LANES,), tl.float32), tl.zeros((LANES, WIDTH), tl.float32)


@triton.jit
def merge(
    peak: tl.tensor, mass: tl.tensor, total: tl.tensor,
    next_peak: tl.tensor, next_mass: tl.tensor, next_total: tl.tensor,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    higher = tl.maximum(peak, next_peak)
    fade, next_fade = tl.exp2(peak - higher), tl.exp2(next_peak - higher)
    total = total * fade[:, None] + next_total * next_fade[:, None]
    return higher, mass * fade + next_mass * next_fade, total
