"""Bounds the memory that open requests' bodies take together. Each has its own limit too."""

import contextlib
from collections import Counter
from collections.abc import Iterator

from starlette.types import Message, Receive

from depthbatch.core.errors import RequestError

MAX_HELD_BYTES = 512 << 20  # for each key
FREE_BYTES = 64 << 10  # of each body, so that large requests never shut out small ones


class Allowance:
    def __init__(self) -> None:
        self._held: Counter[str] = Counter()

    @contextlib.contextmanager
    def metering(self, key: str, receive: Receive) -> Iterator[Receive]:
        """Counts what has come, not what is declared, which costs a client nothing."""
        received = 0

        async def metered() -> Message:
            nonlocal received
            message = await receive()
            total = received + len(message.get("body", b""))
            if more := max(total, FREE_BYTES) - max(received, FREE_BYTES):
                if self._held[key] + more > MAX_HELD_BYTES:
                    problem = f"this key's open requests hold {MAX_HELD_BYTES:,} bytes, the limit"
                    raise RequestError(problem, None, "too_many_bytes", 429, retry_after=1)
                self._held[key] += more
            received = total
            return message

        try:
            yield metered
        finally:
            self._held[key] -= max(0, received - FREE_BYTES)
