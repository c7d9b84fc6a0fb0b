"""The tokenizer's routes, under the names that vLLM gave them."""

import asyncio
import contextlib
from typing import Any

from fastapi import FastAPI, Request, Response

from depthbatch.engine.requests import check_tokens
from depthbatch.errors import RequestError
from depthbatch.server.bodies import DetokenizeBody, TokenizeBody, parse_body, read_body
from depthbatch.server.service import Service
from depthbatch.server.wire import JsonResponse
from depthbatch.text.tools import read_tools

MAX_LENGTH = 1_000_000  # characters to tokenize, or tokens to detokenize
_LARGE_BYTES = 64 << 10


def add_token_routes(app: FastAPI, service: Service) -> None:
    intake, tokenizer = service.intake, service.intake.tokenizer
    large = asyncio.Semaphore(2)  # each may take over 200 MiB, and a thread that prompts need

    def tokenize(data: bytes) -> Response:
        body = parse_body(data, TokenizeBody)
        service.model_alias(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("send either prompt or messages", "prompt")
        if body.prompt is None:
            tools = read_tools(body.tools, None, None)
            chat = intake.render(body.messages, body.chat_template_kwargs, tools)
            _check_length("messages", len(chat.text), "characters")
            tokens = chat.tokens(bool(body.add_special_tokens))
        else:
            _check_length("prompt", len(body.prompt), "characters")
            tokens = tokenizer.encode(body.prompt, body.add_special_tokens is not False, "prompt")
        return JsonResponse(
            {"count": len(tokens), "max_model_len": intake.info.context, "tokens": tokens}
        )

    def detokenize(data: bytes) -> Response:
        body = parse_body(data, DetokenizeBody)
        service.model_alias(body.model)
        _check_length("tokens", len(body.tokens), "entries")
        check_tokens("tokens", body.tokens, intake.info)
        return JsonResponse({"prompt": tokenizer.decode(body.tokens)})

    @app.post("/tokenize")
    @app.post("/detokenize")
    async def convert(request: Request) -> Response:
        work = tokenize if request.scope["path"] == "/tokenize" else detokenize
        data = await read_body(request)
        async with large if len(data) > _LARGE_BYTES else contextlib.nullcontext():
            return await asyncio.to_thread(work, data)

    @app.get("/tokenizer_info")
    async def info() -> Response:
        tokens: dict[str, Any] = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
        tokens |= intake.template.special_tokens
        return JsonResponse(tokens | {"chat_template": intake.template.source})


def _check_length(param: str, length: int, unit: str) -> None:
    if length > MAX_LENGTH:
        raise RequestError(f"{param} has {length:,} {unit}, and the limit is {MAX_LENGTH:,}", param)
