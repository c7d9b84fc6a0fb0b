"""Turns rows into batches for the device's programs, and fetches what they made."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor

from depthbatch.backends.cuda import rows as words
from depthbatch.backends.cuda.attention import write_tiles
from depthbatch.backends.cuda.backend import TritonBackend
from depthbatch.backends.cuda.device import Mark
from depthbatch.backends.cuda.exits import CRITERIA
from depthbatch.backends.cuda.sampler import unpack
from depthbatch.backends.cuda.seats import SeatTables
from depthbatch.core.arrays import Ints
from depthbatch.core.host import lazy_zeros
from depthbatch.core.options import EngineOptions
from depthbatch.core.protocol import Request
from depthbatch.core.sampling import MAX_CHAIN, SamplingTable
from depthbatch.engine.runner.batch import RowBatch
from depthbatch.engine.runner.device.interface import Outcome
from depthbatch.engine.runner.device.programs import STAGES, Programs, Shape, buckets
from depthbatch.engine.runner.device.records import describe, find_runs
from depthbatch.engine.runner.grammars import Grammars, Guided
from depthbatch.engine.runner.meters import StageMeter, weigh
from depthbatch.engine.runner.replay import prompt_key
from depthbatch.engine.runner.rules.jit import compiled
from depthbatch.engine.runner.stages import head_rows
from depthbatch.engine.steps import Layout
from depthbatch.models.base import Model

_Pass = tuple[Shape, Mark, Mark]  # a launch, and when it began and ended
_DESCRIBED = (
    words.SEAT, words.POSITION, words.HIDDEN, words.LOOP, words.DEPTH, words.SOURCE, words.TARGET,
    words.LEAST_LOOP, words.LONG_CONTEXT,
)  # fmt: skip
_WORDS = np.array([word.value for word in _DESCRIBED], np.int64)


@dataclass
class _Draw:
    """One call of `sample`."""

    hidden: Ints
    guided: list[Guided]
    parts: list[Tensor] = field(default_factory=list)


class DeviceStages:
    def __init__(
        self,
        model: Model,
        backend: TritonBackend,
        layout: Layout,
        options: EngineOptions,
        grammars: Grammars,
    ) -> None:
        self.table: Ints = lazy_zeros(layout.table_shape, np.int32)  # the device's is the true one
        self.sampling = SamplingTable(layout.seats, layout.max_length, model.vocabulary)
        self.grammars, self.backend, self._device = grammars, backend, backend.device
        self._seats = SeatTables(backend.device, self.sampling)
        self._head_rows, self._loops = head_rows(layout), layout.loops
        self.programs = Programs(model, backend, layout, options, self._seats, self._head_rows)
        self.sublayer_bounds = self.programs.groups.bounds
        self._buckets = {
            stage: buckets(self._head_rows if stage == "head" else layout.rows) for stage in STAGES
        }
        inputs = {"prelude": 0, "core": model.carried, "coda": model.carried, "head": 1}
        self.meters = {
            stage: StageMeter(*weigh(getattr(model, stage), count))
            for stage, count in inputs.items()
            if stage != "coda" or layout.outer_planes
        }
        self._requests: dict[int, Request] = {}  # seated, but not yet sent
        self._tallies: Ints = np.zeros(2 * len(STAGES), np.int32)
        self._long_context = np.zeros(layout.seats, np.int64)
        self._padding, self._runs = words.padding(layout.rows), np.zeros((2, layout.rows), np.int64)
        self._find_runs, self._describe = compiled(find_runs), compiled(describe)
        self.begin_step()

    def begin_step(self) -> None:
        self._passes: list[_Pass] = []
        self._draws: list[_Draw] = []

    def seat(self, seat: int, request: Request) -> None:
        self.grammars.seat(seat, request)
        self._requests[seat], self._long_context[seat] = request, request.long_context

    def send_seat(self, seat: int, cached: Ints, length: int, known: int) -> None:
        request = self._requests.pop(seat)
        rule = request.exit_rule
        self.sampling.settings["masked"][seat] = request.grammar is not None
        self._seats.send(
            seat,
            max(length, len(request.prompt) + len(request.forced)),
            criterion=CRITERIA[rule.criterion] if rule else 0,
            threshold=rule.threshold if rule else 0,
            min_depth=rule.min_depth if rule else 0,
            full_depth=request.depth,
            known=known,
            random_state=request.random_state,
            prompt_key=prompt_key(request),
        )
        if cached.size:
            planes, count = cached.shape
            self._device.write(self.programs.tables.slots[seat, :planes, :count], cached)

    def prelude(self, rows: RowBatch, conditions: Ints, slots: Ints, tokens: Ints | None) -> None:
        self._launch(*self._batch("prelude", rows, conditions, slots, tokens))

    def core(self, rows: RowBatch, conditions: Ints, slots: Ints) -> None:
        self._launch(*self._batch("core", rows, conditions, slots))

    def layer_groups(
        self, rows: RowBatch, conditions: Ints, slots: Ints
    ) -> Callable[[int], Callable[[], None]]:
        shape, records = self._batch("core", rows, conditions, slots, in_groups=True)
        return lambda group: self._launch(shape._replace(group=group), records).synchronize

    def coda(self, rows: RowBatch, conditions: Ints) -> None:
        self._launch(*self._batch("coda", rows, conditions))

    def sample(self, rows: RowBatch, conditions: Ints) -> None:
        guided = self.grammars.mask(self.sampling, rows.seats, rows.positions + 1)
        draw = _Draw(rows.hidden, guided)
        for _, seat, position in draw.guided:
            self._seats.send_mask(seat, position)
        for start in range(0, len(rows), self._head_rows):
            part = rows[start : start + self._head_rows]
            self._launch(*self._batch("head", part, conditions[start : start + len(part)]))
            draw.parts.append(self._device.read(self.programs.samples[: len(part)]))
        self._draws.append(draw)

    def end_step(self) -> Callable[[], Outcome]:
        passes, draws = self._passes, self._draws
        status, end = self._device.read(self.programs.status), self._device.mark()

        def wait() -> Outcome:
            end.synchronize()
            fetched, count = status.numpy(), len(self._tallies)
            done, tallies = fetched[:-count], fetched[-count:]
            samples = [unpack(np.concatenate([part.numpy() for part in d.parts])) for d in draws]
            for draw, drawn in zip(draws, samples, strict=True):
                guided = [each for each in draw.guided if done[draw.hidden[each.row]]]
                self.grammars.advance(self.sampling, guided, drawn.tokens)
            return Outcome(done != 0, samples, *self._meter(passes, tallies))

        return wait

    def _batch(
        self,
        stage: str,
        rows: RowBatch,
        conditions: Ints,
        slots: Ints | None = None,
        tokens: Ints | None = None,
        in_groups: bool = False,
    ) -> tuple[Shape, Ints]:
        programs, sizes, count = self.programs, self._buckets[stage], len(rows)
        shape = Shape(stage, sizes[bisect_left(sizes, count)], False)
        attends = stage == "core" or (stage != "head" and programs.tables.outer_planes)
        if attends:
            runs, longest = self._find_runs(rows.records, stage == "core", self._runs)
            # Tall tiles have room for a run for each seat, and chains can make more.
            if longest > MAX_CHAIN and runs <= len(self.table):
                shape = shape._replace(has_prompts=True)
        if in_groups:
            shape = shape.for_groups(sizes[-1])

        records = self._padding[: shape.rows].copy()
        self._describe(
            rows.records, self._long_context, self._loops, stage == "core", _WORDS, records
        )
        records[:count, words.CONDITION.value] = conditions
        if tokens is not None:
            records[:count, words.TOKEN.value] = tokens
        if slots is not None:
            records[:count, words.SLOT.value :][:, : slots.shape[1]] = slots
        if attends:
            write_tiles(
                records, self._runs[0, :runs], self._runs[1, :runs], programs.tilings[shape]
            )
        return shape, records

    def _launch(self, shape: Shape, records: Ints) -> Mark:
        self._device.write(self.programs.rows[: shape.rows], records)
        began = self._device.mark()
        self.programs.launchers[shape]()
        ended = self._device.mark()
        self._passes.append((shape, began, ended))
        return ended

    def _meter(self, passes: list[_Pass], tallies: Ints) -> tuple[float, float]:
        """Returns the seconds of the core, and of the rest."""
        seconds = dict.fromkeys(STAGES, 0.0)
        for shape, began, ended in passes:
            seconds[shape.stage] += began.elapsed_time(ended) / 1000
            self.meters[shape.stage].passes += shape.group in (None, len(self.programs.groups) - 1)
        counts = dict(zip(STAGES, (tallies - self._tallies).reshape(2, -1).T.tolist(), strict=True))
        self._tallies = tallies.copy()  # they wrap around, and their differences still hold
        for stage, meter in self.meters.items():
            meter.seconds += seconds[stage]
            meter.rows += counts[stage][0]
            meter.expert_bytes += counts[stage][1] * meter.bytes_an_expert
        return seconds.pop("core"), sum(seconds.values())
