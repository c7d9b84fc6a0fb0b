"""A completion request's body becomes choices and then a reply, with or without HTTP."""

import asyncio
import contextlib
import dataclasses
import reprlib
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.responses import Response

from depthbatch.core.errors import RequestError
from depthbatch.core.options import EngineOptions
from depthbatch.core.requests import find_workload, required_tokens
from depthbatch.frontend.choice import Choice
from depthbatch.frontend.conversation import Conversation
from depthbatch.frontend.intake import Intake
from depthbatch.server.access import Access
from depthbatch.server.dialects.base import Dialect, Query
from depthbatch.server.dialects.chat import ChatCompletions
from depthbatch.server.dialects.completions import Completions
from depthbatch.server.dialects.messages.reply import Messages
from depthbatch.server.dialects.responses.reply import Responses
from depthbatch.server.dispatcher import Dispatcher
from depthbatch.server.exchange import (
    CHAT_ROUTE,
    COMPLETION_ROUTE,
    MESSAGES_ROUTE,
    RESPONSES_ROUTE,
    Exchange,
)
from depthbatch.server.queues import check_sequence_count
from depthbatch.server.wire import error_response

MAX_SEQUENCES = 1024  # prompts times n, in one request
MAX_LOGPROBS = 1_000_000  # in one reply of several choices
_DIALECTS: dict[str, type[Dialect]] = {
    CHAT_ROUTE: ChatCompletions,
    COMPLETION_ROUTE: Completions,
    RESPONSES_ROUTE: Responses,
    MESSAGES_ROUTE: Messages,
}
_QUICK_BYTES, _LARGE_BYTES = 8 << 10, 64 << 10
# Apart from the threads that tokenize, so that no prompt waits in line behind schemas.
_GRAMMAR_THREADS = ThreadPoolExecutor(8, "grammar")

Result = TypeVar("Result")


@dataclasses.dataclass
class Service:
    dispatcher: Dispatcher
    intake: Intake
    access: Access
    model_name: str
    engine_options: EngineOptions
    other_names: Sequence[str] = ()  # that the model answers to

    def __post_init__(self) -> None:
        self._large_texts = asyncio.Semaphore(2)

    def room_to_tokenize(self, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        """A text that the context does not limit may take over 200 MiB, so few go at once."""
        return self._large_texts if size > _LARGE_BYTES else contextlib.nullcontext()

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
        self, exchange: Exchange, requested_workload: str | None = None, forced: bool = False
    ) -> Dialect:
        """The body's `workload` wins over the one requested beside it, unless that is `forced`.

        A `forced` request is also outside the limit of its workload's queue.
        """
        size = len(exchange.body)
        dialect = _DIALECTS[exchange.route](exchange, self.model_name, self.intake.tokenizer)
        query = await spare_the_loop(dialect.parse, size)
        exchange.streamed, alias = query.streamed, self.model_alias(query.model)
        if forced and requested_workload:
            exchange.workload = requested_workload
        else:
            named = (query.params.workload, requested_workload, query.workload, alias)
            first = next((name for name in named if name is not None), None)
            exchange.workload = self.access.choose_workload(exchange.caller, first)
        self._check_size(query, exchange.workload, is_bounded=not forced)

        def work() -> list[list[Choice]]:
            params = dataclasses.replace(query.params, workload=exchange.workload)
            prompts = [(prompt, params) for prompt in query.prompts]
            return self.intake.prepare(prompts, query.constraint, query.echo, exchange.caller.name)

        has_tools = isinstance(query.prompts[0], Conversation) and query.prompts[0].tools
        async with self.room_to_tokenize(size if query.params.truncate_prompt_tokens else 0):
            if query.constraint or has_tools:
                exchange.prompts = await asyncio.wrap_future(_GRAMMAR_THREADS.submit(work))
            else:
                exchange.prompts = await spare_the_loop(work, size * len(query.prompts))
        requests = [prompt[0].request for prompt in exchange.prompts]
        prompt_tokens = sum(len(request.prompt) for request in requests)
        _check_logprob_count(query, prompt_tokens, sum(request.max_tokens for request in requests))
        return dialect

    async def complete(self, exchange: Exchange, workload: str) -> tuple[int, bytes]:
        """A whole reply with no HTTP, outside the queue's limit. Cancel the task to abort it."""
        try:
            dialect = await self.prepare(exchange, workload, forced=True)
            async for _ in self.dispatcher.submit(exchange, bound=None):
                pass
            response = await whole_response(dialect)
        except Exception as error:
            exchange.error, response = error, error_response(error, exchange.route)
        finally:
            self.dispatcher.end(exchange)
        return response.status_code, bytes(response.body)

    def _check_size(self, query: Query, workload: str, is_bounded: bool) -> None:
        """All that can be refused before any prompt is tokenized."""
        params, count = query.params, len(query.prompts) * (query.params.n or 1)
        if not 0 < count <= MAX_SEQUENCES:
            message = f"prompts times n must be 1 to {MAX_SEQUENCES}, not {count}"
            raise RequestError(message, "prompt")
        # The fewest tokens that there can be. A reply too long for the context has its own error.
        info, longest = self.intake.info, self.intake.tokenizer.longest_token or 1
        lengths = [
            len(prompt) // longest if isinstance(prompt, str) else len(prompt)
            for prompt in query.prompts
            if isinstance(prompt, str | list) and not params.truncate_prompt_tokens
        ]
        if (reply_tokens := required_tokens(params, info)) < info.context:
            _check_logprob_count(query, sum(lengths), reply_tokens * len(query.prompts))
        if is_bounded:
            bound = find_workload(workload, self.access.workloads)
            check_sequence_count(count, workload, bound, self.engine_options.max_num_seqs)


async def whole_response(dialect: Dialect) -> Response:
    def write() -> Response:
        return dialect.whole(dialect.exchange.read())

    if dialect.exchange.choices[0].request.sampling.logprobs is None:
        return write()
    return await asyncio.to_thread(write)  # tens of megabytes


async def spare_the_loop(
    work: Callable[[], Result], size: int, quick: int = _QUICK_BYTES
) -> Result:
    """Large work goes to a thread, so that streams keep moving."""
    return work() if size <= quick else await asyncio.to_thread(work)


def _check_logprob_count(query: Query, prompt_tokens: int, reply_tokens: int) -> None:
    """The counts are of one choice of every prompt."""
    n, alternatives = query.params.n or 1, query.params.logprobs
    count, what, param = prompt_tokens if query.echo else 0, "prompt tokens", "echo"
    if alternatives is not None:
        count = (1 + alternatives) * (count + reply_tokens)
        what = param = "logprobs"
    if n * len(query.prompts) > 1 and n * count > MAX_LOGPROBS:
        raise RequestError(
            f"these choices could return {n * count:,} {what} or more, and the limit is"
            f" {MAX_LOGPROBS:,}: ask for less, or send several requests",
            param,
        )
