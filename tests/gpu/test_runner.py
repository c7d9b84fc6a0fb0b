"""The device's runner on the model made of hashes, through the scheduler's random histories."""

from collections import Counter
from dataclasses import replace

import numpy as np

from depthbatch.backends.conditions import IF_DONE, NEXT_IF_DONE, UNLESS_DONE
from depthbatch.core.protocol import ExitRule
from depthbatch.core.sampling import Samples, SamplingTable
from depthbatch.engine.engine import Engine
from depthbatch.engine.runner.device.interface import Outcome
from depthbatch.engine.runner.device.pipeline import DeviceRunner
from tests.scheduler import test_histories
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
        rows, real = self._resolve(rows, conditions)
        planes = self._shape.planes(np.maximum(rows.loops, rows.records["least_loop"]))
        table = self._model.table
        for group, column in enumerate(slots[real].T):
            table[rows.seats, planes + group, rows.positions] = column
        exits = self._model.core(rows).astype(bool) & (rows.positions >= self._settled[rows.seats])
        self._done[rows.hidden] = done = exits | (rows.loops + 1 == rows.depths)
        for row in np.flatnonzero(done):
            deeper = table[rows.seats[row], planes[row] :, rows.positions[row]]
            deeper[:] = np.resize(slots[real][row], len(deeper))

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
        shape = replace(shape, sublayer_bounds=(0.0, 1.0))  # a device runs whole loops
        super().__init__(shape, **settings)
        self.device = FakeDevice(shape, self.stages)
        self.engine = Engine(self.scheduler, DeviceRunner(shape, self.device))


def test_random_histories(monkeypatch):
    monkeypatch.setattr(test_histories, "ClockedRig", DeviceRig)
    seen = Counter()
    for seed in range(100):
        try:
            seen += test_histories.play(seed)
        except Exception as error:
            error.add_note(f"in play({seed})")
            raise
    assert len(seen) >= 12, seen  # all but what takes parked rows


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
