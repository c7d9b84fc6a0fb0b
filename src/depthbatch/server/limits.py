"""One key's limits. A minute's allowance may be used at once, and comes back evenly."""

import math
import time
from collections.abc import Iterator
from datetime import UTC, datetime

from depthbatch.core.config import Limits
from depthbatch.core.errors import RequestError
from depthbatch.server.exchange import MESSAGES_ROUTE, Exchange

RATE_LIMITED = "rate_limit_exceeded"
HEADERS = [
    name
    for unit in ("requests", "tokens")
    for part in ("limit", "remaining", "reset")
    for name in (f"x-ratelimit-{part}-{unit}", f"anthropic-ratelimit-{unit}-{part}")
]


class _Bucket:
    """A leaky bucket. It may overflow, since a reply's length is known only afterwards."""

    def __init__(self) -> None:
        self.per_minute: int | None = None
        self.used, self._at = 0.0, time.monotonic()

    def advance(self, per_minute: int | None, used_meanwhile: int = 0) -> None:
        now = time.monotonic()
        leaked = per_minute * (now - self._at) / 60 if per_minute else math.inf
        self.used = max(0.0, self.used + used_meanwhile - leaked)
        self.per_minute, self._at = per_minute, now

    def seconds_until(self, free: int) -> float:
        if not self.per_minute:
            return 0.0
        return max(0.0, self.used + free - self.per_minute) * 60 / self.per_minute


class Limiter:
    def __init__(self) -> None:
        self.open: set[Exchange] = set()
        self._buckets = {"requests": _Bucket(), "tokens": _Bucket()}
        self._charged: dict[Exchange, int] = {}  # tokens, of requests that have no record yet

    def admit(self, exchange: Exchange) -> None:
        """Raises a 429, which uses none of the allowance."""
        limits = exchange.caller.limits
        self._advance(limits)
        unit, bucket = max(self._buckets.items(), key=lambda pair: pair[1].seconds_until(1))
        if seconds := bucket.seconds_until(1):
            raise _refusal(f"{bucket.per_minute:,} {unit} a minute ({unit}_per_minute)", seconds)
        if (most := limits.max_concurrent_requests) and len(self.open) >= most:
            raise _refusal(f"{most:,} requests at once (max_concurrent_requests)", 1)
        self._buckets["requests"].used += 1
        self._charged[exchange] = 0
        self.open.add(exchange)

    def settle(self, exchange: Exchange, tokens: int) -> None:
        """With all that a request has used. One that was not admitted here is not charged."""
        if (charged := self._charged.pop(exchange, None)) is not None:
            self._advance(exchange.caller.limits, tokens - charged)

    def headers(self, exchange: Exchange) -> Iterator[tuple[str, str]]:
        self._advance(exchange.caller.limits)
        for unit, bucket in self._buckets.items():
            if not (limit := bucket.per_minute):
                continue
            remaining, seconds = max(0, int(limit - bucket.used)), bucket.seconds_until(limit)
            yield f"x-ratelimit-limit-{unit}", str(limit)
            yield f"x-ratelimit-remaining-{unit}", str(remaining)
            yield f"x-ratelimit-reset-{unit}", _duration(seconds)
            if exchange.route == MESSAGES_ROUTE:
                reset = datetime.fromtimestamp(math.ceil(time.time() + seconds), UTC)
                yield f"anthropic-ratelimit-{unit}-limit", str(limit)
                yield f"anthropic-ratelimit-{unit}-remaining", str(remaining)
                yield f"anthropic-ratelimit-{unit}-reset", f"{reset:%Y-%m-%dT%H:%M:%SZ}"

    def _advance(self, limits: Limits, tokens: int = 0) -> None:
        if limits.tokens_per_minute:
            so_far = {exchange: exchange.tokens for exchange in self._charged}
            tokens += sum(so_far.values()) - sum(self._charged.values())
            self._charged = so_far
        self._buckets["requests"].advance(limits.requests_per_minute)
        self._buckets["tokens"].advance(limits.tokens_per_minute, tokens)


def _refusal(limit: str, seconds: float) -> RequestError:
    wait = math.ceil(seconds)
    message = f"this key has reached its rate limit of {limit}: try again in {wait} s"
    return RequestError(message, None, RATE_LIMITED, 429, wait)


def _duration(seconds: float) -> str:
    """As OpenAI writes one: 20ms, 1.5s or 6m0s."""
    if (ms := math.ceil(1000 * seconds)) < 1000:
        return f"{ms}ms" if ms else "0s"
    minutes, ms = divmod(ms, 60_000)
    return f"{minutes}m" * bool(minutes) + f"{ms / 1000:g}s"
