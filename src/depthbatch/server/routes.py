"""The routes."""

import time
from importlib import metadata

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from depthbatch.core.errors import EngineError, RequestError
from depthbatch.core.requests import find_workload
from depthbatch.server.bodies import read_body
from depthbatch.server.exchange import MODEL_ROUTES, Exchange
from depthbatch.server.models import ServedModel
from depthbatch.server.reply import Reply
from depthbatch.server.service import Service
from depthbatch.server.tokens import add_token_routes
from depthbatch.server.wire import Json, JsonResponse, error_response

_HEALTH_KEYS = "running", "waiting", "cache_used_bytes", "cache_resident_bytes"
_HOPELESS_STARTS = 5  # in a row; then a new container may do better


def bare_app() -> FastAPI:
    """No routes yet, and errors in OpenAI's form."""
    app = FastAPI(openapi_url=None)

    async def refuse(request: Request, error: Exception) -> Response:
        request.state.exchange.error = error
        return error_response(error, request.scope["path"])

    for kind in (RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


async def take_body(exchange: Exchange, request: Request) -> None:
    began = time.monotonic()
    exchange.body = await read_body(request)
    exchange.client_seconds += time.monotonic() - began


def make_app(service: Service) -> FastAPI:
    app, dispatcher = bare_app(), service.dispatcher
    created = int(time.time())

    def card(name: str, model: ServedModel) -> Json:
        about = {"id": name, "object": "model", "created": created, "owned_by": "depthbatch"}
        return about | {"max_model_len": model.intake.info.context, "task": model.task}

    async def answer(request: Request) -> Response:
        exchange: Exchange = request.state.exchange
        await take_body(exchange, request)
        format = await service.prepare(exchange, request.headers.get("x-workload"))
        workload = find_workload(exchange.workload, service.access.workloads)
        # A request that may time out in the queue keeps its headers back, to give a real 429.
        return Reply(format, dispatcher.submit(exchange, workload), bool(workload.queue_timeout_ms))

    for route in MODEL_ROUTES:  # first, since routes are tried in order
        app.post(route)(answer)

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        dispatcher.check()
        load = {key: getattr(dispatcher.engine.load, key) for key in _HEALTH_KEYS}
        return JsonResponse({"status": "ok", **load})

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        if dispatcher.engine.failed_starts >= _HOPELESS_STARTS:
            dispatcher.check()
        return JsonResponse({"status": "ok"})

    @app.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": metadata.version("depthbatch")})

    @app.get("/v1/models")
    async def models() -> Response:
        cards = [card(*each) for each in service.models.by_name.items()]
        return JsonResponse({"object": "list", "data": cards})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        name = name if name in service.models.by_name else name.rstrip("/")
        found, workload = service.models.named(name)
        if workload is not None:
            find_workload(workload, service.access.workloads)
        return JsonResponse(card(name, found))

    @app.post("/v1/responses/compact")
    async def compact() -> Response:
        message = "compaction is not implemented: shorten the input in the client"
        raise RequestError(message, code="unsupported_route", status=404)

    add_token_routes(app, service)
    return app
