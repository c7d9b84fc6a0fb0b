"""The routes."""

import time
from importlib import metadata

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException

from depthbatch.engine.requests import find_workload
from depthbatch.errors import EngineError, RequestError
from depthbatch.server.bodies import read_body
from depthbatch.server.reply import Reply
from depthbatch.server.service import Service
from depthbatch.server.tokens import add_token_routes
from depthbatch.server.visit import CHAT_ROUTE, COMPLETION_ROUTE, Visit
from depthbatch.server.wire import JsonResponse, error_response

_HEALTH_KEYS = "running", "waiting", "cache_used_bytes", "cache_resident_bytes"
_HOPELESS_STARTS = 5  # in a row; then a new container may do better


def bare_app() -> FastAPI:
    """No routes yet, and errors in OpenAI's form."""
    app = FastAPI(openapi_url=None)

    async def refuse(request: Request, error: Exception) -> Response:
        request.state.visit.error = error
        return error_response(error)

    for kind in (RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)
    return app


async def take_body(visit: Visit, request: Request) -> None:
    began = time.monotonic()
    visit.body = await read_body(request)
    visit.client_seconds += time.monotonic() - began


def make_app(service: Service) -> FastAPI:
    app, hub = bare_app(), service.hub
    names = service.model_name, *service.other_names
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "depthbatch",
        "max_model_len": service.intake.info.context,
    }

    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        hub.check()
        load = {key: getattr(hub.engine.load, key) for key in _HEALTH_KEYS}
        return JsonResponse({"status": "ok", **load})

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        if hub.engine.failed_starts >= _HOPELESS_STARTS:
            hub.check()
        return JsonResponse({"status": "ok"})

    @app.get("/version")
    async def version() -> Response:
        return JsonResponse({"version": metadata.version("depthbatch")})

    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [{"id": name, **card} for name in names]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        name = name if name in names else name.rstrip("/")
        if (workload := service.model_alias(name)) is not None:
            find_workload(workload, service.access.workloads)
        return JsonResponse({"id": name, **card})

    @app.post(CHAT_ROUTE)
    @app.post(COMPLETION_ROUTE)
    async def answer(request: Request) -> Response:
        visit: Visit = request.state.visit
        await take_body(visit, request)
        format = await service.prepare(visit, request.headers.get("x-workload"))
        workload = find_workload(visit.workload, service.access.workloads)
        # A request that may time out in the queue keeps its headers back, to give a real 429.
        return Reply(format, hub.submit(visit, workload), bool(workload.queue_timeout_ms))

    @app.api_route("/v1/responses{_:path}", methods=["GET", "POST", "DELETE"])
    async def responses() -> Response:
        message = f"the Responses API is not implemented: use {CHAT_ROUTE}"
        raise RequestError(message, code="unsupported_route", status=404)

    @app.post("/v1/embeddings")
    async def embeddings() -> Response:
        message = "embeddings are not implemented: this server only generates text"
        raise RequestError(message, code="unsupported_route", status=404)

    add_token_routes(app, service)
    return app
