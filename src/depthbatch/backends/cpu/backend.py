"""The CPU back end. Weights and cache have the chosen type; arithmetic is float32.

Products are made on pairs of bfloat16 or of integers where that is faster (see `target.py`).
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from depthbatch.backends.cpu import program, sampler
from depthbatch.backends.cpu.packing import PackedMatrix, QuantizedMatrix, pack
from depthbatch.backends.cpu.recorder import Cache, Recorder
from depthbatch.backends.cpu.slots import cell_bytes
from depthbatch.backends.cpu.stage import Batch, Buffer, RecordedStage
from depthbatch.backends.cpu.target import INT16_PRODUCTS, PANEL
from depthbatch.backends.cpu.threads import ThreadPool
from depthbatch.backends.interface import (
    SILU,
    Activation,
    Gain,
    Segments,
    Stack,
    Stage,
    check_alike,
    segments,
)
from depthbatch.core.arrays import Floats, Ints
from depthbatch.core.groups import Banks, CacheGroup
from depthbatch.core.host import lazy_zeros
from depthbatch.core.sampling import Samples, SamplingTable
from depthbatch.weights.cache import WeightCache
from depthbatch.weights.weight import Weight


class CpuBackend:
    cache: Cache | None = None

    def __init__(
        self,
        dtype: str,
        threads: int,
        int8: bool = False,
        cache_type: str | None = None,
        beside: "CpuBackend | None" = None,
    ) -> None:
        """It shares the threads of the back end that it runs `beside`."""
        self._dtype = dtype
        self._packed_type = "int16" if INT16_PRODUCTS and dtype == "bfloat16" else dtype
        if int8:
            self._packed_type = "int8"
        self._cache_type = cache_type or dtype
        self._matrices: list[PackedMatrix] = []
        self._threads = threads
        self._pool: ThreadPool = beside._pool if beside else ThreadPool(threads)
        self._sampler: _Sampler | None = None

    def matrix(
        self, weight: Weight, bias: Weight | None = None, gain: Gain = None, precise: bool = False
    ) -> PackedMatrix | Segments:
        # Products write whole panels, so each segment must start at one.
        if weight.parts and not any(part.shape[0] % PANEL for part in weight.parts[:-1]):
            pieces = segments(weight, bias, gain)
            return Segments(self._add([part], self._packed_type, *rest) for part, *rest in pieces)
        return self._add([weight], self._dtype if precise else self._packed_type, bias, gain)

    def gated_matrix(
        self,
        gate: Weight,
        up: Weight,
        activation: Activation = SILU,
        bias: Weight | None = None,
        gain: Gain = None,
    ) -> PackedMatrix:
        return self._add([gate, up], self._packed_type, bias, gain, activation)

    def _add(self, weights: list[Weight], dtype: str, *others: Any) -> PackedMatrix:
        parts = [weight.for_kernels() for weight in weights]
        if QuantizedMatrix.takes(parts):
            self._matrices.append(QuantizedMatrix(parts, *others))
        else:
            self._matrices.append(PackedMatrix(parts, dtype, *others))
        return self._matrices[-1]

    def stack(self, matrices: Sequence[PackedMatrix]) -> Stack:
        check_alike(getattr(matrix, "layouts", None) for matrix in matrices)
        return Stack(matrices)

    def vector(self, weight: Weight) -> Floats:
        return weight.floats()

    def pack(self, cache: WeightCache | None = None) -> int:
        """Call after the last matrix, before `compile`. Returns the bytes mapped from `cache`."""
        return pack(self._matrices, self._threads, cache)

    def slot_bytes(self, groups: Sequence[CacheGroup]) -> int:
        banks = self._banks(groups)
        return banks.count * banks.size

    def _banks(self, groups: Sequence[CacheGroup]) -> Banks:
        return Banks(groups, lambda kv: (2 * kv.heads, cell_bytes(kv.head_size, self._cache_type)))

    def allocate_cache(
        self,
        groups: Sequence[CacheGroup],
        slots: int,
        table: Ints,
        states: tuple[int, int] = (1, 0),
    ) -> None:
        banks = self._banks(groups)
        data = lazy_zeros((banks.count, slots, banks.size), np.uint8)
        state_memory = lazy_zeros(states, np.float32, huge_pages=True)
        self.cache = Cache(banks, self._cache_type, data, table, state_memory)

    def compile(
        self, stage: Callable[..., Sequence[Buffer]], input_widths: Sequence[int], max_rows: int
    ) -> Stage:
        recorder = Recorder(self.cache, self._threads, max_rows, self._dtype)
        inputs = [Buffer(width) for width in input_widths]
        return RecordedStage(recorder, inputs, stage(recorder, *inputs), self._pool)

    def sample(self, logits: Floats, table: SamplingTable, seats: Ints, positions: Ints) -> Samples:
        last = self._sampler
        if last is None or last.table is not table or last.max_rows < len(seats):
            last = self._sampler = _Sampler(table, self._pool, max(len(table.settings), len(seats)))
        return last(logits, seats, positions)


class _Sampler:
    """A program of one operation, bound to a table."""

    def __init__(self, table: SamplingTable, pool: ThreadPool, max_rows: int) -> None:
        self.table, self.max_rows, self._pool = table, max_rows, pool
        self._batch = Batch(max_rows)
        _, self._positions, self._seats = self._batch.columns[:3]
        self._logits: Floats | None = None
        self._out = Samples.zeros(max_rows)
        arrays = self._out._asdict() | {
            "settings": table.settings,
            "history": table.tokens,
            "stop_tokens": table.stop_tokens,
            "bias_tokens": table.bias_tokens,
            "bias_values": table.bias_values,
            "masks": table.masks,
        }
        self._program = program.assemble(
            [
                {"kind": program.SAMPLE, "batch": self._batch.address}
                | {"history_stride": table.tokens.shape[1]}
                | {name: array.ctypes.data for name, array in arrays.items()}
            ]
        )
        record = self._program[0, : sampler.SAMPLE.itemsize].view(sampler.SAMPLE)
        self._source = record[["logits", "stride", "vocabulary"]]
        self._address = self._program.ctypes.data

    def __call__(self, logits: Floats, seats: Ints, positions: Ints) -> Samples:
        count = len(seats)
        self._batch.resize(count)
        self._seats[:count], self._positions[:count] = seats, positions
        if logits is not self._logits:  # the head gives the same array in every step
            if logits.dtype != np.float32 or logits.strides[1] != 4:
                raise ValueError("logits must be rows of float32")
            self._source[0] = logits.ctypes.data, logits.strides[0] // 4, logits.shape[1]
            self._pool.reserve_scratch(sampler.scratch_floats(logits.shape[1]))
            self._logits = logits
        self._pool.run(self._address)
        return Samples._make([array[:count].copy() for array in self._out])
