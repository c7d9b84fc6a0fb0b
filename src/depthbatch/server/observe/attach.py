"""Adds this package's routes and tasks to a server."""

import contextlib
from collections.abc import AsyncIterator

from depthbatch.server.site import Site


@contextlib.asynccontextmanager
async def attach(site: Site) -> AsyncIterator[None]:
    yield
