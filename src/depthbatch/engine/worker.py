"""The engine's process. It ends when the front closes its socket, however the front ended."""

import contextlib
import gc
import pickle
import select
import signal
import socket
import sys
from typing import Any

from depthbatch.engine.build import LoadedEngine, build_engine
from depthbatch.engine.messages import LENGTH, Load, Orders, Ready, Start, Step, frame
from depthbatch.errors import ConfigError


def _serve(front: socket.socket) -> None:
    start: Start = _receive(front)
    try:
        loaded = build_engine(start.checkpoint, start.options)
    except ConfigError as error:
        front.sendall(frame(error))
        return
    gc.collect()
    gc.freeze()  # or a full collection would walk all of torch and Numba in the middle of a step
    front.sendall(frame(Ready(loaded.info, loaded.summary)))

    engine, inbox = loaded.engine, select.poll()
    inbox.register(front, select.POLLIN)
    while True:
        while not engine.busy or inbox.poll(0):
            orders: Orders = _receive(front)
            for request in orders.submit:
                engine.submit(request)
            for request_id in orders.abort:
                engine.abort(request_id)
        front.sendall(frame(Step(engine.step(), _load(loaded))))


def _load(loaded: LoadedEngine) -> Load:
    scheduler, size = loaded.engine.scheduler, loaded.stages.slot_bytes
    used = loaded.layout.slots - scheduler.ledger.available
    resident = scheduler.ledger.pool.touched
    return Load(scheduler.running, scheduler.waiting, used * size, resident * size)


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
