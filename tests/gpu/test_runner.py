"""The device's runner on the model made of hashes, through the scheduler's random histories."""

import itertools
from collections import Counter
from unittest import mock

import numpy as np
import pytest

from depthbatch.backends.conditions import IF_DONE, NEXT_IF_DONE, UNLESS_DONE
from depthbatch.core.protocol import ExitRule
from depthbatch.core.sampling import Samples, SamplingTable
from depthbatch.core.workloads import Workload
from depthbatch.engine.engine import Engine
from depthbatch.engine.runner.device import pipeline
from depthbatch.engine.runner.device.interface import Outcome
from depthbatch.engine.runner.device.pipeline import DeviceRunner
from tests.scheduler import fakes, test_histories
from tests.scheduler.fakes import layout


class FakeDevice:
    """Keeps its own table and tokens, as a GPU does, and tells nothing before a wait."""

    def __init__(self, shape, model):
        self.table = np.zeros(shape.table_shape, np.int32)
        self.sampling = SamplingTable(shape.seats, shape.max_length)
        self.calls = []
        self._model, self._shape = model, shape
        self._done, self._settled = np.zeros(shape.hidden_states, bool), np.zeros(shape.seats, int)
        self.seat = model.seat

    def begin_step(self):
        self._samples = []

    def send_seat(self, seat, cached, length, settled):
        self._model.table[seat, : len(cached), : cached.shape[1]] = cached
        self._model.sampling.tokens[seat, :length] = self.sampling.tokens[seat, :length]
        self._settled[seat] = settled

    def _resolve(self, rows, conditions):
        done = self._done[rows.hidden]
        real = conditions != np.where(done, UNLESS_DONE, IF_DONE)
        rows, moved = rows[real], (done & (conditions == NEXT_IF_DONE))[real]
        rows.positions[moved] += 1
        rows.loops[moved] = 0
        return rows, real

    def prelude(self, rows, conditions, slots, tokens):
        rows, real = self._resolve(rows, conditions)
        self._model.table[rows.seats, : slots.shape[1], rows.positions] = slots[real]
        if tokens is not None:
            self._model.sampling.tokens[rows.seats, rows.positions] = tokens[real]
        self._model.prelude(rows)

    def core(self, rows, conditions, slots):
        self.calls.append("core")
        self._run(rows, conditions, slots, 0, self._shape.sublayers)

    def layer_groups(self, rows, conditions, slots):
        def queue(group):
            self.calls.append(group)
            self._run(rows, conditions, slots, group, group + 1)
            return lambda: self.calls.append(f"wait for {group}")

        return queue

    def _run(self, rows, conditions, slots, first, end):
        rows, real = self._resolve(rows, conditions)
        planes = self._shape.planes(np.maximum(rows.loops, rows.records["least_loop"]))
        table, slots = self._model.table, slots[real]
        for group, column in enumerate(slots.T):
            where = rows.seats, planes + group, rows.positions
            table[where] = column[:] = np.where(column, column, table[where])
        exits = self._model.sublayers(rows, first, end, None)[1].astype(bool)
        if end < self._shape.sublayers:
            return
        exits &= rows.positions >= self._settled[rows.seats]
        self._done[rows.hidden] = done = exits | (rows.loops + 1 == rows.depths)
        for row in np.flatnonzero(done):
            deeper = table[rows.seats[row], planes[row] :, rows.positions[row]]
            deeper[:] = np.resize(slots[row], len(deeper))

    def coda(self, rows, conditions):
        self._model.coda(self._resolve(rows, conditions)[0])

    def sample(self, rows, conditions):
        samples, (rows, real) = Samples.zeros(len(rows)), self._resolve(rows, conditions)
        samples.tokens[:] = 999
        samples.tokens[real] = drawn = self._model.sample(rows).tokens
        new = rows.positions + 1 >= self.sampling.settings["prompt_length"][rows.seats]
        self._model.sampling.tokens[rows.seats[new], rows.positions[new] + 1] = drawn[new].clip(0)
        self._samples.append(samples)

    def end_step(self):
        outcome = Outcome(self._done.copy(), self._samples, 1.0, 0.1 * len(self._samples))

        def wait():
            self.calls.append("wait")
            return outcome

        return wait


class DeviceRig(test_histories.ClockedRig):
    def __init__(self, shape, **settings):
        super().__init__(shape, **settings)
        self.device = FakeDevice(shape, self.stages)
        self.engine = Engine(self.scheduler, DeviceRunner(shape, self.device))
        reconcile = self.scheduler.reconcile

        def count_stops(report):
            self.stages.parked_rows += bool(report.stopped_at)
            reconcile(report)

        self.scheduler.reconcile = count_stops


class RestlessRig(DeviceRig):
    """Its steps are also stopped for no reason, or few would be."""

    def __init__(self, shape, **settings):
        super().__init__(shape, **settings)
        self.engine.is_outranked = itertools.cycle([False, True, True, False, True]).__next__


def test_random_histories(monkeypatch):
    monkeypatch.setattr(test_histories, "ClockedRig", RestlessRig)
    monkeypatch.setattr(pipeline, "time", mock.Mock(perf_counter=lambda: 0.0))
    seen = Counter()
    for seed in range(80):
        try:
            seen += test_histories.play(seed)
        except Exception as error:
            error.add_note(f"in play({seed})")
            raise
    of_parked_rows = {"stepped_in", "aborted", "reloaded", "preemption.priority_cache"}
    assert len(seen) >= 16 and of_parked_rows <= set(seen), seen


def bulk_rig():
    """Its steps have four groups, and by its made-up clock a prompt makes them long."""
    workloads = {"interactive": Workload(), "bulk": Workload(priority=10)}
    return DeviceRig(layout(sublayers=4), row_cost=0.2, workloads=workloads)


def test_a_long_step_stays_one_group_ahead_and_the_next_is_queued_before_its_end():
    rig = bulk_rig()
    rig.submit([7] * 112, 1, workload="bulk")
    rig.drain()
    rest = [1, "wait for 0", 2, "wait for 1", 3]
    assert rig.device.calls[:14] == [0, *rest, 0, "wait", *rest, "wait"]


@pytest.mark.parametrize("workload", ["interactive", "bulk"])
def test_decodes_and_short_prompts_take_one_graph_and_run_ahead(workload):
    rig = bulk_rig()
    for token in range(8):
        rig.submit([token], 6, workload=workload)
    rig.drain()
    assert set(rig.device.calls) == {"core", "wait"}
    assert rig.device.calls[:11] == ["core"] + ["core", "wait"] * 5


def test_a_chat_steps_in_and_the_bulk_prompt_goes_on_where_it_stopped():
    rig = bulk_rig()
    bulk, calls, chats = rig.submit([7] * 56, 1, workload="bulk"), rig.device.calls, []
    rig.engine.listen = lambda: chats or (1 in calls and chats.append(rig.submit([1], 1)))
    rig.drain()
    assert calls[:5] == [0, 1, "wait for 0", "wait", "core"]
    assert [call for call in calls[5:] if isinstance(call, int)] == [2, 3]
    assert list(rig.finished) == [chats[0].id, bulk.id]
    assert rig.tokens[bulk.id] == fakes.oracle(bulk, rig.layout)[0]


def test_a_cancelled_prompt_queues_no_more_groups():
    rig = bulk_rig()
    long = rig.submit([7] * 200, 1)
    rig.engine.listen = lambda: rig.engine.abort(long.id)
    rig.drain()
    assert (rig.device.calls, rig.finished[long.id].reason) == ([0, "wait"], "abort")


def test_an_exit_wastes_no_loop_and_a_core_is_queued_before_every_wait():
    rig = DeviceRig(layout(loops=4))
    rig.submit([1, 2, 3], 50, exit_rule=ExitRule("", 0.5, 1))
    rig.drain()
    depths, calls = rig.depths[0], rig.device.calls
    assert set(depths) == {1, 2, 3, 4}
    # At most one pass follows the request's end, which the host learns of a step late.
    passes = calls.count("core")
    assert passes - sum(depths) in (0, 1)
    assert calls[: 2 * passes - 1] == ["core"] + ["core", "wait"] * (passes - 1)


def test_a_one_loop_model_waits_for_drafts_only_once_its_text_repeats():
    def waits_first(prompt):
        rig = DeviceRig(layout(), speculation="on")
        rig.submit(prompt, 3)
        rig.drain()
        return rig.device.calls[:2] == ["core", "wait"]

    assert waits_first([1, 2, 3, 4, 1, 2, 3])
    assert not waits_first([1, 2, 3, 4, 5, 6, 7])
