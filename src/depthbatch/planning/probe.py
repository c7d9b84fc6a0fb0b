"""Times the real model's stages, on batches made up for the purpose."""

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from depthbatch.backends.conditions import ALWAYS
from depthbatch.core.arrays import Floats
from depthbatch.core.params import SamplingParams
from depthbatch.core.requests import make_request
from depthbatch.engine.build import LoadedEngine
from depthbatch.engine.runner.batch import RowBatch
from depthbatch.engine.runner.stages import ModelStages
from depthbatch.planning.costs import CODA, CORE, HEAD, PRELUDE, STAGES, Costs

if TYPE_CHECKING:  # it imports Triton
    from depthbatch.engine.runner.device.stages import DeviceStages

_SMALL_BATCHES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_LEAST_ROWS = 16  # a smaller batch is repeated, since it is over so soon
_CONTEXT_STREAMS, _CONTEXT_ROWS = 8, 64
_SHORTEST_CONTEXT, _LONGEST_CONTEXT = 256, 8192
_SLOTS_A_PAGE = 8  # at least


class _Batch(NamedTuple):
    seats: int
    rows: int  # of each
    start: int = 0

    @property
    def context(self) -> float:
        return self.seats * self.rows * (self.start + (self.rows - 1) / 2)


class Probe:
    """It overwrites the engine's cache, so the engine is of no use afterwards."""

    def __init__(self, loaded: LoadedEngine, usual_context: int) -> None:
        self._loaded, layout = loaded, loaded.layout
        greedy = SamplingParams(max_tokens=1, temperature=0)
        self._request = make_request(0, [0], greedy, loaded.info)
        self._random = np.random.default_rng(0)
        self._seats = min(layout.seats, layout.rows)
        doubles = [64 << power for power in range(layout.rows.bit_length())]
        sizes = {min(size, layout.rows) for size in (*_SMALL_BATCHES, *doubles)}
        self._plain = [_Batch(n, 1) if n <= self._seats else _Batch(1, n) for n in sorted(sizes)]
        self._plain = [batch for batch in self._plain if batch.rows <= layout.max_length]
        # Each far batch has a near twin, and their difference is the cost of context.
        start = int(np.clip(usual_context, _SHORTEST_CONTEXT, _LONGEST_CONTEXT))
        start, rows = min(start, layout.max_length - 2), min(_CONTEXT_ROWS, layout.rows)
        rows = min(rows, layout.max_length // 2)
        self._streams = _Batch(min(_CONTEXT_STREAMS, self._seats), 1, start)
        self._prompt = _Batch(1, rows, min(start, layout.max_length - rows))
        self._seconds: dict[_Batch, list[Floats]] = {}
        self._cycle = min(layout.slots, self._streams.seats * (start + 1))
        self._touch_cache()

    def measure(self, seconds: float) -> Costs:
        """Every round times each batch, so that drift moves them all alike."""
        end, rounds = time.perf_counter() + seconds, 0
        while rounds < 2 or time.perf_counter() < end:
            self._round(backwards=rounds % 2 == 1)
            rounds += 1
        return self._costs()

    def _round(self, backwards: bool) -> None:
        twins = [
            batch
            for far in (self._streams, self._prompt)
            for batch in (far, far._replace(start=0), far)
        ]
        for batch in [*self._plain, *twins][:: -1 if backwards else 1]:
            for _ in range(max(1, min(4, _LEAST_ROWS // (batch.seats * batch.rows)))):
                self._seconds.setdefault(batch, []).append(self._time(batch))

    def _seat(self) -> None:
        stages, request = self._loaded.stages, self._request
        for seat in range(self._seats):
            stages.seat(seat, request)
            stages.sampling.seat(seat, request.sampling, 0, (), 1)

    def _touch_cache(self) -> None:
        """Pages that were never written are all one page of zeros, which is too quick to read."""
        self._seat()
        slots = 1 + np.arange(0, self._cycle, _SLOTS_A_PAGE)
        batch = self._plain[-1]
        for first in range(0, len(slots), batch.seats * batch.rows):
            rows = self._rows(batch)
            some = np.resize(slots[first : first + len(rows)], len(rows))
            for plane in range(self._loaded.layout.planes(1)):
                self._loaded.stages.table[rows.seats, plane, rows.positions] = some
            self._run(rows, batch)

    def _time(self, batch: _Batch) -> Floats:
        length = batch.start + batch.rows
        slots = 1 + np.arange(batch.seats * length).reshape(-1, 1, length) % self._cycle
        planes = self._loaded.layout.planes(1)
        self._loaded.stages.table[: batch.seats, :planes, :length] = slots
        return self._run(self._rows(batch), batch)

    def _rows(self, batch: _Batch) -> RowBatch:
        seats = np.repeat(np.arange(batch.seats), batch.rows)
        positions = np.tile(batch.start + np.arange(batch.rows), batch.seats)
        rows = RowBatch.new(seats, positions, np.arange(len(seats)), np.ones_like(seats))
        if states := self._loaded.layout.states:
            rows.records["source"] = rows.records["target"] = 1 + seats % states
        # Equal tokens would all take the same experts.
        tokens = self._random.integers(self._loaded.info.vocabulary, size=len(seats))
        self._loaded.stages.sampling.tokens[seats, positions] = tokens
        return rows

    def _run(self, rows: RowBatch, batch: _Batch) -> Floats:
        stages, seconds = self._loaded.stages, np.zeros(len(STAGES))
        if not isinstance(stages, ModelStages):
            return self._run_on_device(stages, rows, batch)
        calls: dict[int, Callable[[RowBatch], Any]] = {PRELUDE: stages.prelude, CORE: stages.core}
        if self._loaded.layout.outer_planes:
            calls[CODA] = stages.coda
        if batch.rows == 1:
            calls[HEAD] = stages.sample
        for stage, call in calls.items():
            began = time.perf_counter()
            call(rows)
            seconds[stage] = time.perf_counter() - began
        return seconds

    def _run_on_device(self, stages: "DeviceStages", rows: RowBatch, batch: _Batch) -> Floats:
        """By the device's own clock, since a launch returns at once."""
        layout, before = self._loaded.layout, _metered(stages)
        always, no_slots = np.full(len(rows), ALWAYS), np.zeros((len(rows), 0), np.int64)
        stages.begin_step()
        for seat in range(batch.seats):
            stages.seat(seat, self._request)
            stages.send_seat(
                seat, stages.table[seat, : layout.planes(1), : batch.start + batch.rows], 1, 0
            )
        stages.prelude(rows, always, no_slots, stages.sampling.tokens[rows.seats, rows.positions])
        stages.core(rows, always, no_slots)
        if layout.outer_planes:
            stages.coda(rows, always)
        if batch.rows == 1:
            stages.sample(rows, always)
        stages.end_step()()
        return _metered(stages) - before

    def _costs(self) -> Costs:
        mean = {batch: np.mean(times, axis=0) for batch, times in self._seconds.items()}

        def slope(far: _Batch) -> Floats:
            near = far._replace(start=0)
            slopes: Floats = (mean[far] - mean[near]).clip(0) / max(1, far.context - near.context)
            slopes[HEAD] = 0
            return slopes

        decode_context, prompt_context = slope(self._streams), slope(self._prompt)
        # A slope that reads too high must not make a long prompt cheaper than a smaller batch.
        plain = [batch for batch in self._plain if batch.rows == 1][-1]
        for batch in self._plain:
            if batch.context:
                most = (mean[batch] - mean[plain]).clip(0) / batch.context
                prompt_context = np.minimum(prompt_context, most)
        counts = np.arange(self._loaded.layout.rows + 1)
        by_rows = np.zeros((len(STAGES), len(counts)))
        for stage in range(len(STAGES)):
            batches = [batch for batch in self._plain if stage != HEAD or batch.rows == 1]
            sizes = [batch.seats * batch.rows for batch in batches]
            times = [mean[b][stage] - b.context * prompt_context[stage] for b in batches]
            beyond = np.maximum(counts / sizes[-1], 1)
            by_rows[stage] = np.interp(counts, [0, *sizes], [0, *times]).clip(0) * beyond
        return Costs(by_rows, decode_context, prompt_context, host=0.0)


def _metered(stages: "DeviceStages") -> Floats:
    meters = stages.meters
    return np.array([meters[name].seconds if name in meters else 0.0 for name in STAGES])
