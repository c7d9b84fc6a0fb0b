"""One request to a model, from its first byte to its last, whatever becomes of it."""

import functools
import re
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from depthbatch.core.arrays import Floats
from depthbatch.core.encoding import EncodeRequest, Task
from depthbatch.core.errors import RequestError
from depthbatch.core.protocol import Request
from depthbatch.core.timings import Timings
from depthbatch.frontend.choice import Choice, joint_timings
from depthbatch.frontend.encoding import Encoded
from depthbatch.frontend.events import Update, Usage
from depthbatch.server.access import Caller

CHAT_ROUTE, COMPLETION_ROUTE = "/v1/chat/completions", "/v1/completions"
RESPONSES_ROUTE, MESSAGES_ROUTE = "/v1/responses", "/v1/messages"
GENERATING_ROUTES = CHAT_ROUTE, COMPLETION_ROUTE, RESPONSES_ROUTE, MESSAGES_ROUTE
EMBEDDINGS_ROUTE, SCORE_ROUTE = "/v1/embeddings", "/v1/score"
RERANK_ROUTES = "/v1/rerank", "/v2/rerank"
ENCODING_ROUTES = EMBEDDINGS_ROUTE, SCORE_ROUTE, *RERANK_ROUTES
MODEL_ROUTES = *GENERATING_ROUTES, *ENCODING_ROUTES
RESPONSES_COUNT_ROUTE = f"{RESPONSES_ROUTE}/input_tokens"
MESSAGES_COUNT_ROUTE = f"{MESSAGES_ROUTE}/count_tokens"
CANCELLED = "request_cancelled"

# Clients of these routes rely on an id's prefix and on its being unique, so only we choose one.
_ID_PREFIXES = {RESPONSES_ROUTE: "resp_", MESSAGES_ROUTE: "msg_"}
_CACHE_SALT = re.compile(r'("cache_salt"\s*:\s*)"(?:[^"\\]|\\.)*"?')


def task_of(route: str) -> Task:
    if route not in ENCODING_ROUTES:
        return "generate"
    return "embed" if route == EMBEDDINGS_ROUTE else "score"


def new_request_id(route: str = "") -> str:
    return _ID_PREFIXES.get(route, "req-") + uuid.uuid4().hex


def is_reply_id(request_id: str, route: str) -> bool:
    """Whether it has the form that is kept for the route's replies."""
    return route in _ID_PREFIXES and request_id.startswith(_ID_PREFIXES[route])


@dataclass(eq=False)
class Exchange:
    id: str
    route: str
    caller: Caller
    began: float = field(default_factory=time.monotonic)
    body: bytes = b""
    model: str = ""  # empty if it was refused before one was chosen
    workload: str = ""  # likewise
    streamed: bool = False
    prompts: Sequence[Sequence[Choice]] = ()
    encoded: Encoded | None = None  # in place of prompts
    error: Exception | None = None
    client_seconds: float = 0.0  # waiting for the client to send its body or read the reply
    timings: Timings | None = None  # as sent
    ended: float | None = None
    trace_headers: Mapping[str, str] = field(default_factory=dict)
    outlives_reply: bool = False  # as a background response does
    cancellation: RequestError | None = None
    on_cancel: Callable[[RequestError], None] | None = None  # set by whatever runs it

    @property
    def choices(self) -> list[Choice]:
        return [choice for prompt in self.prompts for choice in prompt]

    @property
    def requests(self) -> Sequence[Request | EncodeRequest]:
        return [self.encoded.request] if self.encoded else [c.request for c in self.choices]

    @property
    def prompt_count(self) -> int:
        return len(self.encoded.request.lengths if self.encoded else self.prompts)

    @property
    def prompt_tokens(self) -> int:
        if self.encoded:
            return len(self.encoded.request.tokens)
        return sum(len(prompt[0].request.prompt) for prompt in self.prompts)

    @property
    def tokens(self) -> int:
        """Of its prompts, and of its replies so far."""
        return self.prompt_tokens + sum(choice.token_count for choice in self.choices)

    @functools.cached_property
    def arrived(self) -> float:
        """`began`, as Unix time."""
        return round(time.time() - (time.monotonic() - self.began), 6)

    @functools.cached_property
    def reply_id(self) -> str:
        is_callers = self.route in _ID_PREFIXES and not is_reply_id(self.id, self.route)
        return new_request_id(self.route) if is_callers else self.id

    def cancel(self, error: RequestError) -> None:
        self.cancellation = error
        if self.on_cancel:
            self.on_cancel(error)

    def end(self) -> None:
        self.ended = time.monotonic()
        self.on_cancel = None  # it may refer back to this, and so keep the body in memory

    def read(self) -> Update:
        """Raises if a choice has failed."""
        choices = self.choices
        for choice in choices:
            if failure := choice.failure:
                raise failure
        usage = Usage(
            prompt_tokens=self.prompt_tokens,
            cached_tokens=sum(prompt[0].cached_tokens for prompt in self.prompts),
            completion_tokens=sum(choice.token_count for choice in choices),
            reasoning_tokens=sum(choice.reasoning_tokens for choice in choices),
        )
        if all(choice.finished for choice in choices):
            self.timings = joint_timings(choices, self.began, time.monotonic())
        events = {index: choice.read() for index, choice in enumerate(choices) if choice.has_news}
        return Update(events, usage, self.timings)

    def read_encoded(self) -> Floats:
        """Its vectors or its scores, once it has finished."""
        assert self.encoded and self.encoded.finished
        finished = self.encoded.finished
        if finished.pooled is None:
            raise RequestError(str(finished.error), code="result_not_finite", status=500)
        self.timings = self.encoded.timings(time.monotonic() - self.began)
        return self.encoded.read(finished.pooled)

    def body_for_log(self, size: int) -> str:
        """Its first `size` bytes, without the secret that it may hold."""
        return _CACHE_SALT.sub(r'\1"..."', self.body[:size].decode(errors="replace"))
