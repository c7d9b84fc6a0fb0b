"""A completion request's body becomes choices and then a reply, with or without HTTP."""

import asyncio
import dataclasses
import functools
import reprlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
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
from depthbatch.text.grammar import read_response_format
from depthbatch.text.tools import read_tools
from depthbatch.workloads import BACKGROUND

MAX_SEQUENCES = 1024  # prompts times n, in one request
MAX_LOGPROBS = 1_000_000  # in one reply of several choices
_QUICK_BYTES = 8 << 10
# Apart from the threads that tokenize, so that no prompt waits in line behind schemas.
_GRAMMAR_THREADS = ThreadPoolExecutor(8, "grammar")

Result = TypeVar("Result")


@dataclasses.dataclass
class Service:
    hub: Hub
    intake: Intake
    access: Access
    model_name: str
    engine_options: EngineOptions
    other_names: Sequence[str] = ()  # that the model answers to

    def model_alias(self, name: str | None) -> str | None:
        """Check a model's name, and give the workload that follows it after a colon."""
        names = self.model_name, *self.other_names
        if not name or name in names:
            return None
        model, _, workload = name.rpartition(":")
        if model not in names:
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

        body, params = await spare_the_loop(parse, len(visit.body))
        visit.streamed = bool(body.stream)
        alias = self.model_alias(body.model)
        if forced and requested_workload:
            visit.workload = requested_workload
        else:
            tier = BACKGROUND if body.service_tier == "flex" else None
            named = (params.workload, requested_workload, tier, alias)
            first = next((name for name in named if name is not None), None)
            visit.workload = self.access.choose_workload(visit.caller, first)
        params = dataclasses.replace(params, workload=visit.workload)
        work = functools.partial(self._prompts, body, params)
        if body.may_need_a_grammar:
            visit.prompts = await asyncio.wrap_future(_GRAMMAR_THREADS.submit(work))
        else:
            visit.prompts = await spare_the_loop(work, len(visit.body) * body.prompt_count)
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
        schema = read_response_format(body.response_format)
        if isinstance(body, ChatBody):
            tools = read_tools(body.tools, body.tool_choice, body.parallel_tool_calls)
            variables = body.chat_template_kwargs
            return [self.intake.chat(body.messages, params, variables, schema, tools)]
        assert isinstance(body, CompletionBody)
        prompts, n = split_prompts(body.prompt), params.n or 1
        if not 0 < len(prompts) * n <= MAX_SEQUENCES:
            message = f"prompts times n must be 1 to {MAX_SEQUENCES}, not {len(prompts) * n}"
            raise RequestError(message, "prompt")
        grammar = self.intake.grammar(schema)
        return [
            self.intake.completion(prompt, params, index * n, grammar, body.echo_mode)
            for index, prompt in enumerate(prompts)
        ]


async def whole_response(format: Format) -> JsonResponse:
    if format.choices[0].request.sampling.logprobs is None:
        return JsonResponse(format.whole())
    return await asyncio.to_thread(lambda: JsonResponse(format.whole()))  # tens of megabytes


async def spare_the_loop(
    work: Callable[[], Result], size: int, quick: int = _QUICK_BYTES
) -> Result:
    """Large work goes to a thread, so that streams keep moving."""
    return work() if size <= quick else await asyncio.to_thread(work)


def _check_logprob_count(choices: list[Choice]) -> None:
    alternatives = choices[0].request.sampling.logprobs
    count = sum(len(choice.request.prompt) for choice in choices if choice.echo)
    what, param = "prompt tokens", "echo"
    if alternatives is not None:
        count = (1 + alternatives) * (count + sum(c.request.max_tokens for c in choices))
        what = param = "logprobs"
    if len(choices) > 1 and count > MAX_LOGPROBS:
        raise RequestError(
            f"these choices could return {count:,} {what}, and the limit is"
            f" {MAX_LOGPROBS:,}: ask for less, or send several requests",
            param,
        )
