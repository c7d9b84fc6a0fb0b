"""The rows that a runner hands to a model's stages, and what it asks of them."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from depthbatch.core.arrays import NO_INTS, Flags, Ints
from depthbatch.core.protocol import Request
from depthbatch.core.sampling import Samples, SamplingTable

ROW = np.dtype(
    [
        ("seat", np.int64),
        ("position", np.int64),
        ("hidden", np.int64),  # where its state lies in the pool of hidden states
        ("loops", np.int64),  # run so far
        ("sublayer", np.int64),  # at which it is parked, in its next loop
        ("depth", np.int64),  # the most loops that it will run; lowered when it exits
        ("source", np.int64),  # the recurrent state that it reads
        ("target", np.int64),  # and the one that it writes
        ("least_loop", np.int64),  # at earlier loops it uses this one's planes
    ],
    align=True,
)


class RowBatch:
    """An array of `ROW`, with a view of each column. A seat's rows are in order of position."""

    def __init__(self, records: NDArray[Any]) -> None:
        self.records = records
        self.seats, self.positions = records["seat"], records["position"]
        self.hidden, self.loops, self.depths = records["hidden"], records["loops"], records["depth"]

    @classmethod
    def new(cls, seats: Ints, positions: Ints, hidden: Ints, depths: Ints) -> "RowBatch":
        rows = cls(np.zeros(len(seats), ROW))
        rows.seats[:], rows.positions[:] = seats, positions
        rows.hidden[:], rows.depths[:] = hidden, depths
        return rows

    def __len__(self) -> int:
        return len(self.records)

    def __getitem__(self, chosen: Flags | Ints | slice) -> "RowBatch":
        if isinstance(chosen, slice):
            return RowBatch(self.records[chosen])
        # Indexing would copy records a field at a time.
        indices = chosen.nonzero()[0] if chosen.dtype == np.bool_ else chosen
        return RowBatch(self.records.take(indices))

    def __add__(self, other: "RowBatch") -> "RowBatch":
        # As integers, since NumPy takes long to match the fields of records.
        parts = [self.records.view(np.int64), other.records.view(np.int64)]
        return RowBatch(np.concatenate(parts).view(ROW))


NO_ROWS = RowBatch.new(NO_INTS, NO_INTS, NO_INTS, NO_INTS)


class Seats(Protocol):
    """What a model's stages know of each seat."""

    table: Ints  # [seat, plane, position] -> slot, as int32
    sampling: SamplingTable

    def seat(self, seat: int, request: Request) -> None: ...


class Stages(Seats, Protocol):
    """A model that answers at once. The rows that it is given last only until it returns."""

    def prelude(self, rows: RowBatch) -> None: ...

    def core(self, rows: RowBatch) -> Flags:
        """Run each row's next loop, and say which meet their request's exit rule."""

    def sublayers(
        self, rows: RowBatch, first: int, end: int, should_stop: Callable[[], bool] | None
    ) -> tuple[int, Flags]:
        """A part of `core`, of one sublayer at least. Says how far they got, and which exit."""

    def coda(self, rows: RowBatch) -> None:
        """Run the layers after the loop. Called only if the layout has an outer plane.

        The result is for `sample` alone, so a row can go on looping afterwards.
        """

    def sample(self, rows: RowBatch) -> Samples: ...
