"""A model's stages on a back end, and the pool of hidden states between them."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from depthbatch.arrays import Flags, Floats, Ints
from depthbatch.host import lazy_zeros
from depthbatch.kernels.interface import HostBackend, Matrix, Rows, Value
from depthbatch.kernels.sampling import Samples, SamplingTable
from depthbatch.models.base import Model
from depthbatch.options import EngineOptions
from depthbatch.protocol import Request
from depthbatch.runner.exits import ExitRules
from depthbatch.runner.flight import Flight
from depthbatch.runner.grammars import Grammars
from depthbatch.runner.replay import ReplayedAgreement, ReplayedExits
from depthbatch.steps import Layout

_LEAST_HEAD_ROWS = 48  # logits are large, so a long prompt is scored in slices


@dataclass
class StageMeter:
    """What a stage has done so far."""

    weight_bytes: int  # read at each pass
    passes: int = 0
    rows: int = 0
    seconds: float = 0.0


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
        self.slot_bytes = backend.slot_bytes(model.cache)
        self.backend = backend
        self._model, self._layout = model, layout
        depths, rates = options.replay_depths, options.replay_acceptance
        self._exits = ReplayedExits(layout, depths) if depths else ExitRules(layout)
        self._agreement = ReplayedAgreement(layout, rates, model.vocabulary) if rates else None
        self._random_state = np.zeros(layout.seats, np.bool_)
        # A token carries its state, and in some models what the prelude made of it too.
        self._pool = lazy_zeros(
            (1 + model.has_initial_state, layout.places, model.width), np.float32
        )
        self._for_head = self._pool[0]
        if layout.outer_planes:
            self._for_head = lazy_zeros((layout.places, model.width), np.float32)

        backend.allocate_cache(
            model.cache, layout.slots + 1, self.table.reshape(-1, layout.max_length)
        )
        self._prelude = self._compile(model.prelude, 0, layout.rows)
        self._core = self._compile(model.core, len(self._pool), layout.rows)
        if layout.outer_planes:
            self._coda = self._compile(model.coda, 1, layout.rows)
        self._head_rows = head_rows(layout)
        self._head = self._compile(model.head, 1, self._head_rows)

    def seat(self, seat: int, request: Request) -> None:
        self._exits.seat(seat, request)
        self.grammars.seat(seat, request)
        if self._agreement:
            self._agreement.seat(seat, request)
        self._random_state[seat] = request.random_state

    def prelude(self, rows: Flight) -> None:
        [self._pool[-1, rows.places]] = self._prelude(self._batch(rows, 0))
        if self._model.has_initial_state:
            self._pool[0, rows.places] = 0
            noisy = rows[self._random_state[rows.seats]]
            for place, position in zip(noisy.places, noisy.positions.tolist(), strict=True):
                self._pool[0, place] = self._model.initial_state(position)

    def core(self, rows: Flight) -> Flags:
        batch = self._batch(rows, self._layout.outer_planes + rows.loops)
        inputs = self._pool[:, rows.places]
        state, *gate = self._core(batch, *inputs)
        self._pool[0, rows.places] = state
        return self._exits.decide(rows, batch.tokens, inputs[0], state, gate[0] if gate else None)

    def coda(self, rows: Flight) -> None:
        [self._for_head[rows.places]] = self._coda(self._batch(rows, 0), self._pool[0, rows.places])

    def sample(self, rows: Flight) -> Samples:
        if len(rows) > self._head_rows:
            starts = range(self._head_rows, len(rows), self._head_rows)
            parts = [self.sample(rows[part]) for part in np.split(np.arange(len(rows)), starts)]
            return Samples._make(map(np.concatenate, zip(*parts, strict=True)))
        batch = self._batch(rows, 0)
        [logits] = self._head(batch, self._for_head[rows.places])
        guided = self.grammars.mask(self.sampling, rows.seats, rows.positions + 1)
        samples = self.backend.sample(logits, self.sampling, rows.seats, rows.positions + 1)
        self.grammars.advance(self.sampling, guided, samples.tokens)
        if self._agreement:
            samples.tokens[:] = self._agreement.tokens(rows, batch.tokens)
        return samples

    def _batch(self, rows: Flight, planes: Ints | int) -> Rows:
        tokens = self.sampling.tokens[rows.seats, rows.positions]
        return Rows(tokens, rows.positions, rows.seats * self.table.shape[1] + planes)

    def _compile(
        self, definition: Callable[..., Sequence[Value]], inputs: int, max_rows: int
    ) -> Callable[..., Sequence[Floats]]:
        stage = self.backend.compile(definition, [self._model.width] * inputs, max_rows)
        meter = self.meters[definition.__name__] = StageMeter(weigh(definition, inputs))

        def metered(rows: Rows, *values: Floats) -> Sequence[Floats]:
            began = time.perf_counter()
            results = stage(rows, *values)
            meter.seconds += time.perf_counter() - began
            meter.passes += 1
            meter.rows += len(rows.tokens)
            return results

        return metered


def head_rows(layout: Layout) -> int:
    """The most in one pass of the head."""
    return min(max(layout.seats, _LEAST_HEAD_ROWS), layout.rows)


def weigh(definition: Callable[..., Sequence[Value]], inputs: int) -> int:
    """The bytes of weights that a stage reads at each pass."""
    scale = _Scale()
    definition(scale, *[None] * inputs)
    return scale.bytes


class _Scale:
    """`Ops` that only weigh the matrices that a stage multiplies by."""

    bytes = 0

    def linear(self, x: Value, matrix: Matrix, add: Value | None = None) -> None:
        self.bytes += matrix.nbytes

    def _nothing(self, *arguments: Any, **keywords: Any) -> None:
        pass

    embed = rotation = norm = attention = _nothing
