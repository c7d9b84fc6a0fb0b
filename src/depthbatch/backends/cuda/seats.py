"""A request's settings in device memory: a record of 32-bit words for each seat."""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from numpy.typing import NDArray

from depthbatch.backends.cuda.device import Device
from depthbatch.backends.cuda.rows import SEAT, indices
from depthbatch.core.sampling import MAX_CHAIN, NOISE_MIX, NOISE_STEP, SETTINGS, SamplingTable

RECORD = np.dtype(
    [
        ("sampling", SETTINGS),
        ("criterion", np.int32),
        ("threshold", np.float32),
        ("min_depth", np.int32),
        ("full_depth", np.int32),
        ("known", np.int32),  # no token before this position exits by a rule
        ("random_state", np.int32),
        ("prompt_key", np.uint32),  # for replayed exits
    ],
    align=True,
)
SEAT_WORDS = tl.constexpr(RECORD.itemsize // 4)

STEP = tl.constexpr(int(NOISE_STEP))
_MIX_A, _MIX_B = (tl.constexpr(int(factor)) for factor in NOISE_MIX)


def word(name: str) -> tl.constexpr:
    """Where a field is in a record."""
    fields: Any = SETTINGS.fields if name in (SETTINGS.names or ()) else RECORD.fields
    return tl.constexpr(fields[name][1] // 4)


class SeatTables:
    """The device's copy of a `SamplingTable`, and of the rest of each record."""

    def __init__(self, device: Device, source: SamplingTable) -> None:
        self._device, self._source = device, source

        def like(array: NDArray[Any], dtype: torch.dtype = torch.int32) -> torch.Tensor:
            return torch.zeros(array.shape, dtype=dtype, device=device.place)

        self.records = like(np.empty((len(source.settings), SEAT_WORDS.value)))
        self.tokens, self.stop_tokens = like(source.tokens), like(source.stop_tokens)
        self.bias_tokens, self.masks = like(source.bias_tokens), like(source.masks)
        self.bias_values = like(source.bias_values, torch.float32)

    def send(self, seat: int, length: int, **fields: float) -> None:
        """Copy a seat's settings, with these other fields, and its first `length` tokens."""
        source, write, record = self._source, self._device.write, np.zeros(1, RECORD)
        record["sampling"] = settings = source.settings[seat]
        for name, value in fields.items():
            record[name] = value
        write(self.records[seat], record.view(np.int32))
        write(self.tokens[seat, :length], source.tokens[seat, :length])
        if settings["first_stop_position"] > settings["prompt_length"]:
            write(self.stop_tokens[seat], source.stop_tokens[seat])
        if settings["bias_count"]:
            write(self.bias_tokens[seat], source.bias_tokens[seat])
            write(self.bias_values[seat], source.bias_values[seat])

    def random_state(self, rows: torch.Tensor) -> torch.Tensor:
        """A column with 1 for each row that starts from noise, and 0 for the others."""
        flags = self.records[:, word("random_state").value]
        return flags.index_select(0, indices(rows, SEAT).clamp(min=0))[:, None]

    def send_mask(self, seat: int, position: int) -> None:
        where = seat, position % MAX_CHAIN
        self._device.write(self.masks[where], self._source.masks[where].view(np.int32))


@triton.jit
def real_at(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.float32, bitcast=True)


@triton.jit
def unsigned_at(pointer: tl.tensor) -> tl.tensor:
    return tl.load(pointer).to(tl.uint32, bitcast=True).to(tl.uint64)


@triton.jit
def mix(bits: tl.tensor) -> tl.tensor:
    """`sampling.mix`."""
    bits += STEP
    bits = (bits ^ (bits >> 30)) * _MIX_A
    bits = (bits ^ (bits >> 27)) * _MIX_B
    return bits ^ (bits >> 31)
