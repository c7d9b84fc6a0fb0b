"""Records a stage's operations once, and replays them for each batch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from depthbatch.backends.cpu import attention, integers, linear, pairs, program
from depthbatch.backends.cpu.jit import BATCH
from depthbatch.backends.cpu.packing import PackedMatrix, round_up
from depthbatch.backends.cpu.target import PANEL
from depthbatch.backends.cpu.threads import ThreadPool
from depthbatch.backends.interface import Attention, CacheShape, Stage
from depthbatch.core.arrays import Floats, Ints
from depthbatch.core.host import lazy_zeros


@dataclass(frozen=True)
class Cache:
    shape: CacheShape
    data: np.ndarray[Any, Any]  # [layer][head][key or value][slot][padded head size]
    table: Ints


@dataclass(eq=False)
class Buffer:
    """A value of a stage. It gets its memory once the whole stage is recorded."""

    width: int

    @property
    def stride(self) -> int:
        # Products write whole panels. Rows a multiple of 4 KB apart would share cache sets.
        padded = round_up(self.width, max(PANEL, 16))
        return padded + 16 if padded % 512 == 0 else padded


class Batch:
    """The rows that a program runs on, where its kernels look for them."""

    def __init__(self, max_rows: int) -> None:
        self._columns = np.zeros((4, max_rows + 2), np.int64)
        self._record = np.array([(0, *(column.ctypes.data for column in self._columns))], BATCH)
        self._count = self._record["rows"].data
        self._max_rows = max_rows
        self.columns = self._columns[:3, :max_rows]
        self.address = self._record.ctypes.data

    def resize(self, count: int) -> None:
        if not 0 < count <= self._max_rows:
            raise ValueError(f"a batch must have 1 to {self._max_rows} rows, not {count}")
        self._count[0] = count


class Recorder:
    """`Ops` that write down what they are asked for."""

    def __init__(self, cache: Cache, threads: int) -> None:
        self.operations: list[dict[str, Any]] = []
        self.scratch_floats = linear.SCRATCH_FLOATS
        self._cache, self._threads = cache, threads
        self._grouped = False

    def embed(self, table: PackedMatrix, scale: float = 1.0) -> Buffer:
        return self._rowwise(
            program.EMBED,
            table.inputs,
            weights=table.data,
            item_size=table.data.itemsize,
            scales=table.scales,
            scale=scale,
        )

    def rotation(self, frequencies: Floats) -> Buffer:
        return self._rowwise(program.ROTATION, 2 * len(frequencies), weights=frequencies)

    def norm(self, x: Buffer, weight: Floats, epsilon: float, add: Buffer | None = None) -> Buffer:
        return self._rowwise(program.NORM, x.width, x=x, weights=weight, epsilon=epsilon, add=add)

    def linear(self, x: Buffer, matrix: PackedMatrix, add: Buffer | None = None) -> Buffer:
        if matrix.scales is not None:
            x = self._narrow(program.QUANTIZE, x, integers.quantized_width(x.width))
        elif matrix.data.ndim == 4:
            x = self._narrow(program.PAIRING, x, pairs.paired_width(x.width))
        out, panels = Buffer(matrix.outputs), len(matrix.data) // 2
        self._record(
            program.LINEAR,
            x=x,
            x_stride=x.stride,
            inputs=matrix.data.shape[1],
            weights=matrix.data,
            item_size=matrix.data.itemsize,
            panels=panels,
            twins=linear.count_twins(panels, self._threads),
            gated=matrix.gated,
            scales=matrix.scales,
            bias=matrix.bias,
            add=add,
            out=out,
            out_stride=out.stride,
        )
        return out

    def attention(self, qkv: Buffer, rotation: Buffer, layer: Attention) -> Buffer:
        shape, data, table = self._cache.shape, self._cache.data, self._cache.table
        *_, slots, padded_size = data.shape
        out = Buffer(layer.query_heads * shape.head_size)
        kinds = [program.CACHE_WRITE, program.ATTENTION]
        for kind in kinds if self._grouped else [program.GROUPING, *kinds]:
            self._record(
                kind,
                qkv=qkv,
                qkv_stride=qkv.stride,
                rotation=rotation,
                rotation_stride=rotation.stride,
                out=out,
                out_stride=out.stride,
                query_norm=layer.query_norm,
                key_norm=layer.key_norm,
                epsilon=layer.epsilon,
                query_heads=layer.query_heads,
                heads=shape.heads,
                size=shape.head_size,
                padded_size=padded_size,
                window=layer.window or table.shape[1],
                cache=data[layer.cache_layer],
                item_size=data.itemsize,
                slots=slots,
                table=table,
                table_stride=table.shape[1],
            )
        self._grouped = True
        needed = attention.scratch_floats(padded_size, layer.query_heads // shape.heads)
        self.scratch_floats = max(self.scratch_floats, needed)
        return out

    def _narrow(self, kind: int, x: Buffer, words: int) -> Buffer:
        out = Buffer(words)
        self._record(kind, x=x, x_stride=x.stride, width=x.width, out=out, stride=out.stride)
        return out

    def _rowwise(self, kind: int, width: int, **arguments: Any) -> Buffer:
        out = Buffer(width)
        self._record(kind, width=width, out=out, stride=out.stride, **arguments)
        return out

    def _record(self, kind: int, **arguments: Any) -> None:
        given = {name: value for name, value in arguments.items() if value is not None}
        self.operations.append({"kind": kind, **given})


class RecordedStage(Stage):
    def __init__(
        self,
        recorder: Recorder,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        max_rows: int,
        pool: ThreadPool,
    ) -> None:
        self._operations = recorder.operations  # keeps alive all that the program points at
        self._memory = _share_memory(self._operations, [*inputs, *outputs], max_rows)
        self.inputs = [self._memory[buffer][:, : buffer.width] for buffer in inputs]
        self._outputs = [self._memory[buffer][:, : buffer.width] for buffer in outputs]
        self._batch = Batch(max_rows)
        self.columns = self._batch.columns
        self._program = program.assemble(
            [
                {"batch": self._batch.address}
                | {name: self._argument(value) for name, value in operation.items()}
                for operation in self._operations
            ]
        )
        self._address = self._program.ctypes.data
        self._pool = pool
        pool.reserve_scratch(recorder.scratch_floats)

    def run(self, count: int) -> list[Floats]:
        self._batch.resize(count)
        self._pool.run(self._address)
        return self._outputs

    def _argument(self, value: Any) -> Any:
        if isinstance(value, Buffer):
            value = self._memory[value]
        return value.ctypes.data if isinstance(value, np.ndarray) else value


def _share_memory(
    operations: list[dict[str, Any]], lasting: list[Buffer], max_rows: int
) -> dict[Buffer, Floats]:
    """Give each value memory, reusing that of dead ones, so that a stage stays in cache."""

    def allocate(buffer: Buffer) -> Floats:
        return lazy_zeros((max_rows, buffer.stride), np.float32)

    uses = [[v for v in operation.values() if isinstance(v, Buffer)] for operation in operations]
    last_use = {buffer: index for index, used in enumerate(uses) for buffer in used}
    memory = {buffer: allocate(buffer) for buffer in lasting}
    spare: defaultdict[int, list[Floats]] = defaultdict(list)
    for index, used in enumerate(uses):
        for buffer in used:
            if buffer not in memory:
                free = spare[buffer.stride]
                memory[buffer] = free.pop() if free else allocate(buffer)
        for buffer in dict.fromkeys(used):
            if last_use[buffer] == index and buffer not in lasting:
                spare[buffer.stride].append(memory[buffer])
    return memory
