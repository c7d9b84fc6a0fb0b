"""Compiles the grammars of the requests whose turn is near, on threads beside the step loop.

A compiled grammar can take tens of megabytes, so a long queue must not hold one for each request.
Requests wait in the scheduler's queues like any other, and it passes over those that have none yet.
"""

import functools
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from depthbatch.core.protocol import Request
from depthbatch.engine.runner.grammars import Grammars
from depthbatch.engine.scheduler.scheduler import Scheduler

_AHEAD_CHARACTERS = 64 << 10  # of grammars compiled before their turn, by workload and size
_MOST_TIME = 0.05  # the share of the loop's time that looking through long queues may take

# Copies of a compiled grammar are nearly free, but fail together. So only one call shares them.
_Key = tuple[int, str]


@functools.lru_cache(maxsize=32)
def _thread(grammar: str) -> ThreadPoolExecutor:
    """One for each grammar, so that a slow one delays no other."""
    return ThreadPoolExecutor(1, "grammar")


class GrammarCompiler:
    def __init__(self, scheduler: Scheduler, grammars: Grammars) -> None:
        self._scheduler, self._grammars = scheduler, grammars
        self._uncompiled: set[int] = set()
        self._compiling: dict[_Key, Future[Any]] = {}
        self._errors: dict[int, str] = {}
        self._next_look = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._uncompiled)

    def hold(self, request_id: int) -> None:
        """Keep a queued request from a seat until its grammar is compiled."""
        self._grammars.remove(request_id)
        self._uncompiled.add(request_id)
        self._scheduler.set_compiled(request_id, False)

    def forget(self, request_id: int, failed: bool) -> str | None:
        """Call when a request ends. Says what went wrong with its grammar, if anything did."""
        self._uncompiled.discard(request_id)
        error = self._grammars.remove(request_id)
        return self._errors.pop(request_id, error if failed else None)

    def poll(self) -> None:
        """Start the compiles that are due, and hand out those that are done. It never waits."""
        if not (self._uncompiled or self._compiling) or time.monotonic() < self._next_look:
            return
        began, earlier, self._compiling = time.thread_time(), self._compiling, {}
        done = {key for key, future in earlier.items() if future.done()}
        for request, key, is_due in self._queued():
            if request.id not in self._uncompiled:
                if not is_due:  # others have gone before it
                    self.hold(request.id)
            elif is_due and key in done:
                self._release(request.id, earlier[key])
            elif is_due and key not in self._compiling:
                future = earlier.get(key) or _thread(key[1]).submit(self._grammars.compile, key[1])
                self._compiling[key] = future
        for key in earlier.keys() - self._compiling.keys():
            earlier[key].cancel()
        self._next_look = time.monotonic() + (time.thread_time() - began) / _MOST_TIME

    def _queued(self) -> Iterator[tuple[Request, _Key, bool]]:
        """Each waiting request that has a grammar, and whether its turn is near."""
        due: set[_Key] = set()
        for seats, queue in self._scheduler.unstarted_by_workload():
            ahead: Counter[int] = Counter()
            for request in queue:
                if (grammar := request.grammar) is None:
                    continue
                key = request.id if request.parent_id is None else request.parent_id, grammar
                # Each fourfold size has its own allowance, so large ones keep no small one back.
                size = len(grammar).bit_length() // 2
                if key not in due and ahead[size] < _AHEAD_CHARACTERS:
                    ahead[size] += max(len(grammar), _AHEAD_CHARACTERS // seats)
                    due.add(key)
                yield request, key, key in due

    def _release(self, request_id: int, compiled: Future[Any]) -> None:
        self._uncompiled.remove(request_id)
        if error := compiled.exception():
            self._errors[request_id] = str(error)
            self._scheduler.abort(request_id)
        else:
            self._grammars.add(request_id, compiled.result())
            self._scheduler.set_compiled(request_id, True)
