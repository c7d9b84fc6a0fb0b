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
from depthbatch.core.messages import LENGTH, Orders, Ready, Start, Step, frame
from depthbatch.engine.served import ServedModels

_HEARTBEAT_SECONDS = 1.0
_MOST_ORDERS = 4096  # between two steps, so that a flood of them stops nobody


def _serve(front: socket.socket) -> None:
    start: Start = _receive(front)
    try:
        models = ServedModels(start)
    except ConfigError as error:
        front.sendall(frame(error))
        return
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        advice = "lower --max-num-seqs, --max-model-len or --max-num-batched-tokens"
        front.sendall(frame(ConfigError(f"there is not enough memory for the engine: {advice}")))
        return
    gc.collect()
    gc.freeze()  # or a full collection would walk all of torch and Numba in the middle of a step
    release_freed_memory()
    front.sendall(frame(Ready(models.infos, models.summaries, models.load(), models.warnings)))

    engine, inbox = models.engine, selectors.DefaultSelector()
    inbox.register(front, selectors.EVENT_READ)

    def listen(patience: float | None = 0) -> None:
        for _ in range(_MOST_ORDERS):
            if not inbox.select(patience):
                break
            _obey(_receive(front), models)
            patience = 0

    engine.listen = listen
    while True:
        listen(min(engine.idle_seconds, _HEARTBEAT_SECONDS) if engine.busy else None)
        output = engine.step()
        front.sendall(frame(Step(output, models.load(), models.take_trace())))


def _obey(orders: Orders, models: ServedModels) -> None:
    engine = models.engine
    if orders.workloads:
        engine.set_workloads(orders.workloads)
    for request in orders.submit:
        engine.submit(request, orders.sent)  # type: ignore[arg-type]
    for request_id in orders.abort:
        engine.abort(request_id)
    if models.generator:
        for request_id in orders.called_tools:
            models.generator.engine.scheduler.expect_return(request_id)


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
