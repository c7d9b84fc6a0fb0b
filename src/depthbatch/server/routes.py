"""The routes."""

import asyncio
import dataclasses
import reprlib
import time
from collections.abc import Callable
from typing import TypeVar

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from depthbatch.errors import EngineError, RequestError
from depthbatch.intake import Intake, split_prompts
from depthbatch.params import SamplingParams
from depthbatch.server.bodies import AnyBody, ChatBody, CompletionBody, parse_body
from depthbatch.server.formats import ChatFormat, CompletionFormat, Format
from depthbatch.server.hub import Hub
from depthbatch.server.reply import Reply
from depthbatch.server.wire import JsonResponse, error_response
from depthbatch.text.choice import Choice

MAX_BODY_BYTES = 16 << 20
MAX_SEQUENCES = 1024  # prompts times n, in one request
MAX_LOGPROBS = 1_000_000  # in one reply of several choices
_QUICK_BYTES = 8 << 10

Result = TypeVar("Result")


def make_app(hub: Hub, intake: Intake, model_name: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    card = {
        "id": model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "depthbatch",
        "max_model_len": intake.info.context,
    }

    async def refuse(_: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (RequestError, EngineError, HTTPException, Exception):
        app.add_exception_handler(kind, refuse)

    def check_model(name: str | None) -> None:
        if name and name != model_name:
            message = f"there is no model {reprlib.repr(name)}; this server has {model_name!r}"
            raise RequestError(message, "model", "model_not_found", 404)

    @app.get("/health")
    async def health() -> Response:
        hub.check()
        return JsonResponse({"status": "ok", **dataclasses.asdict(hub.engine.load)})

    @app.get("/v1/models")
    async def models() -> Response:
        return JsonResponse({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        check_model(name)
        return JsonResponse(card)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        def prepare(body: ChatBody, params: SamplingParams) -> list[list[Choice]]:
            return [intake.chat(body.messages, params, body.chat_template_kwargs)]

        return await answer(request, ChatBody, prepare, ChatFormat)

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        def prepare(body: CompletionBody, params: SamplingParams) -> list[list[Choice]]:
            prompts, n = split_prompts(body.prompt), params.n or 1
            if not 0 < len(prompts) * n <= MAX_SEQUENCES:
                message = f"prompts times n must be 1 to {MAX_SEQUENCES}, not {len(prompts) * n}"
                raise RequestError(message, "prompt")
            return [intake.completion(prompt, params, i * n) for i, prompt in enumerate(prompts)]

        return await answer(request, CompletionBody, prepare, CompletionFormat)

    async def answer(
        request: Request,
        kind: type[AnyBody],
        prepare: Callable[[AnyBody, SamplingParams], list[list[Choice]]],
        format: type[Format],
    ) -> Response:
        data = await _read_body(request)

        def parse() -> tuple[AnyBody, SamplingParams]:
            body = parse_body(data, kind)
            check_model(body.model)
            return body, body.sampling()

        body, params = await _do(parse, len(data))
        prompts = await _do(lambda: prepare(body, params), len(data) * body.prompt_count)
        _check_logprob_count([choice for prompt in prompts for choice in prompt])
        hub.check()
        state, with_ids = request.state, bool(body.return_token_ids)
        shape = format(
            state.request_id, model_name, state.began, prompts, intake.tokenizer, with_ids
        )
        return Reply(hub, shape, body)

    return app


async def _do(work: Callable[[], Result], size: int) -> Result:
    """Large work goes to a thread, so that streams keep moving."""
    return work() if size <= _QUICK_BYTES else await asyncio.to_thread(work)


def _check_logprob_count(choices: list[Choice]) -> None:
    alternatives = choices[0].request.sampling.logprobs
    if alternatives is not None and len(choices) > 1:
        count = (1 + alternatives) * sum(choice.request.max_tokens for choice in choices)
        if count > MAX_LOGPROBS:
            raise RequestError(
                f"these choices could return {count:,} logprobs, and the limit is"
                f" {MAX_LOGPROBS:,}: lower max_tokens, or send several requests",
                "logprobs",
            )


async def _read_body(request: Request) -> bytes:
    too_large = RequestError(f"the body is over the limit of {MAX_BODY_BYTES:,} bytes", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async for piece in request.stream():
            data += piece
            if len(data) > MAX_BODY_BYTES:
                raise too_large
    except ClientDisconnect:
        raise RequestError("the client left before it had sent the body") from None
    return bytes(data)
