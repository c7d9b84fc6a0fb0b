"""What the front and a replica say to each other."""

import time
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from starlette.types import Message

from depthbatch.observe.record import Record
from depthbatch.server.access import Caller
from depthbatch.server.exchange import MODEL_ROUTES

REPLICA_HEADER = b"x-depthbatch-replica"


@dataclass(eq=False)
class Call:
    """A request whose key has been checked, and whose body has been read."""

    id: str
    caller: Caller
    path: str
    body: bytes
    method: str = "POST"
    query: bytes = b""
    headers: Sequence[tuple[bytes, bytes]] = ()
    is_batch_line: bool = False
    front_records: Sequence[Record] = ()  # for the live page: requests that no replica recorded
    token: str = field(default_factory=lambda: uuid.uuid4().hex)  # callers may reuse an id
    client_seconds: float = 0.0
    began: float = field(default_factory=time.monotonic)  # by the front's clock
    age: float = 0.0  # when it was routed, since a replica's machine has another clock

    marks: Sequence[int] = ()
    only: str | None = None  # the replica that it names
    avoid: set[str] = field(default_factory=set)  # replicas whose engine was down

    @property
    def is_completion(self) -> bool:
        return self.path in MODEL_ROUTES


@dataclass(frozen=True)
class Parcel:
    """All that a replica has had to say about a call since the last parcel."""

    messages: list[Message]
    record: Record | None  # in a completion's last parcel


@dataclass(frozen=True)
class Declined:
    """Nothing has run, so another replica may take the call."""

    replica: str
    reason: str


@dataclass(frozen=True)
class Status:
    name: str
    failure: str | None
    running: int
    waiting: int
