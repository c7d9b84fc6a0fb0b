"""The tokenizer's routes, under the names that vLLM gave them."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response

from depthbatch.core.errors import RequestError
from depthbatch.core.requests import check_tokens
from depthbatch.frontend.intake import check_length
from depthbatch.server.bodies import Strict, parse_body, read_body
from depthbatch.server.dialects.chat import ChatFields
from depthbatch.server.service import Service
from depthbatch.server.wire import JsonResponse


class TokenizeBody(ChatFields):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Strict):
    model: str | None = None
    tokens: list[Any]


def add_token_routes(app: FastAPI, service: Service) -> None:
    intake, tokenizer = service.intake, service.intake.tokenizer

    def tokenize(data: bytes) -> Response:
        body, _ = parse_body(data, TokenizeBody)
        service.model_alias(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("send either prompt or messages", "prompt")
        if body.prompt is None:
            prompt = intake.writer.write(body.conversation())
            check_length("messages", len(prompt.text))
            tokens = prompt.tokens(bool(body.add_special_tokens))
        else:
            check_length("prompt", len(body.prompt))
            tokens = tokenizer.encode(body.prompt, body.add_special_tokens is not False, "prompt")
        return JsonResponse(
            {"count": len(tokens), "max_model_len": intake.info.context, "tokens": tokens}
        )

    def detokenize(data: bytes) -> Response:
        body, _ = parse_body(data, DetokenizeBody)
        service.model_alias(body.model)
        check_length("tokens", len(body.tokens), "entries")
        check_tokens("tokens", body.tokens, intake.info)
        return JsonResponse({"prompt": tokenizer.decode(body.tokens)})

    @app.post("/tokenize")
    @app.post("/detokenize")
    async def convert(request: Request) -> Response:
        work = tokenize if request.scope["path"] == "/tokenize" else detokenize
        data = await read_body(request)
        async with service.room_to_tokenize(len(data)):
            return await asyncio.to_thread(work, data)

    @app.get("/tokenizer_info")
    async def info() -> Response:
        tokens: dict[str, Any] = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
        tokens |= intake.template.special_tokens
        return JsonResponse(tokens | {"chat_template": intake.template.source})
