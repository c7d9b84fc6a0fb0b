"""Runs an encoder's steps, a few sublayers at a time, so that other work can step in."""

import itertools
import time
from collections.abc import Callable, Sequence

import numpy as np

from depthbatch.backends.interface import Rows, Stage, Value
from depthbatch.core.arrays import Floats
from depthbatch.engine.encoder.queue import EncoderStep
from depthbatch.models.encoders.encoder import Encoder

Compile = Callable[[Callable[..., Sequence[Value]], Sequence[int], int], Stage]

_TOKENS, _POSITIONS, _PLACES = map(Rows._fields.index, ("tokens", "positions", "places"))
_FIXED_ROWS = 16  # reading the weights takes about as long as this many rows


class EncoderRunner:
    def __init__(self, model: Encoder, compile: Compile, rows: int) -> None:
        """A step has at most `rows` rows, or one text."""
        self._model = model
        self._pooled_width = model.backbone.width * len(model.poolings)
        self._body = compile(model.body, [], max(rows, model.info.context))
        self._head = compile(model.head, [self._pooled_width], rows) if model.has_head else None
        self._holder: EncoderStep | None = None  # whose values the stage holds
        # Sublayers of one size are of one kind, and share what is learned of their cost.
        self._kinds = [round(b - a, 6) for a, b in itertools.pairwise(self._body.sublayer_bounds)]
        self._row_seconds = dict.fromkeys(self._kinds, 0.0)

    def next_seconds(self, rows: int, sublayer: int) -> float:
        return self._row_seconds[self._kinds[sublayer]] * (rows + _FIXED_ROWS)

    @property
    def fixed_seconds(self) -> float:
        """What a step costs, however few rows it has."""
        return sum(map(self._row_seconds.__getitem__, self._kinds)) * _FIXED_ROWS

    def run(self, step: EncoderStep, until: float) -> Floats | None:
        """One sublayer, and more if they would end in time. After the last, gives the results."""
        stage, rows = self._body, step.rows
        if self._holder is not step:
            self._take_stage(step)
        now = time.monotonic()
        while True:
            began, kind = now, self._kinds[step.sublayer]
            if len(self._kinds) == 1:
                [hidden] = stage.run(rows)
            else:
                stage.run_sublayer(step.sublayer, rows)
            now, step.sublayer = time.monotonic(), step.sublayer + 1
            # One stall of the machine must not keep the next sublayer out of every gap.
            before, seen = self._row_seconds[kind], (now - began) / (rows + _FIXED_ROWS)
            self._row_seconds[kind] = (before + min(seen, 2 * before)) / 2 if before else seen
            if step.sublayer == len(self._kinds):
                break
            if now + self.next_seconds(rows, step.sublayer) > until:
                return None
        self._holder = None
        if len(self._kinds) > 1:
            [hidden] = stage.carried_into(step.sublayer)
        return self._results(step, hidden)

    def drop(self, step: EncoderStep) -> None:
        if self._holder is step:
            self._holder = None

    def _take_stage(self, step: EncoderStep) -> None:
        stage, rows = self._body, step.rows
        if other := self._holder:
            other.parked = [x[: other.rows].copy() for x in stage.carried_into(other.sublayer)]
        self._holder = step
        parts = [(piece.job.request, piece.tokens, piece) for piece in step.pieces]
        tokens = np.concatenate([request.tokens[own] for request, own, _ in parts])
        types = np.concatenate([request.types[own] for request, own, _ in parts])
        lengths = np.concatenate([request.lengths[p.first : p.end] for request, _, p in parts])
        positions = np.arange(rows) - (lengths.cumsum() - lengths).repeat(lengths)
        stage.columns[_TOKENS, :rows], stage.columns[_POSITIONS, :rows] = tokens, positions
        stage.columns[_PLACES, :rows] = self._model.backbone.places(tokens, positions, types)
        if step.sublayer:
            for buffer, values in zip(stage.carried_into(step.sublayer), step.parked, strict=True):
                buffer[:rows] = values

    def _results(self, step: EncoderStep, hidden: Floats) -> Floats:
        poolings, row, vectors = self._model.poolings, 0, []
        with np.errstate(all="ignore"):  # a NaN fails only the request that it is in
            for job, first, end in step.pieces:
                for length in job.request.lengths[first:end].tolist():
                    skipped = min(job.request.unpooled, length - 1)
                    own = hidden[row + skipped : row + length]
                    vectors += [pool(own, skipped) for pool in poolings]
                    row += length
        pooled = np.concatenate(vectors).reshape(-1, self._pooled_width)
        if not self._head:
            return pooled
        self._head.inputs[0][: len(pooled)] = pooled
        return self._head.run(len(pooled))[0][: len(pooled)].copy()
