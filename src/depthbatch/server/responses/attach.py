"""Adds this package's routes and tasks to a server."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator
from pathlib import Path

from fastapi import FastAPI

from depthbatch.server.batches.disk import Disk, StorageError
from depthbatch.server.batches.feeder import Runner
from depthbatch.server.responses.history import History
from depthbatch.server.responses.keeper import Keeper, Runs, StoringRunner
from depthbatch.server.responses.routes import make_routes
from depthbatch.server.responses.store import IF_DAMAGED, Store

_TIDY_SECONDS = 600


@contextlib.asynccontextmanager
async def attach(app: FastAPI, runner: Runner, state_dir: Path) -> AsyncIterator[Runner]:
    """Gives a runner of batch lines that can use stored responses too."""
    store, runs = Store(state_dir / "responses.db"), Runs()
    with Disk(IF_DAMAGED) as disk:
        try:
            await disk.call(store.open)
        except StorageError as error:
            logging.getLogger("depthbatch").error("No response can be stored while %s.", error)
        history = History(store, disk)
        app.include_router(make_routes(history, runs))
        app.add_middleware(Keeper, history, runs)
        tidying = asyncio.create_task(_keep_tidy(store, disk))
        try:
            yield StoringRunner(runner, history)
        finally:
            tidying.cancel()
            disk.submit(store.close)


async def _keep_tidy(store: Store, disk: Disk) -> None:
    while True:
        with contextlib.suppress(StorageError):
            while await disk.call(store.drop_expired):
                pass
        await asyncio.sleep(_TIDY_SECONDS)
