"""What the device's runner asks of a model."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from depthbatch.core.arrays import Flags, Ints
from depthbatch.core.sampling import Samples
from depthbatch.engine.runner.batch import RowBatch, Seats


class Outcome(NamedTuple):
    done: Flags  # by hidden state: whether its token has run its last loop
    samples: list[Samples]  # for each call of `sample`; those of rows that did not run mean nothing
    core_seconds: float
    outer_seconds: float


class QueuedStages(Seats, Protocol):
    """`Stages` that only queue their work, and keep the slot table and the tokens themselves.

    `conditions` say, for each row, how it depends on the *done* flag of its hidden state when
    it runs (`backends/conditions.py`). Each loop sets that flag.
    """

    def begin_step(self) -> None: ...

    def send_seat(self, seat: int, cached: Ints, length: int, known: int) -> None:
        """Take over a seat's cached slots and its first `length` tokens."""

    def prelude(self, rows: RowBatch, conditions: Ints, slots: Ints, tokens: Ints | None) -> None:
        """`slots` are [row, group]. `tokens` replace those on the device, which holds no drafts."""

    def core(self, rows: RowBatch, conditions: Ints, slots: Ints) -> None: ...

    def layer_groups(
        self, rows: RowBatch, conditions: Ints, slots: Ints
    ) -> Callable[[int], Callable[[], None]]:
        """Returns what queues one group of `core` for these rows, and gives what waits for it.

        Rows are parked after each group but the last. A slot of 0 is the one that the row has.
        """

    def coda(self, rows: RowBatch, conditions: Ints) -> None: ...

    def sample(self, rows: RowBatch, conditions: Ints) -> None: ...

    def end_step(self) -> Callable[[], Outcome]:
        """Returns what waits for the step. Call that before the next step's `sample`."""
