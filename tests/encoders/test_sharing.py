"""Who runs when. The clock is made up: each sublayer or step takes a millisecond of it."""

import time

import numpy as np
import pytest

from depthbatch import LLM, SamplingParams
from depthbatch.core.encoding import EncodeRequest
from depthbatch.core.messages import Start
from depthbatch.core.options import EngineOptions
from depthbatch.core.requests import make_request
from depthbatch.core.workloads import BACKGROUND, BUILT_IN, INTERACTIVE, Workload
from depthbatch.engine.served import ServedModels
from depthbatch.weights.opening import open_checkpoint
from tests.encoders.tiny import tiny_encoder, vectors
from tests.support import OURO_MINI

WORKLOADS = BUILT_IN | {"held": Workload(window_ms=50)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_encoder(folder := tmp_path_factory.mktemp("embedder"))
    return folder


class Machine:
    def __init__(self, folder, monkeypatch, **options):
        options = EngineOptions(
            threads=1, max_num_batched_tokens=40, kv_cache_tokens=512, **options
        )
        embedder, chat = ((open_checkpoint(each, options), options) for each in (folder, OURO_MINI))
        self.now, self.ended = time.monotonic(), {}
        monkeypatch.setattr(time, "monotonic", lambda: self.now)
        monkeypatch.setattr(time, "thread_time", lambda: self.now)
        monkeypatch.setattr("depthbatch.backends.cpu.threads.ThreadPool.run", self._timed())
        self.models = ServedModels(Start(*embedder, WORKLOADS, (chat,)))
        self.engine = self.models.engine

    def _timed(self):
        from depthbatch.backends.cpu.threads import ThreadPool

        def run(pool, program, real=ThreadPool.run):
            self.now += 0.001
            real(pool, program)

        return run

    def embed(self, id, texts, workload=INTERACTIVE, owner=""):
        tokens = np.tile(np.arange(10, dtype=np.int32), texts)
        lengths = np.full(texts, 10)
        self.engine.submit(EncodeRequest(id, 0, tokens, lengths, 0 * tokens, 0, workload, owner))

    def chat(self, id, workload=INTERACTIVE):
        params = SamplingParams(max_tokens=30, ignore_eos=True, temperature=0, workload=workload)
        self.engine.submit(make_request(id, [5, 6, 7], params, self.models.infos[1]))

    def run_until(self, id):
        while id not in self.ended:
            self.now += self.engine.idle_seconds
            self.ended |= {each.id: each for each in self.engine.step().finished}
        return self.ended[id]

    def when_listening(self, call, action):
        """Does something in the middle of a step, as the worker would."""
        calls = iter(range(1, 1 << 30))
        self.engine.listen = lambda: next(calls) == call and action()


@pytest.fixture
def machine(folder, monkeypatch):
    return Machine(folder, monkeypatch, speculation="off")


@pytest.mark.parametrize("bulk_workload", [INTERACTIVE, BACKGROUND])
def test_a_query_steps_in_between_the_sublayers_of_a_large_request(machine, folder, bulk_workload):
    machine.embed(0, 1)
    alone = machine.run_until(0)
    machine.embed(1, 40, bulk_workload)
    machine.when_listening(2, lambda: machine.embed(2, 1))
    assert machine.run_until(2).timings.total_ms == pytest.approx(alone.timings.total_ms)
    assert 1 not in machine.ended
    [expected] = vectors(LLM(folder).embed(list(range(10))))
    np.testing.assert_array_equal(machine.run_until(1).pooled, [expected] * 40)


def test_one_long_text_holds_up_no_query(machine):
    tokens = np.zeros(300, np.int32)
    machine.engine.submit(EncodeRequest(0, 0, tokens, np.array([300]), tokens))
    machine.when_listening(1, lambda: machine.embed(1, 1))
    machine.run_until(0)
    assert list(machine.ended) == [1, 0]


def test_indexing_stretches_a_chat_by_its_max_slowdown_and_is_named_as_the_cause(machine):
    machine.chat(0)
    alone = machine.run_until(0).timings.total_ms
    machine.embed(1, 2000, BACKGROUND)
    machine.chat(2)
    beside = machine.run_until(2)
    assert 1.05 < beside.timings.total_ms / alone <= BUILT_IN[INTERACTIVE].max_slowdown
    causes = beside.explanation.causes
    assert causes["other_model"] == pytest.approx(beside.timings.total_ms - alone, abs=2)
    assert sum(causes.values()) == pytest.approx(beside.timings.total_ms, abs=0.01)
    assert beside.timings.paused_ms == pytest.approx(causes["other_model"], abs=2)


def test_a_background_chat_keeps_its_min_share_beside_endless_queries(machine):
    machine.chat(0, BACKGROUND)
    machine.embed(1, 100_000)
    machine.run_until(0)
    embedder, chat = (part.busy_seconds for part in machine.models.load().models)
    assert chat / (chat + embedder) == pytest.approx(BUILT_IN[BACKGROUND].min_share, rel=0.3)


def test_indexing_keeps_its_min_share_beside_leaders_that_take_turns(machine):
    machine.embed(0, 100, BACKGROUND)
    for id in range(1, 1000):
        machine.embed(id, 1, (INTERACTIVE, "other")[id % 2])
        machine.run_until(id)
    assert 0 in machine.ended


def test_a_window_gathers_a_step_and_keys_take_turns(machine):
    for id in range(2):
        machine.embed(id, 1, "held")
    timings = machine.run_until(0).timings
    assert (timings.window_ms, timings.batch_size.max) == (pytest.approx(50), 2)
    for id in range(10, 20):
        machine.embed(id, 4, owner="greedy")
    machine.embed(20, 4, owner="modest")
    machine.run_until(20)
    assert list(machine.ended) == [0, 1, 10, 20]


def test_the_policy_none_runs_each_text_alone(folder, monkeypatch):
    machine = Machine(folder, monkeypatch, policy="none")
    machine.embed(0, 3)
    assert machine.run_until(0).timings.batch_size.max == 1


def test_an_abort_in_mid_step_leaves_nothing_behind(machine):
    machine.embed(0, 1)
    machine.embed(1, 40)
    expected = machine.run_until(0).pooled
    machine.when_listening(2, lambda: machine.engine.abort(1))
    assert machine.run_until(1).reason == "abort"
    assert not machine.engine.busy and not machine.models.load().running
    machine.embed(2, 1)
    np.testing.assert_array_equal(machine.run_until(2).pooled, expected)
