"""Compiled grammars follow the running sequences, and those that wait for one are in the queue."""

import dataclasses
import re
import threading
import time
import weakref

import pytest

from depthbatch import LLM, SamplingParams
from depthbatch.core.requests import make_request
from depthbatch.core.workloads import INTERACTIVE, Workload
from depthbatch.engine.runner.grammars import Grammars
from tests.server.running import wait_for
from tests.support import OURO_MINI

SEATS = 2
SLOW = "# slow\n"


class Compiled:
    """A matcher. It and its copies keep one entry of `Bench.alive`."""

    def __init__(self, matcher, first=None):
        self.matcher, self.first = matcher, first

    def __getattr__(self, name):
        return getattr(self.matcher, name)

    def deep_copy(self):
        return Compiled(self.matcher.deep_copy(), self)


class Bench:
    def __init__(self, loaded, monkeypatch):
        loaded.reset()
        self.engine, self.info = loaded.engine, loaded.info
        self.alive, self.released = weakref.WeakSet(), threading.Event()
        self.submitted = self.most_alive = 0
        self.ends, self.tokens = {}, {}
        compile = Grammars.compile

        def watched(grammars, grammar):
            assert SLOW not in grammar or self.released.wait(60)
            self.alive.add(compiled := Compiled(compile(grammars, grammar)))
            return compiled

        monkeypatch.setattr(Grammars, "compile", watched)

    def submit(self, grammar, arrived=None, max_tokens=9, **changes):
        self.submitted += 1
        request = make_request(
            self.submitted, [5], SamplingParams(max_tokens=max_tokens), self.info
        )
        self.engine.submit(dataclasses.replace(request, grammar=grammar, **changes), arrived)
        return request.id

    def step(self):
        output = self.engine.step()
        self.most_alive = max(self.most_alive, len(self.alive))
        self.ends |= {end.id: end for end in output.finished}
        for request_id, token in zip(output.request_ids, output.samples.tokens, strict=True):
            self.tokens.setdefault(request_id, []).append(int(token))

    def finish(self, *ids):
        while not self.ends.keys() >= {*(ids or range(1, self.submitted + 1))}:
            time.sleep(self.engine.idle_seconds)
            self.step()


@pytest.fixture(scope="module")
def llm():
    return LLM(OURO_MINI, max_num_seqs=SEATS)


@pytest.fixture
def bench(llm, monkeypatch):
    bench = Bench(llm._loaded, monkeypatch)
    yield bench
    bench.released.set()


def grammar(pattern, size=0):
    return f"start: /{pattern}/\n#{'-' * size}\n"


def test_the_choices_of_a_call_share_one_compile_and_not_its_state(bench, llm):
    for seed in range(20):
        bench.submit(grammar("[a-z]{3}=", 100_000), parent_id=0, seed=seed)
    bench.finish()
    texts = [b"".join(map(llm._intake.tokenizer.token_bytes, t)) for t in bench.tokens.values()]
    assert [bool(re.fullmatch(b"[a-z]{3}=", text)) for text in texts] == [True] * 20
    assert (bench.most_alive, len(bench.alive)) == (1, 0)


@pytest.mark.parametrize(("size", "ahead"), [(0, SEATS), (100_000, 1)])
def test_a_long_queue_holds_few_compiled_grammars(bench, size, ahead):
    for number in range(30):
        bench.submit(grammar(number, size))
    bench.finish()
    assert {end.reason for end in bench.ends.values()} == {"stop"}
    assert bench.most_alive <= SEATS + ahead


def test_a_request_that_is_passed_gives_its_compiled_grammar_up(bench):
    running = [bench.submit(None, max_tokens=1000, stop_tokens=()) for _ in range(SEATS)]
    bench.step()
    for max_tokens in 500, 200, 100, 10:  # each goes before the last, being shorter
        before = {*bench.alive}
        bench.submit(grammar(max_tokens, 100_000), max_tokens=max_tokens)
        wait_for(lambda before=before: bench.step() or {*bench.alive} - before)
    del before
    assert wait_for(lambda: bench.step() or len(bench.alive) == 1)
    assert not bench.ends
    for request_id in running:
        bench.engine.abort(request_id)
    bench.finish()
    assert [end.reason for end in bench.ends.values()] == ["abort"] * SEATS + ["stop"] * 4


def test_slow_compiles_are_waiting_delay_no_other_and_are_named(bench):
    slow = [bench.submit(grammar(number, 100_000) + SLOW) for number in range(10)]
    slow.append(bench.submit(grammar("a") + SLOW))
    others = bench.submit(grammar("b")), bench.submit(None)
    bench.finish(*others)
    load = bench.engine.scheduler.workload_loads()[INTERACTIVE]
    assert (bench.engine.scheduler.waiting, load.waiting, load.running) == (11, 11, 0)
    bench.step()
    began = time.monotonic()
    while (held_ms := 1000 * (time.monotonic() - began)) < 50:
        bench.step()
    bench.released.set()
    bench.finish()
    assert "schema" not in bench.ends[others[1]].explanation.causes
    for request_id in slow:
        end = bench.ends[request_id]
        assert end.timings.queue_ms >= held_ms and "schema" in end.explanation.causes


def test_a_request_can_time_out_or_be_aborted_while_it_waits_for_its_compile(bench):
    bench.engine.scheduler.set_workloads({INTERACTIVE: Workload(queue_timeout_ms=60_000)})
    late = bench.submit(grammar("a") + SLOW, arrived=time.monotonic() - 61)
    bench.engine.abort(gone := bench.submit(grammar("b") + SLOW))
    bench.finish()
    assert (bench.ends[late].reason, bench.ends[gone].reason) == ("timeout", "abort")
    assert bench.ends[late].timings.queue_ms >= 61_000
    assert not bench.engine.busy
