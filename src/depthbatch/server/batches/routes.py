"""`/v1/files` and `/v1/batches`. A key finds only its own, but an admin key finds every job."""

import asyncio
import contextlib
import io
from collections.abc import AsyncIterator, Callable

from fastapi import APIRouter, Request, Response
from starlette.responses import StreamingResponse

from depthbatch.server.batches.bodies import BatchQuery, FileQuery, NewBatch, NewFile
from depthbatch.server.batches.files import Json
from depthbatch.server.batches.jobs import Job, describe
from depthbatch.server.batches.manager import Manager
from depthbatch.server.batches.upload import Upload
from depthbatch.server.bodies import checked, parse_object, read_body
from depthbatch.server.wire import JsonResponse, page_of

_MAX_BODY_BYTES = 256 << 10
_PIECE_BYTES = 256 << 10


def make_routes(manager: Manager, model_for: Callable[[str], str]) -> APIRouter:
    routes = APIRouter(prefix="/v1")
    call, files, jobs = manager.disk.call, manager.files, manager.jobs

    @routes.post("/files")
    async def upload_file(request: Request) -> Response:
        upload = Upload(request)
        draft = await call(files.draft)
        try:
            await upload.receive(draft)
            new = checked(NewFile, upload.fields)
            seconds = new.expires_after.seconds if new.expires_after else None
            file = await call(files.upload, draft, _owner(request), upload.filename, seconds)
        finally:
            await call(draft.close)
        return JsonResponse(file)

    @routes.get("/files")
    async def list_files(request: Request) -> Response:
        query = checked(FileQuery, dict(request.query_params))
        wanted = query.after, query.limit + 1, query.purpose, query.order == "asc"
        return await _listing(await call(files.page, _owner(request), *wanted), query.limit)

    @routes.get("/files/{id}")
    async def get_file(request: Request, id: str) -> Response:
        return JsonResponse(await call(files.get, _owner(request), id))

    @routes.get("/files/{id}/content")
    async def download_file(request: Request, id: str) -> Response:
        file, size = await call(files.download, _owner(request), id)
        headers = {
            "content-length": str(size),
            "content-disposition": "attachment",  # an upload is never shown as a page of ours
            "x-content-type-options": "nosniff",
        }
        return StreamingResponse(_pieces(file), 200, headers, "application/octet-stream")

    @routes.delete("/files/{id}")
    async def delete_file(request: Request, id: str) -> Response:
        await call(files.delete, _owner(request), id)
        return JsonResponse({"id": id, "object": "file", "deleted": True})

    @routes.post("/batches")
    async def create_batch(request: Request) -> Response:
        new = checked(NewBatch, parse_object(await read_body(request, _MAX_BODY_BYTES)))
        job = await manager.create(_owner(request), model_for(new.endpoint), new)
        return JsonResponse(describe(job))

    @routes.get("/batches")
    async def list_batches(request: Request) -> Response:
        query = checked(BatchQuery, dict(request.query_params))
        page = await call(jobs.page, _job_owner(request), query.after, query.limit + 1)
        return await _listing([_shown(request, job) for job in page], query.limit)

    @routes.get("/batches/{id}")
    async def get_batch(request: Request, id: str) -> Response:
        return JsonResponse(_shown(request, await call(jobs.get, _job_owner(request), id)))

    @routes.post("/batches/{id}/cancel")
    async def cancel_batch(request: Request, id: str) -> Response:
        return JsonResponse(_shown(request, await manager.cancel(_job_owner(request), id)))

    return routes


def _owner(request: Request) -> str:
    return str(request.state.caller.name)


def _job_owner(request: Request) -> str | None:
    return None if request.state.caller.is_admin else _owner(request)


def _shown(request: Request, job: Job) -> Json:
    return describe(job) | ({"key": job["owner"]} if request.state.caller.is_admin else {})


async def _listing(items: list[Json], limit: int) -> Response:
    return await asyncio.to_thread(page_of, items, limit)


async def _pieces(file: io.BufferedReader) -> AsyncIterator[bytes]:
    with contextlib.closing(file):
        while piece := await asyncio.to_thread(file.read, _PIECE_BYTES):
            yield piece
