"""One completion request, from its first byte to its last, whatever becomes of it."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from depthbatch.server.access import Caller
from depthbatch.text.choice import Choice
from depthbatch.timeline.timings import Timings

CHAT_ROUTE, COMPLETION_ROUTE = "/v1/chat/completions", "/v1/completions"


def new_request_id() -> str:
    return f"req-{uuid.uuid4().hex}"


@dataclass(eq=False)
class Visit:
    id: str
    route: str
    caller: Caller
    began: float = field(default_factory=time.monotonic)
    body: bytes = b""
    workload: str = ""  # empty if it was refused before one was chosen
    streamed: bool = False
    prompts: Sequence[Sequence[Choice]] = ()
    error: Exception | None = None
    client_seconds: float = 0.0  # waiting for the client to send its body or read the reply
    timings: Timings | None = None  # as sent
    ended: float | None = None

    @property
    def choices(self) -> list[Choice]:
        return [choice for prompt in self.prompts for choice in prompt]
