"""Adds this package's routes and tasks to a server."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import HTMLResponse

from depthbatch.server.observe.board import board
from depthbatch.server.observe.journal import Journal
from depthbatch.server.observe.metrics import Metrics
from depthbatch.server.observe.observer import Observer
from depthbatch.server.observe.page import build_page
from depthbatch.server.site import Site
from depthbatch.server.wire import JsonResponse
from depthbatch.timeline.moments import parse_range


@contextlib.asynccontextmanager
async def attach(site: Site) -> AsyncIterator[None]:
    observer = Observer(site)
    site.hub.watchers.append(observer)
    add_explain_routes(site.app, observer.journal)
    _add_live_routes(site.app, observer)
    beating = asyncio.create_task(observer.pulse.run())
    try:
        yield
    finally:
        beating.cancel()
        observer.journal.close()


def add_explain_routes(app: FastAPI, journal: Journal) -> None:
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
