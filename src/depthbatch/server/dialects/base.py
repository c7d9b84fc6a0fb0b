"""What a dialect is."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from starlette.responses import Response

from depthbatch.core.params import SamplingParams
from depthbatch.frontend.constraints import Constraint
from depthbatch.frontend.events import Update
from depthbatch.frontend.intake import EchoMode, Prompt
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.server.exchange import Exchange
from depthbatch.server.wire import error_response


@dataclass(frozen=True)
class Query:
    """What a body asks for, whichever dialect it came in."""

    prompts: Sequence[Prompt]
    params: SamplingParams
    constraint: Constraint | None = None
    echo: EchoMode = None
    model: str | None = None
    workload: str | None = None  # that its service tier stands for
    streamed: bool = False


@dataclass
class Dialect(ABC):
    """An instance serves one request, so it may keep what `parse` read and `stream` has sent."""

    exchange: Exchange
    model: str
    tokenizer: Tokenizer
    opens_at_once: bool = False  # even if the request may yet time out in the queue
    created: int = field(default_factory=lambda: int(time.time()))

    @abstractmethod
    def parse(self) -> Query: ...

    @abstractmethod
    def whole(self, update: Update) -> Response: ...

    def opening(self) -> Iterator[bytes]:
        """The events that need not wait for the engine."""
        return iter(())

    @abstractmethod
    def stream(self, update: Update | Exception) -> Iterator[bytes]:
        """Server-sent events. An error ends a stream that has begun."""

    def error(self, error: Exception) -> Response:
        return error_response(error, self.exchange.route)
