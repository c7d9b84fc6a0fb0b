"""A completion request's body becomes choices and then a reply, with or without HTTP."""

import asyncio
import dataclasses
import reprlib
from collections.abc import Callable
from typing import TypeVar

from depthbatch.errors import RequestError
from depthbatch.intake import Intake, split_prompts
from depthbatch.options import EngineOptions
from depthbatch.params import SamplingParams
from depthbatch.server.access import Access
from depthbatch.server.bodies import Body, ChatBody, CompletionBody, parse_body
from depthbatch.server.formats import ChatFormat, CompletionFormat, Format
from depthbatch.server.hub import Hub
from depthbatch.server.visit import CHAT_ROUTE, Visit
from depthbatch.server.wire import JsonResponse, error_response
from depthbatch.text.choice import Choice
from depthbatch.workloads import BACKGROUND

MAX_SEQUENCES = 1024  # prompts times n, in one request
MAX_LOGPROBS = 1_000_000  # in one reply of several choices
_QUICK_BYTES = 8 << 10

Result = TypeVar("Result")


@dataclasses.dataclass
class Service:
    hub: Hub
    intake: Intake
    access: Access
    model_name: str
    engine_options: EngineOptions

    def model_alias(self, name: str | None) -> str | None:
        """Check a model's name, and give the workload that follows it after a colon."""
        if not name or name == self.model_name:
            return None
        model, _, workload = name.rpartition(":")
        if model != self.model_name:
            message = f"there is no model {reprlib.repr(name)}; this server has {self.model_name!r}"
            raise RequestError(message, "model", "model_not_found", 404)
        return workload

    async def prepare(
        self, visit: Visit, requested_workload: str | None = None, forced: bool = False
    ) -> Format:
        """The body's `workload` wins over the one requested beside it, unless that is `forced`."""
        is_chat = visit.route == CHAT_ROUTE

        def parse() -> tuple[Body, SamplingParams]:
            body = parse_body(visit.body, ChatBody if is_chat else CompletionBody)
            return body, body.sampling()

        body, params = await _do(parse, len(visit.body))
        visit.streamed = bool(body.stream)
        alias, tier = (
            self.model_alias(body.model),
            BACKGROUND if body.service_tier == "flex" else None,
        )
        if forced and requested_workload:
            visit.workload = requested_workload
        else:
            named = (params.workload, requested_workload, tier, alias)
            first = next((name for name in named if name is not None), None)
            visit.workload = self.access.choose_workload(visit.caller, first)
        params = dataclasses.replace(params, workload=visit.workload)
        size = len(visit.body) * body.prompt_count
        visit.prompts = await _do(lambda: self._prompts(body, params), size)
        _check_logprob_count(visit.choices)
        for choice in visit.choices:
            choice.request = dataclasses.replace(choice.request, owner=visit.caller.name)
        format = ChatFormat if is_chat else CompletionFormat
        return format(visit, body, self.model_name, self.intake.tokenizer)

    async def complete(self, visit: Visit, workload: str) -> tuple[int, bytes]:
        """A whole reply with no HTTP, outside the queue's limit. Cancel the task to abort it."""
        try:
            format = await self.prepare(visit, workload, forced=True)
            async for _ in self.hub.submit(visit, bound=None):
                pass
            response = await whole_response(format)
        except Exception as error:
            visit.error, response = error, error_response(error)
        finally:
            self.hub.end(visit)
        return response.status_code, bytes(response.body)

    def _prompts(self, body: Body, params: SamplingParams) -> list[list[Choice]]:
        if isinstance(body, ChatBody):
            return [self.intake.chat(body.messages, params, body.chat_template_kwargs)]
        assert isinstance(body, CompletionBody)
        prompts, n = split_prompts(body.prompt), params.n or 1
        if not 0 < len(prompts) * n <= MAX_SEQUENCES:
            message = f"prompts times n must be 1 to {MAX_SEQUENCES}, not {len(prompts) * n}"
            raise RequestError(message, "prompt")
        return [self.intake.completion(prompt, params, i * n) for i, prompt in enumerate(prompts)]


async def whole_response(format: Format) -> JsonResponse:
    if format.choices[0].request.sampling.logprobs is None:
        return JsonResponse(format.whole())
    return await asyncio.to_thread(lambda: JsonResponse(format.whole()))  # tens of megabytes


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
