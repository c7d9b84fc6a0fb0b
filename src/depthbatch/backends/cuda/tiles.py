"""How a matrix product is cut into programs. No choice here changes a bit of its result.

That holds only if all the tiles of a matrix compile to the same tensor-core instruction.
"""

from typing import NamedTuple

import torch
import triton

from depthbatch.backends.cuda.overlap import has_tcgen05, is_hopper

# Triton uses wgmma (Hopper) or tcgen05 (Blackwell) if the left operand has this many rows, and the
# older mma.sync otherwise.
MMA_ROWS = 64
_MIN_SHARED_BYTES = 96 << 10  # what every GPU from sm_80 on gives a program


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    tma: bool = False  # loaded by Hopper's tensor memory accelerator

    def programs(self, rows: int, outputs: int) -> int:
        return int(triton.cdiv(rows, self.rows) * triton.cdiv(outputs, self.outputs))


# Measured on an H100, by size. Each takes all of a multiprocessor's shared memory.
_ALONE = (
    Tile(16, 64, 256, 4, 5, True),
    Tile(32, 64, 128, 4, 8, True),
    Tile(64, 64, 128, 4, 6, True),
    Tile(128, 64, 64, 4, 8, True),
    Tile(128, 128, 64, 8, 6, True),
    Tile(256, 128, 64, 8, 4, True),
)
# Two of these share a multiprocessor, so a half-empty last wave still fills the memory bus.
_PAIRED = (
    Tile(16, 64, 128, 4, 5, True),
    Tile(32, 64, 128, 4, 4, True),
    Tile(64, 64, 128, 4, 3, True),
    Tile(128, 128, 64, 8, 3, True),
)
_HALF_TILE_TIME = 0.58  # of the second largest tile, as a share of the largest's


def choose_tile(rows: int, outputs: int, inputs: int, dtype: torch.dtype, processors: int) -> Tile:
    if dtype == torch.float32:  # no tensor cores: they would round to 10 bits
        return Tile(32, 64, 32, 4, 3)
    if is_hopper() and inputs % 16 == 0:  # TMA needs rows of whole 16 bytes
        return _on_hopper(rows, outputs, processors)
    return _on_any_gpu(rows, outputs, processors)


def quantized_tile(rows: int, dtype: torch.dtype) -> Tile:
    """The decoded weights are the left operand, which may stay in registers."""
    if dtype == torch.float32:
        return Tile(32, MMA_ROWS, 32, 4, 3)
    high = min(128, max(16, triton.next_power_of_2(rows)))
    return Tile(high, MMA_ROWS, 128 if high < 128 else 64, 4, 3)


def _on_hopper(rows: int, outputs: int, processors: int) -> Tile:
    """The smallest that needs one wave of programs, or else one that covers the rows."""

    def waves(tile: Tile) -> int:
        return int(triton.cdiv(tile.programs(rows, outputs), processors))

    for tile in _ALONE:
        if waves(tile) == 1:
            return tile
        if tile.rows >= rows and tile.rows < 128:
            break
    for tile in _PAIRED:
        if tile.rows >= rows:
            return tile
    half, whole = _ALONE[-2:]
    return half if waves(half) * _HALF_TILE_TIME < waves(whole) else whole


def _on_any_gpu(rows: int, outputs: int, processors: int) -> Tile:
    """The largest that leaves no multiprocessor without work."""
    lowest = MMA_ROWS if is_hopper() or has_tcgen05() else 16
    high, wide = min(128, max(lowest, triton.next_power_of_2(rows))), 128
    while wide > 16 and triton.cdiv(rows, high) * triton.cdiv(outputs, wide) < 0.9 * processors:
        high, wide = (high // 2, wide) if high > max(wide, MMA_ROWS) else (high, wide // 2)
    deep = min(256, 8192 // max(high, wide))
    stages = min(4, _MIN_SHARED_BYTES // (2 * deep * (high + wide)))
    return Tile(high, wide, deep, 8 if high * wide >= 128 * 128 else 4, stages)
