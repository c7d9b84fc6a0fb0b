"""Adds this package's routes and tasks to a server."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Iterator
from pathlib import Path

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import HTMLResponse

from depthbatch.options import ServerOptions
from depthbatch.server.observe.board import board
from depthbatch.server.observe.journal import Journal
from depthbatch.server.observe.metrics import Metrics
from depthbatch.server.observe.observer import Observer
from depthbatch.server.observe.page import build_page
from depthbatch.server.wire import JsonResponse
from depthbatch.timeline.logfiles import log_folder
from depthbatch.timeline.moments import parse_range


@contextlib.asynccontextmanager
async def watching(app: FastAPI, observer: Observer) -> AsyncIterator[None]:
    """The metrics and the live page of one engine."""
    observer.service.hub.watchers.append(observer)
    _add_live_routes(app, observer)
    beating = asyncio.create_task(observer.pulse.run())
    try:
        yield
    finally:
        beating.cancel()


@contextlib.contextmanager
def request_log(app: FastAPI, state_dir: Path, options: ServerOptions) -> Iterator[Journal]:
    """The request log, and the routes that explain from it."""
    journal = Journal(log_folder(state_dir), options.request_log_mb << 20, options.log_stdout)
    _add_explain_routes(app, journal)
    with contextlib.closing(journal):
        yield journal


def _add_explain_routes(app: FastAPI, journal: Journal) -> None:
    @app.get("/v1/requests")
    async def many(request: Request, since: str = "", until: str = "") -> Response:
        span = parse_range(since, until)
        return JsonResponse(await journal.explain_range(*span, request.state.caller.name))

    @app.get("/v1/requests/{name:path}")
    async def one_or_two(request: Request, name: str, against: str = "") -> Response:
        names = [name, against] if against else [name]
        return JsonResponse(await journal.explain_named(names, request.state.caller.name))


def _add_live_routes(app: FastAPI, observer: Observer) -> None:
    metrics, (html, headers) = Metrics(observer), build_page()

    @app.get("/metrics")
    async def scrape() -> Response:
        return Response(metrics.text(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/dashboard")
    async def page() -> Response:
        return HTMLResponse(html, headers=headers)

    @app.get("/dashboard/data")
    async def data(request: Request, workload: str = "") -> Response:
        return JsonResponse(board(observer, request.state.caller.name, workload))
