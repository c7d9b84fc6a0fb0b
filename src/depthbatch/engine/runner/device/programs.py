"""A model's stages as programs over fixed buffers, one for each size of batch."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from depthbatch.backends.cuda import exits, replay, rows, sampler
from depthbatch.backends.cuda.attention import WIDEST_TALL_HEAD, Tiling
from depthbatch.backends.cuda.backend import Ops, TritonBackend
from depthbatch.backends.cuda.cache import Cache
from depthbatch.backends.cuda.layer_groups import LayerGroups
from depthbatch.backends.cuda.parking import Parking
from depthbatch.backends.cuda.seats import SeatTables
from depthbatch.backends.interface import Value
from depthbatch.core.options import EngineOptions
from depthbatch.core.sampling import MAX_CHAIN
from depthbatch.engine.steps import Layout
from depthbatch.models.base import Model

STAGES = ("prelude", "core", "coda", "head")
_DECODE_LANES, _PROMPT_LANES = 16, 64  # of attention's tiles
_MOST_GROUPS = 8  # each costs a graph for every size of batch, and a copy of its rows' values


class Shape(NamedTuple):
    stage: str
    rows: int
    has_prompts: bool  # runs of rows that are long enough for tall tiles
    group: int | None = None  # of the core's layers, if it runs only those

    def for_groups(self, most: int) -> "Shape":
        """Groups seldom run without prompts, so those come in fewer sizes: powers of two."""
        if self.has_prompts:
            return self
        return self._replace(rows=min(most, 1 << (self.rows - 1).bit_length()))


def buckets(most: int) -> list[int]:
    """Padding is free while a pass waits for its weights; later it stays under an eighth."""
    sizes = [1]
    while (size := sizes[-1]) < most:
        step = min(size, 16) if size < 256 else 1 << size.bit_length() - 4
        sizes.append(min(most, size + step))
    return sizes


class Programs:
    """Everything that lives on the device between steps, and what runs on it."""

    def __init__(
        self,
        model: Model,
        backend: TritonBackend,
        layout: Layout,
        options: EngineOptions,
        seats: SeatTables,
        head_rows: int,
    ) -> None:
        self._model, self._backend, self._layout, self._seats = model, backend, layout, seats
        self._deterministic, place = options.deterministic, backend.device.place
        integers = functools.partial(torch.zeros, dtype=torch.int32, device=place)
        reals = functools.partial(torch.zeros, dtype=torch.float32, device=place)
        hidden = layout.hidden_states + 1

        self.rows = integers(layout.rows, rows.WORDS.value)
        self.samples = integers(head_rows, sampler.RESULT_WORDS.value)
        # One copy fetches the done flags, and each stage's counts of real rows and of experts read.
        self.status = integers(hidden + 2 * len(STAGES))
        slots = integers(layout.table_shape)
        self.tables = rows.Tables(
            slots, seats.tokens, self.status[:hidden], layout.outer_planes, layout.loop_planes
        )
        self.cache = Cache(
            layout.groups, layout.slots + 1, slots, backend.dtype, backend.device.processors,
            states=(layout.state_lines, model.cache.state_floats), coding=backend.cache_type,
        )  # fmt: skip
        self.pool = reals(model.carried, hidden, model.width)
        self.for_head = reals(hidden, model.width) if layout.outer_planes else self.pool[0]
        self._staying = reals(hidden)
        # No other policy parks rows, so those are spared the graphs.
        most_groups = _MOST_GROUPS if options.policy == "depth" else 1
        self.groups = LayerGroups(model.core, model.carried, most_groups)
        self._parking, self._uncounted = Parking(hidden), integers(1)
        if model.has_initial_state:
            noise = np.empty((layout.max_length, model.width), np.float32)
            for position in range(layout.max_length):
                noise[position] = model.initial_state(position)
            self._noise = torch.from_numpy(noise).to(place)
        depths, rates = options.replay_depths, options.replay_acceptance
        self._depths = torch.tensor(depths, dtype=torch.int32, device=place) if depths else None
        self._rates = torch.tensor(rates, dtype=torch.float32, device=place) if rates else None

        self.tilings = self._plan_shapes(head_rows)
        backend.device.write(self.rows, rows.padding(layout.rows))
        self.launchers = backend.device.capture(self.eager())

    def eager(self) -> dict[Hashable, Callable[[], None]]:
        by_size = sorted(self.tilings, key=lambda shape: -shape.rows)
        return {shape: functools.partial(self._run, shape) for shape in by_size}

    def _plan_shapes(self, head_rows: int) -> dict[Shape, Tiling]:
        layout, tilings = self._layout, {}
        is_wide = any(group.shape.head_size > WIDEST_TALL_HEAD for group in layout.groups)
        may_be_tall = not is_wide and self._backend.dtype != torch.float32
        for stage in STAGES:
            attends = stage == "core" or (stage != "head" and layout.outer_planes)
            if stage == "coda" and not attends:
                continue
            for size in buckets(head_rows if stage == "head" else layout.rows):
                for has_prompts in (False, True) if attends and size > MAX_CHAIN else (False,):
                    tilings[Shape(stage, size, has_prompts)] = Tiling.of(
                        size,
                        layout.seats if has_prompts else size,
                        self._model.cache.queries_a_key,
                        _PROMPT_LANES if has_prompts and may_be_tall else _DECODE_LANES,
                        self.cache.programs_a_head,
                    )
        for shape in [shape for shape in tilings if shape.stage == "core"]:
            if len(self.groups) > 1 and shape == shape.for_groups(layout.rows):
                for group in range(len(self.groups)):
                    tilings[shape._replace(group=group)] = tilings[shape]
        return tilings

    def _run(self, shape: Shape) -> None:
        model, batch, stage = self._model, self.rows[: shape.rows], shape.stage
        tally = self.status[len(self.tables.done) + STAGES.index(stage) :]
        parks = shape.group not in (None, len(self.groups) - 1)
        rows.resolve(batch, self.tables, stage == "core", self._uncounted if parks else tally)
        hidden = rows.indices(batch, rows.HIDDEN)
        tiling = self.tilings[shape]
        ops = Ops(
            self._backend,
            self.cache,
            batch,
            tiling,
            self._deterministic,
            stage == "head",
            tally[len(STAGES) :],
        )
        if stage == "prelude":
            for part, value in zip(
                self.pool[int(model.has_initial_state) :], model.prelude(ops), strict=True
            ):
                _put(part, hidden, ops.value(value))
            if model.has_initial_state:
                noise = self._noise.index_select(0, rows.indices(batch, rows.POSITION))
                _put(self.pool[0], hidden, noise * self._seats.random_state(batch))
        elif stage == "core":
            self._core(ops, hidden, shape.group)
        elif stage == "coda":
            [state] = model.coda(ops, *(part.index_select(0, hidden) for part in self.pool))
            _put(self.for_head, hidden, ops.value(state))
        else:
            [logits] = model.head(ops, self.for_head.index_select(0, hidden))
            sampler.sample(ops.value(logits), batch, self._seats, self.samples)
            if self._rates is not None:
                replay.agree(
                    batch, self._seats, self.tables.done, self._rates, model.vocabulary,
                    self.samples,
                )  # fmt: skip

    def _core(self, ops: Ops, hidden: Tensor, group: int | None) -> None:
        if group:
            inputs = self._parking.take(group, hidden)
        else:
            inputs = [part.index_select(0, hidden) for part in self.pool]
        if group is None:
            self._end_loop(ops, hidden, inputs[0], self._model.core(ops, *inputs))
            return
        results = self.groups.run(group, ops, inputs)
        if group + 1 < len(self.groups):
            self._parking.put(group + 1, hidden, results)
        else:
            self._end_loop(ops, hidden, self.pool[0].index_select(0, hidden), results)

    def _end_loop(self, ops: Ops, hidden: Tensor, before: Tensor, results: Sequence[Value]) -> None:
        state, *others = map(ops.value, results)
        for part in self.pool[1 : self._model.recurring]:
            _put(part, hidden, others.pop(0))
        exits.end_loop(
            ops.rows, self.tables, self._seats.records, before, state,
            others[0] if others else None, self.pool[0], self._staying, self._depths,
        )  # fmt: skip


def _put(pool: Tensor, hidden: Tensor, states: Tensor) -> None:
    pool.index_copy_(0, hidden, states.float())
