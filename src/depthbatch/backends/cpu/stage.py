"""A recorded stage: its values get memory, and its operations become a program."""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from depthbatch.backends import sublayers
from depthbatch.backends.cpu import linear, program
from depthbatch.backends.cpu.jit import BATCH
from depthbatch.backends.cpu.target import PANEL
from depthbatch.backends.cpu.threads import ThreadPool
from depthbatch.backends.interface import Rows, Stage
from depthbatch.core.arrays import Floats, round_up
from depthbatch.core.host import lazy_zeros

_ATTENDING = program.ATTENTION, program.DELTA, program.PACKED_ATTENTION


@dataclass(eq=False)
class Buffer:
    """A value of a stage. It gets its memory once the whole stage is recorded."""

    width: int
    copies: int = 1  # its rows for each row of the batch

    @property
    def stride(self) -> int:
        # Products write whole panels. Rows a multiple of 1 KB apart would share cache sets.
        padded = round_up(self.width, max(PANEL, 16))
        return padded + 16 if padded % 256 == 0 else padded


class Batch:
    """The rows that a program runs on, where its kernels look for them."""

    def __init__(self, max_rows: int) -> None:
        self._columns = lazy_zeros((len(Rows._fields) + 1, 3 * max_rows + 2), np.int64)
        self._record = np.array([(0, *(column.ctypes.data for column in self._columns))], BATCH)
        self._count = self._record["rows"].data
        self._max_rows = max_rows
        self.columns = self._columns[: len(Rows._fields), :max_rows]
        self.address = self._record.ctypes.data

    def resize(self, count: int) -> None:
        if not 0 < count <= self._max_rows:
            raise ValueError(f"a batch must have 1 to {self._max_rows} rows, not {count}")
        self._count[0] = count


class Recording:
    def __init__(self, max_rows: int) -> None:
        self.max_rows = max_rows
        self.operations: list[dict[str, Any]] = []
        self.weight_bytes: dict[int, int] = {}  # that a row reads, by operation
        self.scratch_floats = linear.SCRATCH_FLOATS
        self.experts_read = np.zeros(1, np.int64)
        self.kept: list[object] = []  # what the operations point at in other ways

    def record(self, kind: int, **arguments: Any) -> None:
        """Arrays, buffers, tuples of those and batches stand for addresses, and None for zero."""
        given = {name: value for name, value in arguments.items() if value is not None}
        self.operations.append({"kind": kind, **given})

    def reserve_scratch(self, floats: int) -> None:
        self.scratch_floats = max(self.scratch_floats, floats)


class RecordedStage(Stage):
    def __init__(
        self,
        recording: Recording,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        pool: ThreadPool,
    ) -> None:
        self._recording = recording  # keeps alive all that the program points at
        self._operations = recording.operations
        self._tally, max_rows = recording.experts_read.data, recording.max_rows
        self._memory = _share_memory(self._operations, [*inputs, *outputs], max_rows)
        self.inputs = [self._memory[buffer][:, : buffer.width] for buffer in inputs]
        self._outputs = [self._memory[buffer][:, : buffer.width] for buffer in outputs]
        self._batch = Batch(max_rows)
        self.columns = self._batch.columns
        operations = [
            {"batch": self._batch.address}
            | {name: self._argument(value) for name, value in operation.items()}
            for operation in self._operations
        ]
        self._program = program.assemble(operations)
        cuts, self.sublayer_bounds = sublayers.cut(
            [operation["kind"] in _ATTENDING for operation in operations],
            ["add" in operation for operation in operations],
            recording.weight_bytes,
        )
        self._sublayers = [
            program.assemble(_standing_alone(operations[first:end]))
            for first, end in itertools.pairwise(cuts)
        ]
        self._sublayer_addresses = [each.ctypes.data for each in self._sublayers]
        between = [
            [self._memory[buffer][:, : buffer.width] for buffer in buffers]
            for buffers in sublayers.live(
                list(map(_buffers, self._operations)), cuts[1:-1], inputs, outputs
            )
        ]
        self._carried = [self.inputs, *between, self._outputs]
        self._address = self._program.ctypes.data
        self._pool = pool
        pool.reserve_scratch(recording.scratch_floats)

    def run(self, count: int) -> list[Floats]:
        self._run(self._address, count)
        return self._outputs

    def run_sublayer(self, index: int, count: int) -> None:
        self._run(self._sublayer_addresses[index], count)

    def carried_into(self, index: int) -> list[Floats]:
        return self._carried[index]

    def _run(self, address: int, count: int) -> None:
        self._batch.resize(count)
        self._pool.run(address)
        self.experts_read, self._tally[0] = self._tally[0], 0

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Batch):
            return value.address
        if isinstance(value, Buffer):
            value = self._memory[value]
        if isinstance(value, tuple):
            self._recording.kept.append(value := np.array([*map(self._argument, value)]))
        return value.ctypes.data if isinstance(value, np.ndarray) else value


def _standing_alone(operations: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A whole stage groups its rows for attention once. A sublayer may have other rows."""
    attention = [each for each in operations if each["kind"] == program.ATTENTION]
    return [each | {"kind": program.GROUPING} for each in attention[:1]] + operations


def _buffers(operation: dict[str, Any]) -> list[Buffer]:
    values = [*operation.values(), *operation.get("parts", ())]
    return [value for value in values if isinstance(value, Buffer)]


def _share_memory(
    operations: list[dict[str, Any]], lasting: list[Buffer], max_rows: int
) -> dict[Buffer, Floats]:
    """Give each value memory, reusing that of dead ones, so that a stage stays in cache."""

    def allocate(buffer: Buffer) -> Floats:
        return lazy_zeros((max_rows * buffer.copies, buffer.stride), np.float32)

    uses = [*map(_buffers, operations)]
    last_use = {buffer: index for index, used in enumerate(uses) for buffer in used}
    memory = {buffer: allocate(buffer) for buffer in lasting}
    spare: defaultdict[tuple[int, int], list[Floats]] = defaultdict(list)
    for index, used in enumerate(uses):
        for buffer in used:
            if buffer not in memory:
                free = spare[buffer.copies, buffer.stride]
                memory[buffer] = free.pop() if free else allocate(buffer)
        for buffer in dict.fromkeys(used):
            if last_use[buffer] == index and buffer not in lasting:
                spare[buffer.copies, buffer.stride].append(memory[buffer])
    return memory
