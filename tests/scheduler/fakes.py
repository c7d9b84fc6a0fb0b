"""A model made of hashes: whatever goes wrong with a slot changes the tokens.

`FakeStages` runs it through the slot table, under the real row bookkeeping. `oracle` runs it one
token at a time with no table at all.
"""

import dataclasses
import itertools
import math
from collections import defaultdict

import numpy as np

from depthbatch.core.groups import CacheGroup, KVShape
from depthbatch.core.options import EngineOptions
from depthbatch.core.protocol import Request
from depthbatch.core.sampling import FAILED, Samples, SamplingTable
from depthbatch.core.workloads import Workload
from depthbatch.engine.cache.sizing import UnitBytes, size_cache
from depthbatch.engine.engine import Engine
from depthbatch.engine.runner.host import HostRunner
from depthbatch.engine.scheduler.scheduler import Scheduler
from depthbatch.engine.steps import Layout

VOCABULARY = 12
FRAGILE = 1 << 40  # sampling fails now and then for seeds from here up


def exits(request, state, loop):
    rule = request.exit_rule
    return bool(rule) and loop >= rule.min_depth and state % 100 < 100 * rule.threshold


def token_for(request, state):
    """Odd seeds say the same thing most of the time, so that their drafts often hold."""
    draw = hash((state, request.seed))
    if request.seed >= FRAGILE and draw % 13 == 0:
        return FAILED
    return 1 if request.seed % 2 and draw % 97 < 75 else draw % VOCABULARY


def oracle(request, layout, scores=None):
    """The tokens and depths that a request must get. Its prompt's scores are added to `scores`."""
    tokens, known = request.prompt.tolist(), [request.depth] * len(request.prompt)
    is_long = len(tokens) > (layout.short_context or math.inf)
    while not _go_on(request, layout, tokens, known, is_long, scores):
        is_long, scores = True, None
    count = len(request.prompt)
    return tokens[count:], known[count - 1 : len(tokens) - 1]


def _go_on(request, layout, tokens, known, is_long, scores):
    """Run from the first token, adding to `tokens` and `known`. False if the context gets long."""
    planes, memories = defaultdict(list), defaultdict(int)

    def attend(state, loop):
        if layout.states and (loop or layout.outer_planes):
            state = memories[loop] = hash((memories[loop], state))
        for index, group in enumerate(layout.groups):
            if layout.keeps_last_loop and loop and position >= len(request.prompt):
                planes[index, loop] = planes[index, request.depth][:position]
            if group.shape.looped == bool(loop):
                planes[index, loop].append(state)
                state = hash(tuple(planes[index, loop][-(group.shape.window or 0) :]))
        for sublayer in range(1, layout.sublayers if loop else 0):
            state = hash((state, sublayer))
        return state

    for position in range(
        layout.max_length if is_long else layout.short_context or layout.max_length
    ):
        state = hash((tokens[position], position, request.random_state + 2 * is_long))
        for loop in range(1, request.depth + 1):
            state = attend(state, loop)
            if loop == known[position] if position < len(known) else exits(request, state, loop):
                break
        known[position:] = known[position:] or [loop]
        for index, skipped in itertools.product(
            range(len(layout.groups)), range(loop, request.depth)
        ):
            planes[index, skipped + 1] += planes[index, loop][-1:]
        token = token_for(request, attend(state, 0))
        if position < len(request.prompt) - 1 and request.scores_prompt and scores is not None:
            scores.append(token)
        if position == len(tokens) - 1:
            tokens += [token] * (token != FAILED)
            is_full = len(tokens) == len(request.prompt) + request.max_tokens
            if token == FAILED or token in request.stop_tokens or is_full:
                return True
    return False


class FakeStages:
    def __init__(self, layout):
        self.table = np.zeros(layout.table_shape, np.int32)
        self.sampling = SamplingTable(layout.seats, layout.max_length)
        self.core_calls = []  # the (request id, position, loop) of each row
        self.sample_calls = self.dear_rows = self.passes = self.parked_rows = 0
        self._layout, self._requests = layout, {}
        self._slots = np.zeros(layout.slots + 1, np.int64)
        self._memories = np.zeros((layout.states + 1, layout.loops + 1), np.int64)
        self._states = np.zeros(layout.hidden_states, np.int64)
        self._for_head = self._states.copy() if layout.outer_planes else self._states

    def seat(self, seat, request):
        self._requests[seat] = request

    def prelude(self, rows):
        for seat, position, place in self._each(rows):
            token = int(self.sampling.tokens[seat, position])
            request = self._requests[seat]
            self._states[place] = hash(
                (token, position, request.random_state + 2 * request.long_context)
            )

    def core(self, rows):
        return self.sublayers(rows, 0, self._layout.sublayers, None)[1]

    def sublayers(self, rows, first, end, should_stop):
        """The first attends. Each later one must find the state that the one before it left."""
        layout = self._layout
        for sublayer in range(first, end):
            if sublayer:
                states = self._states[rows.hidden].tolist()
                self._states[rows.hidden] = [hash((state, sublayer)) for state in states]
            else:
                planes = layout.planes(np.maximum(rows.loops, rows.records["least_loop"]))
                looped = layout.groups[layout.outer_planes :]
                self._attend(rows, planes, looped, self._states, rows.loops + 1)
            self.passes += 1 / layout.sublayers
            self.dear_rows += max(0, len(rows) - 4) / layout.sublayers
            if sublayer + 1 < end and should_stop and should_stop():
                self.parked_rows += len(rows)
                return sublayer + 1, None
        if end < layout.sublayers:
            return end, np.zeros(len(rows), bool)
        loops = (rows.loops + 1).tolist()
        requests = [self._requests[seat] for seat in rows.seats]
        ids = [request.id for request in requests]
        self.core_calls.append(list(zip(ids, rows.positions.tolist(), loops, strict=True)))
        return end, np.array(list(map(exits, requests, self._states[rows.hidden].tolist(), loops)))

    def coda(self, rows):
        self._attend(
            rows,
            np.zeros_like(rows.seats),
            self._layout.groups[: self._layout.outer_planes],
            self._for_head,
            np.zeros_like(rows.seats),
        )

    def sample(self, rows):
        self.sample_calls += 1
        samples = Samples.zeros(len(rows))
        for row, (seat, _, place) in enumerate(self._each(rows)):
            samples.tokens[row] = token_for(self._requests[seat], int(self._for_head[place]))
        return samples

    def _attend(self, rows, first_planes, groups, results, lines):
        results[rows.hidden] = self._states[rows.hidden]
        for row, line in zip(rows.records, lines, strict=True) if self._layout.states else ():
            memory = hash((int(self._memories[row["source"], line]), int(results[row["hidden"]])))
            results[row["hidden"]] = self._memories[row["target"], line] = memory
        for offset, group in enumerate(groups):
            planes = first_planes + offset
            self._slots[self.table[rows.seats, planes, rows.positions]] = results[rows.hidden]
            for (seat, position, hidden), plane in zip(self._each(rows), planes, strict=True):
                slots = self.table[seat, plane, : position + 1][-(group.shape.window or 0) :]
                results[hidden] = hash(tuple(self._slots[slots].tolist()))

    def _each(self, rows):
        return zip(rows.seats.tolist(), rows.positions.tolist(), rows.hidden.tolist(), strict=True)


class LateRunner:
    """Reports a step late, as a GPU's runner does."""

    def __init__(self, runner):
        self._runner, self._report = runner, None

    def run(self, plan):
        due, self._report = self._report, self._runner.run(plan)
        return due


class Rig:
    """An engine on the fake model, with a clock that moves as the stages' costs say.

    A core step lasts a second, and `row_cost` more for each row past the fourth.
    """

    def __init__(self, layout, late=False, outer_cost=0, row_cost=0, workloads=None, **options):
        self.layout, self.stages = layout, FakeStages(layout)
        self._outer_cost, self._row_cost, self.slept = outer_cost, row_cost, 0.0
        options = EngineOptions(**{"speculation": "off"} | options)
        workloads = workloads or {"interactive": Workload()}
        self.scheduler = Scheduler(layout, options, self.clock, workloads)
        runner = HostRunner(layout, self.stages, self.clock)
        self.engine = Engine(self.scheduler, LateRunner(runner) if late else runner)
        self.tokens, self.depths, self.times, self.finished = {}, {}, {}, {}
        self.scores = defaultdict(list)

    def clock(self):
        stages = self.stages
        busy = stages.passes + self._outer_cost * stages.sample_calls
        return busy + self._row_cost * stages.dear_rows + self.slept

    def submit(self, prompt, max_tokens, depth=None, seed=0, **settings):
        depth = depth or self.layout.loops
        request = Request(len(self.tokens), np.array(prompt), max_tokens, depth, seed, **settings)
        self.tokens[request.id], self.depths[request.id], self.times[request.id] = [], [], []
        self.engine.submit(request)
        return request

    def step(self, count=1):
        for _ in range(count):
            if (wake_at := self.scheduler.wake_at) is not None:
                self.slept += max(0, wake_at - self.clock()) + 1e-9
            output = self.engine.step()
            for request_id, first_position, samples in output.prompt_scores:
                assert first_position == 1 + len(self.scores[request_id])
                self.scores[request_id] += samples.tokens.tolist()
            rows = zip(output.request_ids, output.samples.tokens, output.depths, strict=True)
            for request_id, token, depth in rows:
                assert request_id not in self.finished
                self.tokens[request_id].append(token)
                self.depths[request_id].append(depth)
                self.times[request_id].append(self.clock())
            for finished in output.finished:
                assert finished.id not in self.finished
                self.finished[finished.id] = finished

    def drain(self):
        for _ in range(50_000):
            if not self.engine.busy:
                return
            self.step()
        raise AssertionError("some request never ends")


def groups(outer=(), looped=(None,)):
    """From each group's window."""
    shapes = [KVShape(1, 2, window, False) for window in outer]
    shapes += [KVShape(1, 2, window) for window in looped]
    return tuple(CacheGroup(shape, (index,)) for index, shape in enumerate(shapes))


def layout(
    seats=8,
    rows=64,
    max_length=256,
    loops=1,
    outer_planes=0,
    cache_tokens=4096,
    sublayers=1,
    **more,
):
    more["sublayer_bounds"] = tuple(np.linspace(0, 1, sublayers + 1).tolist())
    more.setdefault("groups", groups([None] * outer_planes))
    empty = Layout(seats, rows, max_length, loops, slots=0, **more)
    options = EngineOptions(kv_cache_tokens=cache_tokens)
    sized = size_cache(empty, UnitBytes(1, 0), options, 1 << 40, 1)
    return dataclasses.replace(sized, states=empty.states)
