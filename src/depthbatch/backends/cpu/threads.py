"""Threads that replay a program by claiming its tasks, with no Python in between.

Each thread has a queue of adjacent tasks, so that it streams through memory, and then takes from
the far end of the others'. Whoever finishes an operation opens the next. Nobody waits for a
thread that holds no task, so one that sleeps or has lost its core stalls nothing.
"""

import functools
import threading
import weakref
from collections.abc import Callable

import numba
import numpy as np
from llvmlite import ir
from numba.core import types
from numpy.typing import NDArray

from depthbatch.backends.cpu.jit import (
    I32,
    I64,
    INT,
    VOID,
    call,
    instruction,
    kernel,
    longs,
    source_digest,
)
from depthbatch.backends.cpu.program import CELL_BYTES, END, count_tasks, run_task
from depthbatch.backends.cpu.target import IS_ARM, IS_X86
from depthbatch.core.host import lazy_zeros

# The shared words, each alone in a pair of cache lines. A queue is (first task << 32 | end).
_SPACING = 128
_EPOCH, _CURRENT, _PENDING, _SCRATCH, _QUEUES = range(0, 5 * _SPACING, _SPACING)

_SPINS_BEFORE_YIELD = 200
_SPINS_BEFORE_SLEEP = 4000  # a millisecond or two: longer than the host's work between steps


def _word(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return b.inttoptr(address, I64.as_pointer())


@instruction(INT, INT)
def _read(b: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return b.load_atomic(_word(b, address), "acquire", 8)


@instruction(VOID, INT, INT)
def _write(b: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    b.store_atomic(value, _word(b, address), "release", 8)


@instruction(INT, INT, INT)
def _fetch_add(b: ir.IRBuilder, address: ir.Value, value: ir.Value) -> ir.Value:
    return b.atomic_rmw("add", _word(b, address), value, "acq_rel")


@instruction(types.boolean, INT, INT, INT)
def _replace(b: ir.IRBuilder, address: ir.Value, old: ir.Value, new: ir.Value) -> ir.Value:
    return b.extract_value(b.cmpxchg(_word(b, address), old, new, "acq_rel", "acquire"), 1)


@instruction(VOID)
def _pause(b: ir.IRBuilder) -> None:
    if IS_X86:
        call(b, "llvm.x86.sse2.pause", ir.VoidType())
    elif IS_ARM:
        call(b, "llvm.aarch64.hint", ir.VoidType(), I32(1))


@instruction(VOID)
def _yield_core(b: ir.IRBuilder) -> None:
    call(b, "sched_yield", I32)


@kernel
def _claim(queue: int, is_own: bool) -> int:
    while True:
        bounds = _read(queue)
        first, end = bounds >> 32, bounds & 0xFFFFFFFF
        if first >= end:
            return -1
        if _replace(queue, bounds, bounds + (1 << 32) if is_own else bounds - 1):
            return int(first if is_own else end - 1)


@kernel
def _open(shared: int, threads: int, thread: int, op: int) -> None:
    """Hand out the tasks of `op`. A lone task goes to this thread, whose cache holds its input."""
    tasks = 0
    while not tasks and longs(op, 0)[0] != END:
        tasks = count_tasks(op)
        op += 0 if tasks else CELL_BYTES
    if not tasks:
        _write(shared + _CURRENT, 0)
        return
    _write(shared + _PENDING, tasks)
    _write(shared + _CURRENT, op)
    if tasks == 1:
        _write(shared + _QUEUES + thread * _SPACING, 1)
        return
    for owner in range(threads):
        first, end = tasks * owner // threads, tasks * (owner + 1) // threads
        # By now others may have finished and opened the next operation: don't clear its queue.
        if first < end:
            _write(shared + _QUEUES + owner * _SPACING, first << 32 | end)
    _fetch_add(shared + _EPOCH, 1)


@kernel
def _work(shared: int, threads: int, thread: int, program: int) -> None:
    """Thread 0 starts `program` and returns at its end; the others return when long idle."""
    if program:
        _open(shared, threads, thread, program)
    while True:
        epoch = _read(shared + _EPOCH)
        op = done = 0
        for offset in range(threads):
            queue = shared + _QUEUES + (thread + offset) % threads * _SPACING
            while True:
                task = _claim(queue, offset == 0)
                if task < 0:
                    break
                # Until our tasks are counted, this operation stays the current one.
                op = _read(shared + _CURRENT)
                run_task(op, task, _read(shared + _SCRATCH) + thread * _read(shared + _SCRATCH + 8))
                done += 1
        if done and _fetch_add(shared + _PENDING, -done) == done:
            _open(shared, threads, thread, op + CELL_BYTES)
            continue

        spins = 0
        while _read(shared + _EPOCH) == epoch:
            if (program or spins > _SPINS_BEFORE_SLEEP) and not _read(shared + _CURRENT):
                return
            spins += 1
            if spins > _SPINS_BEFORE_YIELD:
                _yield_core()  # the HTTP process may be waiting for it
            else:
                _pause()


@functools.cache
def _entry() -> Callable[[int, int, int, int], int]:
    """Compile all kernels behind one function, or load them from Numba's cache."""
    # Numba misses edits in other files, but it keys its cache on a closure's contents.
    digest = source_digest()

    def entry(shared: int, threads: int, thread: int, program: int) -> int:
        _work(shared, threads, thread, program)
        return digest

    compiled: Callable[[int, int, int, int], int]
    try:
        compiled = numba.njit(INT(INT, INT, INT, INT), nogil=True, cache=True)(entry)
    except (RuntimeError, OSError):  # nowhere to keep the cache
        compiled = numba.njit(INT(INT, INT, INT, INT), nogil=True)(entry)
    return compiled


class ThreadPool:
    """The calling thread and `threads - 1` helpers. One program runs at a time."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._work = _entry()
        self._shared = lazy_zeros(((_QUEUES + threads * _SPACING) // 8,), np.int64)
        self._address = self._shared.ctypes.data
        self._scratch = np.empty((threads, 0), np.float32)
        self._wakers = [threading.Event() for _ in range(1, threads)]
        closed = threading.Event()
        helpers = [
            threading.Thread(
                target=_help, args=(self._shared, threads, index, waker, closed), daemon=True
            )
            for index, waker in enumerate(self._wakers, 1)
        ]
        for helper in helpers:
            helper.start()
        weakref.finalize(self, _dismiss, helpers, self._wakers, closed)

    def reserve_scratch(self, floats: int) -> None:
        """Give each thread at least this much working memory."""
        if floats > self._scratch.shape[1]:
            self._scratch = lazy_zeros((self._threads, floats + -floats % 1024), np.float32)
            place = _SCRATCH // 8
            self._shared[place : place + 2] = self._scratch.ctypes.data, self._scratch.strides[0]

    def run(self, program: int) -> None:
        for waker in self._wakers:
            if not waker.is_set():
                waker.set()
        self._work(self._address, self._threads, 0, program)


def _help(
    shared: NDArray[np.int64],
    threads: int,
    index: int,
    waker: threading.Event,
    closed: threading.Event,
) -> None:
    while waker.wait():
        # Cleared first, so that a program that starts as we doze off still wakes us.
        waker.clear()
        if closed.is_set():
            return
        _entry()(shared.ctypes.data, threads, index, 0)


def _dismiss(
    helpers: list[threading.Thread], wakers: list[threading.Event], closed: threading.Event
) -> None:
    closed.set()
    for helper, waker in zip(helpers, wakers, strict=True):
        waker.set()
        if helper is not threading.current_thread():
            helper.join()
