"""The tokenizer's routes, under the names that vLLM, OpenAI and Anthropic gave them."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response

from depthbatch.core.errors import RequestError
from depthbatch.core.requests import check_tokens
from depthbatch.frontend.conversation import Conversation
from depthbatch.frontend.intake import check_length
from depthbatch.server.bodies import Strict, parse_body, parse_fields, read_body
from depthbatch.server.dialects.base import Query
from depthbatch.server.dialects.chat import ChatFields
from depthbatch.server.dialects.messages.request import read_messages_request
from depthbatch.server.dialects.responses.request import ResponsesRequest
from depthbatch.server.exchange import MESSAGES_COUNT_ROUTE, RESPONSES_COUNT_ROUTE
from depthbatch.server.models import ServedModel
from depthbatch.server.service import Service
from depthbatch.server.wire import Json, JsonResponse


class TokenizeBody(ChatFields):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool | None = None


class DetokenizeBody(Strict):
    model: str | None = None
    tokens: list[Any]


def add_token_routes(app: FastAPI, service: Service) -> None:
    models = service.models

    def chat_tokens(
        model: ServedModel, conversation: Conversation, add_special_tokens: bool = False
    ) -> list[int]:
        models.require(model, "generate")
        prompt = models.generator().writer.write(conversation)
        check_length("messages", len(prompt.text))
        return prompt.tokens(add_special_tokens)

    def count(read: Callable[[Json], Query], kind: Json, data: bytes) -> Response:
        query = read(parse_fields(data))
        model, _ = models.named(query.model)
        [conversation] = query.prompts
        assert isinstance(conversation, Conversation)
        return JsonResponse(kind | {"input_tokens": len(chat_tokens(model, conversation))})

    def tokenize(data: bytes) -> Response:
        body, _ = parse_body(data, TokenizeBody)
        model, _ = models.named(body.model)
        if (body.prompt is None) == (body.messages is None):
            raise RequestError("send either prompt or messages", "prompt")
        if body.prompt is None:
            tokens = chat_tokens(model, body.conversation(), bool(body.add_special_tokens))
        else:
            check_length("prompt", len(body.prompt))
            special = body.add_special_tokens is not False
            tokens = model.tokenizer.encode(body.prompt, special, "prompt")
        return JsonResponse(
            {"count": len(tokens), "max_model_len": model.intake.info.context, "tokens": tokens}
        )

    def detokenize(data: bytes) -> Response:
        body, _ = parse_body(data, DetokenizeBody)
        model, _ = models.named(body.model)
        check_length("tokens", len(body.tokens), "entries")
        check_tokens("tokens", body.tokens, model.intake.info)
        return JsonResponse({"prompt": model.tokenizer.decode(body.tokens)})

    works: dict[str, Callable[[bytes], Response]] = {
        "/tokenize": tokenize,
        "/detokenize": detokenize,
        MESSAGES_COUNT_ROUTE: partial(count, read_messages_request, {}),
        RESPONSES_COUNT_ROUTE: partial(
            count,
            lambda fields: ResponsesRequest(fields).query,
            {"object": "response.input_tokens"},
        ),
    }

    async def convert(request: Request) -> Response:
        data = await read_body(request)
        async with service.room_to_tokenize(len(data)):
            return await asyncio.to_thread(works[request.scope["path"]], data)

    for route in works:
        app.post(route)(convert)

    @app.get("/tokenizer_info")
    async def info() -> Response:
        tokens: dict[str, Any] = dict.fromkeys(("bos_token", "eos_token", "pad_token"))
        template = models.usual().template
        tokens |= template.special_tokens
        return JsonResponse(tokens | {"chat_template": template.source})
