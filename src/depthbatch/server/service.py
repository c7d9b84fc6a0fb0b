"""A request's body becomes work for a model and then a reply, with or without HTTP."""

import asyncio
import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from starlette.responses import Response

from depthbatch.core.errors import RequestError
from depthbatch.core.options import EngineOptions
from depthbatch.core.requests import find_workload, required_tokens
from depthbatch.core.workloads import BACKGROUND
from depthbatch.frontend.choice import Choice
from depthbatch.frontend.conversation import Conversation
from depthbatch.frontend.encoding import Encoded, EncoderIntake
from depthbatch.server.access import Access
from depthbatch.server.dialects.base import Dialect, Query
from depthbatch.server.dialects.chat import ChatCompletions
from depthbatch.server.dialects.completions import Completions
from depthbatch.server.dialects.encoding import Embeddings, EncodingDialect, Rerank, Scores
from depthbatch.server.dialects.messages.reply import Messages
from depthbatch.server.dialects.responses.reply import Responses
from depthbatch.server.dispatcher import Dispatcher
from depthbatch.server.exchange import (
    CHAT_ROUTE,
    COMPLETION_ROUTE,
    EMBEDDINGS_ROUTE,
    ENCODING_ROUTES,
    MESSAGES_ROUTE,
    RERANK_ROUTES,
    RESPONSES_ROUTE,
    SCORE_ROUTE,
    Exchange,
    task_of,
)
from depthbatch.server.models import Models, ServedModel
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
_ENCODING_DIALECTS: dict[str, type[EncodingDialect]] = {
    EMBEDDINGS_ROUTE: Embeddings,
    SCORE_ROUTE: Scores,
    **dict.fromkeys(RERANK_ROUTES, Rerank),
}
_QUICK_TEXTS = 32
_QUICK_BYTES, _LARGE_BYTES = 8 << 10, 64 << 10
# Apart from the threads that tokenize, so that no prompt waits in line behind schemas.
_GRAMMAR_THREADS = ThreadPoolExecutor(8, "grammar")

Result = TypeVar("Result")


@dataclasses.dataclass
class Service:
    dispatcher: Dispatcher
    models: Models
    access: Access
    engine_options: EngineOptions

    def __post_init__(self) -> None:
        self._large_texts = asyncio.Semaphore(2)
        self._encoding_ids = itertools.count(-1, -1)  # choices have those from 0 up

    def room_to_tokenize(self, size: int) -> contextlib.AbstractAsyncContextManager[None]:
        """A text that the context does not limit may take over 200 MiB, so few go at once."""
        return self._large_texts if size > _LARGE_BYTES else contextlib.nullcontext()

    async def prepare(
        self, exchange: Exchange, requested_workload: str | None = None, forced: bool = False
    ) -> Dialect | EncodingDialect:
        """The body's `workload` wins over the one requested beside it, unless that is `forced`.

        A `forced` request is also outside the limit of its workload's queue.
        """
        prepare = (
            self._prepare_encoding if exchange.route in ENCODING_ROUTES else self._prepare_text
        )
        return await prepare(exchange, requested_workload, forced)

    def _choose_model(self, exchange: Exchange, name: str | None) -> tuple[ServedModel, str | None]:
        model, workload = self.models.named(name, task := task_of(exchange.route))
        exchange.model = model.name
        self.models.require(model, task)
        return model, workload

    def _choose_workload(self, exchange: Exchange, *named: str | None) -> str:
        first = next((name for name in named if name is not None), None)
        return self.access.choose_workload(exchange.caller, first)

    async def _prepare_encoding(
        self, exchange: Exchange, requested_workload: str | None, forced: bool
    ) -> EncodingDialect:
        read = functools.partial(_ENCODING_DIALECTS[exchange.route], exchange)
        dialect = await spare_the_loop(read, len(exchange.body))
        model, alias = self._choose_model(exchange, dialect.body.model)
        tier = BACKGROUND if dialect.body.service_tier == "flex" else None
        named = dialect.body.workload, requested_workload, tier, alias
        exchange.workload = (forced and requested_workload) or self._choose_workload(
            exchange, *named
        )
        find_workload(exchange.workload, self.access.workloads)
        id = next(self._encoding_ids)

        def work() -> Encoded:
            assert isinstance(model.intake, EncoderIntake)
            encoding = dialect.encoding(model.intake)
            request = encoding.request(id, model.index, exchange.workload, exchange.caller.name)
            return Encoded(request, encoding.read)

        async with self.room_to_tokenize(dialect.size):
            exchange.encoded = await spare_the_loop(work, dialect.size)
        return dialect

    async def _prepare_text(
        self, exchange: Exchange, requested_workload: str | None, forced: bool
    ) -> Dialect:
        size, intake, name = len(exchange.body), self.models.generator(), self.models.usual().name
        dialect = _DIALECTS[exchange.route](exchange, name, intake.tokenizer)
        query = await spare_the_loop(dialect.parse, size)
        exchange.streamed, (_, alias) = query.streamed, self._choose_model(exchange, query.model)
        named = query.params.workload, requested_workload, query.workload, alias
        exchange.workload = (forced and requested_workload) or self._choose_workload(
            exchange, *named
        )
        self._check_size(query, exchange.workload, is_bounded=not forced)

        def work() -> list[list[Choice]]:
            params = dataclasses.replace(query.params, workload=exchange.workload)
            prompts = [(prompt, params) for prompt in query.prompts]
            return intake.prepare(prompts, query.constraint, query.echo, exchange.caller.name)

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
        intake = self.models.generator()
        info, longest = intake.info, intake.tokenizer.longest_token or 1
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


async def whole_response(dialect: Dialect | EncodingDialect) -> Response:
    if isinstance(dialect, EncodingDialect):
        return await spare_the_loop(dialect.whole, dialect.exchange.prompt_count, _QUICK_TEXTS)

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
