"""The routes that read, cancel and delete stored responses."""

import asyncio
import json
from typing import Literal

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, Field

from depthbatch.core.errors import RequestError
from depthbatch.server.bodies import checked
from depthbatch.server.exchange import RESPONSES_ROUTE
from depthbatch.server.responses.background import as_it_stands, event_stream, split_events
from depthbatch.server.responses.history import UNFINISHED, History, not_found
from depthbatch.server.responses.keeper import Runs
from depthbatch.server.responses.store import Part
from depthbatch.server.wire import Json, JsonResponse, page_of


class GetQuery(BaseModel):
    stream: bool = False
    starting_after: int = Field(-1, ge=-1)


class ItemQuery(BaseModel):
    after: str | None = None
    limit: int = Field(20, ge=1, le=100)
    order: Literal["asc", "desc"] = "desc"


def make_routes(history: History, runs: Runs) -> APIRouter:
    # With the prefix, no id can be mistaken for a route such as `input_tokens`.
    routes = APIRouter(prefix=f"{RESPONSES_ROUTE}/resp_{{suffix}}")

    def named(request: Request) -> tuple[str, str]:
        return request.state.caller.name, f"resp_{request.path_params['suffix']}"

    async def stored(request: Request, part: Part) -> bytes:
        owner, id = named(request)
        if (data := await history.disk.call(history.store.get, owner, id, part)) is None:
            raise RequestError(not_found(id), "response_id", "response_not_found", 404)
        return data

    async def ended(request: Request) -> Json:
        """Cancels it if it runs."""
        if run := runs.get(named(request)):
            run.cancelled.set()
            await run.ended.wait()
        return await asyncio.to_thread(as_it_stands, await stored(request, "response"))

    @routes.get("")
    async def get(request: Request) -> Response:
        query, run = checked(GetQuery, request.query_params), runs.get(named(request))
        start = query.starting_after + 1
        if not query.stream:
            if run and run.response["status"] in UNFINISHED:
                return JsonResponse(run.response)
            if run:
                await run.ended.wait()
            data = await stored(request, "response")
            return await asyncio.to_thread(lambda: JsonResponse(as_it_stands(data)))
        if run:
            return event_stream(run.follow(start))
        if not (events := await stored(request, "events")):
            message = "its events were not kept: that needs background and stream to be true"
            raise RequestError(message, "stream")
        return event_stream([b"".join(split_events(events)[start:])])

    @routes.delete("")
    async def delete(request: Request) -> Response:
        id = (await ended(request))["id"]
        await history.disk.call(history.store.delete, *named(request))
        return JsonResponse({"id": id, "object": "response", "deleted": True})

    @routes.post("/cancel")
    async def cancel(request: Request) -> Response:
        if not (response := await ended(request))["background"]:
            raise RequestError("only a background response can be cancelled", "response_id")
        return await asyncio.to_thread(JsonResponse, response)

    @routes.get("/input_items")
    async def list_items(request: Request) -> Response:
        query = checked(ItemQuery, request.query_params)
        return await asyncio.to_thread(_page, await stored(request, "input"), query)

    return routes


def _page(stored: bytes, query: ItemQuery) -> Response:
    # A field that nothing reads may have held NaN, which we cannot send.
    items = json.loads(stored, parse_constant=lambda _: None)[:: 1 if query.order == "asc" else -1]
    ids = [item["id"] for item in items]
    if query.after and query.after not in ids:
        raise RequestError("after is not the id of one of this response's input items", "after")
    return page_of(items[ids.index(query.after) + 1 :] if query.after else items, query.limit)
