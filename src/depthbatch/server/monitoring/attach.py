"""Adds this package's routes and tasks to a server."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.responses import HTMLResponse, RedirectResponse

from depthbatch.core.errors import RequestError
from depthbatch.core.options import ServerOptions
from depthbatch.observe.logfiles import log_folder
from depthbatch.observe.moments import parse_range
from depthbatch.observe.record import Record
from depthbatch.server.accounts import Accounts, account_routes
from depthbatch.server.exchange import Exchange
from depthbatch.server.monitoring.dashboard import build_page, page_data
from depthbatch.server.monitoring.journal import Journal
from depthbatch.server.monitoring.metrics import Metrics, key_metrics
from depthbatch.server.monitoring.observer import Observer
from depthbatch.server.wire import JsonResponse


@contextlib.asynccontextmanager
async def watching(
    app: FastAPI, observer: Observer, accounts: Accounts | None = None
) -> AsyncIterator[None]:
    """The metrics and the live page of one engine. A replica has no `accounts`."""
    metrics, (html, headers) = Metrics(observer), build_page()

    @app.get("/metrics")
    async def scrape(request: Request) -> Response:
        by_key = key_metrics(accounts, request.state.caller) if accounts else b""
        return Response(metrics.text() + by_key, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/dashboard")
    async def page() -> Response:
        return HTMLResponse(html, headers=headers)

    @app.get("/dashboard/data")
    async def data(request: Request, workload: str = "") -> Response:
        records = observer.journal.recent(request.state.caller.view)
        records += getattr(request.state, "front_records", ())  # only with replicas
        return JsonResponse(page_data(observer, records, workload))

    app.add_middleware(observer.track_open)
    app.state.describe_open = observer.describe_open
    observer.service.dispatcher.watchers.append(observer)
    sampling = asyncio.create_task(observer.throughput.run())
    try:
        yield
    finally:
        sampling.cancel()


@contextlib.contextmanager
def accounting(
    app: FastAPI, accounts: Accounts, options: ServerOptions
) -> Iterator[Callable[[Exchange, Record], None]]:
    """Gives a function that charges an ended request to its key, and traces it."""
    app.include_router(account_routes(accounts))
    if not options.otlp_traces_endpoint:
        yield accounts.add
        return
    from depthbatch.server.monitoring.tracing import Tracing  # slow to load

    def add(exchange: Exchange, record: Record) -> None:
        accounts.add(exchange, record)
        tracing.add(exchange, record)

    with contextlib.closing(Tracing(options.otlp_traces_endpoint)) as tracing:
        yield add


@contextlib.contextmanager
def request_log(app: FastAPI, state_dir: Path, options: ServerOptions) -> Iterator[Journal]:
    """The request log, and the routes that stand once however many replicas there are.

    `app.state.describe_open`, if it is set, tells of a request that has not ended.
    """
    journal = Journal(log_folder(state_dir), options.request_log_mb << 20, options.log_stdout)

    @app.api_route("/", methods=["GET", "HEAD"])
    async def home() -> Response:
        return RedirectResponse("dashboard")  # relative, since a proxy may strip a prefix

    @app.get("/v1/requests")
    async def many(request: Request, since: str = "", until: str = "") -> Response:
        span = parse_range(since, until)
        return JsonResponse(await journal.explain_range(*span, request.state.caller.view))

    @app.get("/v1/requests/{name:path}")
    async def one_or_two(request: Request, name: str, against: str = "") -> Response:
        key, describe = request.state.caller.view, getattr(app.state, "describe_open", None)
        if against:
            return JsonResponse(await journal.explain_named([name, against], key))
        # Asked first, or a request that ends in between would be in neither place.
        state = describe and await describe(name, key)
        try:
            return JsonResponse(await journal.explain_named([name], key) | {"open": state})
        except RequestError as error:
            raise RequestError(state, "id", "request_not_ended", 404) if state else error from None

    with contextlib.closing(journal):
        yield journal
