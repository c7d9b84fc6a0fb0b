"""Adds this package's routes and tasks to a server."""

import contextlib
from collections.abc import AsyncIterator

from depthbatch.server.batches.feeder import Feeder
from depthbatch.server.batches.manager import Manager
from depthbatch.server.batches.routes import make_routes
from depthbatch.server.batches.runner import ServiceRunner
from depthbatch.server.site import Site


@contextlib.asynccontextmanager
async def attach(site: Site) -> AsyncIterator[None]:
    feeder = Feeder(ServiceRunner(site.service))
    async with Manager.running(site.state_dir / "batches", feeder) as manager:
        site.app.include_router(make_routes(manager, site.model_name))
        yield
