"""The supervisor and the dispatcher, with scripted engines and a clock that never waits."""

import asyncio
import itertools
import types

import numpy as np
import pytest

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError, EngineError
from depthbatch.core.messages import Load, Ready, Start, Step
from depthbatch.core.options import EngineOptions
from depthbatch.core.protocol import Finished, ModelInfo, Output, Request
from depthbatch.core.sampling import Samples
from depthbatch.core.timings import Timings
from depthbatch.core.workloads import BUILT_IN
from depthbatch.frontend import supervisor
from depthbatch.frontend.choice import Choice
from depthbatch.frontend.client import EngineProcess
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.server.access import Caller
from depthbatch.server.dispatcher import Dispatcher
from depthbatch.server.exchange import Exchange
from tests.support import GOLDEN

START = Start(Checkpoint(GOLDEN / "ouro"), EngineOptions(), BUILT_IN)


class HurriedLoop(asyncio.SelectorEventLoop):
    """Jumps to its next timer."""

    now = 0.0

    def __init__(self):
        super().__init__()
        select = self._selector.select

        def jump(timeout):
            self.now += timeout or 0
            return select(0)

        self._selector.select = jump

    def time(self):
        return self.now


class Scripted:
    """An engine's process that loads as `fate` says, and then lives for `seconds`."""

    def __init__(self, fate="loads", seconds=10**6, spins=False, vocabulary=320):
        self.fate, self.seconds, self.spins, self.vocabulary = fate, seconds, spins, vocabulary
        self.steps, self.aborted, self.started, self.killed = asyncio.Queue(), [], None, None

    async def ready(self):
        loop = asyncio.get_running_loop()
        self.started = loop.time()
        if self.fate == "hangs":
            await self.next_step()
        if self.fate == "fails":
            raise ConfigError("/a/private/path is damaged")
        loop.call_later(self.seconds, self.kill)
        info = ModelInfo(self.vocabulary, 99, None, 1, (), False, (), (), None)
        return Ready((info,), ("",), Load(cache_tokens=99))

    async def next_step(self):
        if (step := await self.steps.get()) is None:
            raise EngineError("it ended")
        return step

    def kill(self):
        self.killed = self.killed or asyncio.get_running_loop().time()
        self.steps.put_nowait(None)

    def send(self, orders):
        self.aborted += orders.abort

    def processor_seconds(self):
        return asyncio.get_running_loop().time() * self.spins

    def load(self, start):
        pass

    def close(self):
        pass


@pytest.fixture
def play(monkeypatch):
    def play(engines, scene):
        async def at_once(function):
            function()

        async def main():
            line = iter(engines)
            monkeypatch.setattr(supervisor, "EngineProcess", lambda: next(line))
            clock = types.SimpleNamespace(monotonic=asyncio.get_running_loop().time)
            monkeypatch.setattr(supervisor, "time", clock)
            monkeypatch.setattr(asyncio, "to_thread", at_once)
            dispatcher = Dispatcher(supervisor.Supervisor(START), seats=4)
            await dispatcher.engine.ready()
            pump = asyncio.create_task(dispatcher.pump())
            await asyncio.wait_for(scene(dispatcher), 10**4)
            assert not pump.done()

        with asyncio.Runner(loop_factory=HurriedLoop) as runner:
            runner.run(main())

    return play


def submit(dispatcher, number):
    choice = Choice(0, Request(number, np.array([1]), 9, 1, 0), Tokenizer(START.checkpoint))
    visit = Exchange(str(number), "", Caller(), prompts=[[choice]])
    return visit, dispatcher.submit(visit, None)


def test_pauses_double_and_start_over_after_a_steady_engine(play):
    engines = [Scripted(seconds=5) for _ in range(7)] + [Scripted(seconds=100), Scripted()]
    play(engines, lambda dispatcher: asyncio.sleep(1000))
    pauses = [later.started - one.killed for one, later in itertools.pairwise(engines)]
    assert pauses == pytest.approx([1, 2, 4, 8, 16, 30, 30, 1])


@pytest.mark.parametrize(("spins", "seconds"), [(False, 10), (True, 300)])
def test_a_silent_engine_is_ended_only_if_it_has_work(play, spins, seconds):
    async def scene(dispatcher):
        await asyncio.sleep(1000)
        _, updates = submit(dispatcher, 0)
        with pytest.raises(EngineError, match="no step"):
            await anext(updates)
        with pytest.raises(EngineError, match="restarting"):
            dispatcher.check()

    play([first := Scripted(spins=spins), Scripted()], scene)
    assert first.killed == pytest.approx(1000 + seconds, abs=2)


def test_starts_that_fail_hang_or_load_another_model_are_tried_again(play, caplog):
    async def scene(dispatcher):
        while dispatcher.engine.failed_starts < 3:
            await asyncio.sleep(1)
        assert "private" not in dispatcher.engine.failure
        await asyncio.sleep(60)
        assert (dispatcher.engine.failure, dispatcher.engine.failed_starts) == (None, 0)

    bad = [Scripted("fails"), Scripted("hangs"), Scripted(vocabulary=5)]
    play([Scripted(seconds=1), *bad, Scripted()], scene)
    for cause in ("is damaged", "did nothing for 120 seconds", "checkpoint has changed"):
        assert cause in caplog.text


def test_a_fault_in_one_requests_text_fails_it_alone(play):
    async def scene(dispatcher):
        (visit, broken), (other, sound) = submit(dispatcher, 0), submit(dispatcher, 1)
        visit.choices[0].add = lambda *_: 1 / 0
        output = Output(np.array([0, 1]), Samples.zeros(2), np.array([1, 1]))
        output.finished.append(Finished(1, "length", Timings(), 0))
        engine.steps.put_nowait(Step(output, Load(), None))
        with pytest.raises(ZeroDivisionError):
            await anext(broken)
        assert [_ async for _ in sound]
        dispatcher.end(visit)
        assert (other.choices[0].token_count, engine.aborted, engine.killed) == (1, [0], None)

    play([engine := Scripted()], scene)


def test_an_engine_that_reads_no_socket_still_ends_with_its_front():
    engine = EngineProcess()
    try:
        engine._lifeline.close()  # as the kernel does when the front dies
        assert engine._process.wait(20) == -9
    finally:
        engine.close()
