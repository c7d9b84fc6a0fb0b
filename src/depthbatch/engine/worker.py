"""The engine's process. It ends when the front closes its socket, however the front ended."""

import contextlib
import errno
import gc
import pickle
import selectors
import signal
import socket
import sys
from typing import Any

from depthbatch.core.errors import ConfigError
from depthbatch.core.host import release_freed_memory
from depthbatch.core.messages import LENGTH, Load, Orders, Ready, Start, Step, frame
from depthbatch.engine.build import LoadedEngine, build_engine
from depthbatch.engine.engine import Engine
from depthbatch.engine.idle_latency import targets_out_of_reach

_HEARTBEAT_SECONDS = 1.0
_MOST_ORDERS = 4096  # between two steps, so that a flood of them stops nobody


def _serve(front: socket.socket) -> None:
    start: Start = _receive(front)
    try:
        loaded = build_engine(start.checkpoint, start.options, workloads=start.workloads)
    except ConfigError as error:
        front.sendall(frame(error))
        return
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        advice = "lower --max-num-seqs, --max-model-len or --max-num-batched-tokens"
        front.sendall(frame(ConfigError(f"there is not enough memory for the engine: {advice}")))
        return
    warnings = tuple(targets_out_of_reach(loaded))
    gc.collect()
    gc.freeze()  # or a full collection would walk all of torch and Numba in the middle of a step
    release_freed_memory()
    front.sendall(frame(Ready(loaded.info, loaded.summary, _load(loaded), warnings)))

    engine, inbox = loaded.engine, selectors.DefaultSelector()
    inbox.register(front, selectors.EVENT_READ)

    def listen(patience: float | None = 0) -> None:
        for _ in range(_MOST_ORDERS):
            if not inbox.select(patience):
                break
            _obey(_receive(front), engine)
            patience = 0

    engine.listen = listen
    while True:
        listen(min(engine.idle_seconds, _HEARTBEAT_SECONDS) if engine.busy else None)
        output = engine.step()
        front.sendall(frame(Step(output, _load(loaded), engine.scheduler.take_trace())))


def _obey(orders: Orders, engine: Engine) -> None:
    if orders.workloads:
        engine.scheduler.set_workloads(orders.workloads)
    for request in orders.submit:
        engine.submit(request, orders.sent)
    for request_id in orders.abort:
        engine.abort(request_id)
    for request_id in orders.called_tools:
        engine.scheduler.expect_return(request_id)


def _load(loaded: LoadedEngine) -> Load:
    scheduler, layout, size = loaded.engine.scheduler, loaded.layout, loaded.unit_bytes.of
    slots, states = scheduler.cache.pool, scheduler.cache.states
    used, touched = (
        (layout.states - states.pool.available, states.pool.touched) if states else (0, 0)
    )
    return Load(
        running=scheduler.running,
        waiting=scheduler.waiting,
        cache_used_bytes=size(layout.slots - slots.available, used),
        cache_resident_bytes=size(slots.touched, touched),
        cache_bytes=size(layout.slots, layout.states),
        cache_tokens=layout.tokens,
        busy_seconds=scheduler.busy_seconds,
        workloads=scheduler.workload_loads(),
    )


def _receive(front: socket.socket) -> Any:
    [length] = LENGTH.unpack(_read(front, LENGTH.size))
    return pickle.loads(_read(front, length))


def _read(front: socket.socket, count: int) -> bytearray:
    data = bytearray()
    while len(data) < count:
        if not (piece := front.recv(count - len(data))):
            raise ConnectionError("the front has gone")
        data += piece
    return data


if __name__ == "__main__":
    # A supervisor may signal every process at once, and the front wants to finish its requests.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with contextlib.suppress(ConnectionError):
        _serve(socket.socket(fileno=int(sys.argv[1])))
