"""Adds this package's routes and tasks to a server."""

import contextlib
from collections.abc import AsyncIterator, Callable
from pathlib import Path

from fastapi import FastAPI

from depthbatch.server.batches.feeder import Feeder, Runner
from depthbatch.server.batches.manager import Manager
from depthbatch.server.batches.routes import make_routes


@contextlib.asynccontextmanager
async def attach(
    app: FastAPI, runner: Runner, state_dir: Path, model_for: Callable[[str], str]
) -> AsyncIterator[None]:
    """`model_for` names the model that answers on an endpoint."""
    async with Manager.running(state_dir / "batches", Feeder(runner)) as manager:
        app.include_router(make_routes(manager, model_for))
        yield
