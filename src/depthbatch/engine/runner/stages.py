"""A model's stages on a back end, and the pool of hidden states between them."""

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from depthbatch.backends.interface import HostBackend, Stage, Value
from depthbatch.core.arrays import Flags, Floats, Ints
from depthbatch.core.host import lazy_zeros
from depthbatch.core.options import EngineOptions
from depthbatch.core.protocol import Request
from depthbatch.core.sampling import Samples, SamplingTable
from depthbatch.engine.runner.batch import RowBatch
from depthbatch.engine.runner.exits import ExitRules
from depthbatch.engine.runner.grammars import Grammars
from depthbatch.engine.runner.meters import StageMeter, weigh
from depthbatch.engine.runner.replay import ReplayedAgreement, ReplayedExits
from depthbatch.engine.runner.rules import jit
from depthbatch.engine.runner.rules.jit import FloatGrid, Int32Grid, Int64Grid, compiled
from depthbatch.engine.runner.rules.state import Rows
from depthbatch.engine.steps import Layout
from depthbatch.models.base import Model

_LEAST_HEAD_ROWS = 48  # logits are large, so a long prompt is scored in slices


class ModelStages:
    def __init__(
        self,
        model: Model,
        backend: HostBackend,
        layout: Layout,
        options: EngineOptions,
        grammars: Grammars,
    ) -> None:
        self.table: Ints = lazy_zeros(layout.table_shape, np.int32)
        self.sampling = SamplingTable(layout.seats, layout.max_length, model.vocabulary)
        self.grammars = grammars
        self.meters: dict[str, StageMeter] = {}
        self.backend = backend
        self._model, self._layout = model, layout
        depths, rates = options.replay_depths, options.replay_acceptance
        self._exits = ReplayedExits(layout, depths) if depths else ExitRules(layout)
        self._agreement = ReplayedAgreement(layout, rates, model.vocabulary) if rates else None
        self._random_state = np.zeros(layout.seats, np.bool_)
        self._long_context = np.zeros(layout.seats, np.bool_)
        self._no_exits = np.zeros(layout.rows, np.bool_)
        self._head_rows = head_rows(layout)
        draws = self._draws = np.zeros((2, layout.rows), np.int64)  # [seat | position, row]
        self._draws_of = functools.lru_cache(64)(lambda count: tuple(draws[:, :count]))
        self._scatter = compiled(_scatter)

        def pool() -> Floats:
            return lazy_zeros((layout.hidden_states, model.width), np.float32)

        self._carried = [pool() for _ in range(model.carried)]
        self._states, self._from_prelude = (
            self._carried[0],
            self._carried[model.has_initial_state :],
        )
        self._recurring = self._carried[: model.recurring]
        self._for_head = pool() if layout.outer_planes else self._states

        lines = self.table.reshape(-1, layout.max_length)
        states = layout.state_lines, model.cache.state_floats
        backend.allocate_cache(layout.groups, layout.slots + 1, lines, states)
        self._prelude = self._compile(model.prelude, [], layout.rows)
        self._core = self._compile(model.core, self._carried, layout.rows)
        self.sublayer_bounds = self._core.bounds
        if layout.outer_planes:
            self._coda = self._compile(model.coda, self._carried, layout.rows)
        self._head = self._compile(model.head, [self._for_head], self._head_rows)

    def seat(self, seat: int, request: Request) -> None:
        self._exits.seat(seat, request)
        self.grammars.seat(seat, request)
        if self._agreement:
            self._agreement.seat(seat, request)
        self._random_state[seat] = request.random_state
        self._long_context[seat] = request.long_context

    def prelude(self, rows: RowBatch) -> None:
        for result, pool in zip(self._prelude(rows.records), self._from_prelude, strict=True):
            self._scatter(rows.records, result, pool)
        if self._model.has_initial_state:
            self._states[rows.hidden] = 0
            noisy = rows[self._random_state[rows.seats]]
            for hidden, position in zip(noisy.hidden, noisy.positions.tolist(), strict=True):
                self._states[hidden] = self._model.initial_state(position)

    def core(self, rows: RowBatch) -> Flags:
        return self._end_loop(rows, self._core(rows.records))

    def sublayers(
        self, rows: RowBatch, first: int, end: int, should_stop: Callable[[], bool] | None
    ) -> tuple[int, Flags]:
        reached, results = self._core.run_part(rows.records, first, end, should_stop)
        is_done = reached == len(self.sublayer_bounds) - 1
        return reached, self._end_loop(rows, results) if is_done else self._no_exits

    def _end_loop(self, rows: RowBatch, results: Sequence[Floats]) -> Flags:
        exits = self._no_exits
        if self._exits.in_use:
            state, *gate = (result[: len(rows)] for result in results)
            before = self._states[rows.hidden]
            exits = self._exits.decide(rows, self._tokens(rows), before, state, *gate)
        for result, pool in zip(results, self._recurring, strict=False):
            self._scatter(rows.records, result, pool)
        return exits

    def coda(self, rows: RowBatch) -> None:
        self._scatter(rows.records, self._coda(rows.records)[0], self._for_head)

    def sample(self, rows: RowBatch) -> Samples:
        count, most = len(rows.records), self._head_rows
        if count > most:
            parts = [self.sample(rows[start : start + most]) for start in range(0, count, most)]
            return Samples._make(map(np.concatenate, zip(*parts, strict=True)))
        [logits] = self._head(rows.records)
        seats, positions = self._draws_of(count)
        guided = self.grammars.mask(self.sampling, seats, positions)
        samples = self.backend.sample(logits, self.sampling, seats, positions)
        self.grammars.advance(self.sampling, guided, samples.tokens)
        if self._agreement:
            samples.tokens[:] = self._agreement.tokens(rows, self._tokens(rows))
        return samples

    def _tokens(self, rows: RowBatch) -> Ints:
        tokens: Ints = self.sampling.tokens[rows.seats, rows.positions]
        return tokens

    def _compile(
        self, definition: Callable[..., Sequence[Value]], pools: list[Floats], max_rows: int
    ) -> "_PooledStage":
        stage = self.backend.compile(definition, [self._model.width] * len(pools), max_rows)
        meter = self.meters[definition.__name__] = StageMeter(*weigh(definition, len(pools)))
        layout, in_core = self._layout, definition == self._model.core
        planes = (layout.outer_planes, layout.loop_planes) if in_core else (0, 0)
        describe = functools.partial(
            compiled(_describe), self.sampling.tokens, self._long_context, self.table.shape[1],
            *planes, layout.loops, stage.columns, self._draws,
        )  # fmt: skip
        return _PooledStage(stage, pools, meter, describe)


class _PooledStage:
    """A stage that takes its rows' inputs from pools."""

    def __init__(
        self, stage: Stage, pools: list[Floats], meter: StageMeter, describe: Callable[[Rows], int]
    ) -> None:
        self.bounds = stage.sublayer_bounds
        self._stage, self._meter, self._describe = stage, meter, describe
        self._inputs = list(zip(pools, stage.inputs, strict=True))
        self._gather, self._scatter = compiled(_gather), compiled(_scatter)

    def __call__(self, rows: Rows) -> Sequence[Floats]:
        count, stage, meter = self._describe(rows), self._stage, self._meter
        for pool, buffer in self._inputs:
            self._gather(rows, pool, buffer)
        began = time.perf_counter()
        results = stage.run(count)
        meter.seconds += time.perf_counter() - began
        meter.passes += 1
        meter.rows += count
        meter.expert_bytes += stage.experts_read * meter.bytes_an_expert
        return results

    def run_part(
        self, rows: Rows, first: int, end: int, should_stop: Callable[[], bool] | None
    ) -> tuple[int, Sequence[Floats]]:
        """Returns the sublayer that it got to. Unless that is the last, the rows are parked."""
        count, stage, meter = self._describe(rows), self._stage, self._meter
        for pool, buffer in self._parked[first]:
            self._gather(rows, pool, buffer)
        began = time.perf_counter()
        for reached in range(first + 1, end + 1):
            stage.run_sublayer(reached - 1, count)
            meter.expert_bytes += stage.experts_read * meter.bytes_an_expert
            if reached < end and should_stop and should_stop():
                break
        meter.seconds += time.perf_counter() - began
        if reached < len(self._parked):
            for pool, buffer in self._parked[reached]:
                self._scatter(rows, buffer, pool)
        else:
            meter.passes += 1
            meter.rows += count
        return reached, stage.carried_into(reached)

    @functools.cached_property
    def _parked(self) -> list[list[tuple[Floats, Floats]]]:
        """Before each sublayer: where each of the values that it is given waits, and its buffer."""

        @functools.cache
        def pool(width: int, rank: int) -> Floats:
            return lazy_zeros((len(self._inputs[0][0]), width), np.float32)

        return [self._inputs] + [
            [(pool(x.shape[1], rank), x) for rank, x in enumerate(self._stage.carried_into(index))]
            for index in range(1, len(self.bounds) - 1)
        ]


def _describe(
    tokens: Int32Grid,
    long_context: jit.Flags,
    planes: int,
    first_plane: int,
    loop_planes: int,
    loops: int,
    columns: Int64Grid,
    draws: Int64Grid,
    rows: Rows,
) -> int:
    """Write a batch as a stage reads it, and as the sampler does. Returns its size."""
    for index, row in enumerate(rows):
        columns[0, index], columns[1, index] = tokens[row.seat, row.position], row.position
        columns[2, index] = (
            row.seat * planes + first_plane + max(row.loops, row.least_loop) * loop_planes
        )
        line = row.loops if loop_planes else 0
        columns[3, index], columns[4, index] = row.source * loops + line, row.target * loops + line
        columns[5, index], columns[6, index] = long_context[row.seat], row.loops
        draws[0, index], draws[1, index] = row.seat, row.position + 1
    return len(rows)


def _gather(rows: Rows, pool: FloatGrid, buffer: FloatGrid) -> None:
    for index, row in enumerate(rows):
        for column in range(pool.shape[1]):
            buffer[index, column] = pool[row.hidden, column]


def _scatter(rows: Rows, buffer: FloatGrid, pool: FloatGrid) -> None:
    for index, row in enumerate(rows):
        for column in range(pool.shape[1]):
            pool[row.hidden, column] = buffer[index, column]


def head_rows(layout: Layout) -> int:
    """The most in one pass of the head."""
    return min(max(layout.seats, _LEAST_HEAD_ROWS), layout.rows)
