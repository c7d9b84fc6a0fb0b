"""Runs a study's simulations on all cores."""

import gc
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from typing import Any

from depthbatch.planning.search import Study

# Takes a method of `Study` and a list of its arguments.
Run = Callable[[Callable[..., Any], list[tuple[Any, ...]]], list[Any]]

_study: Study  # in a worker


@contextmanager
def workers(study: Study, count: int) -> Iterator[Run]:
    if count == 1:
        yield lambda method, calls: [method(study, *call) for call in calls]
        return
    # A fork would inherit the locks of the engine's threads.
    pool = ProcessPoolExecutor(count, multiprocessing.get_context("spawn"), _start, (study,))
    try:
        yield lambda method, calls: list(pool.map(_call, [method] * len(calls), calls))
    finally:
        pool.shutdown(cancel_futures=True)


def _start(study: Study) -> None:
    global _study
    _study = study
    gc.freeze()  # or every full collection walks Numba and the whole trace
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    threading.Thread(target=_end_with_parent, daemon=True).start()


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def _call(method: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    return method(_study, *arguments)
