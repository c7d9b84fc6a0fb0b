"""Shares the few lines that may be in the engine at once: evenly by key, then by job."""

import asyncio
import contextlib
import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass(eq=False)
class Claim:
    """One job's."""

    owner: str
    held: int = 0
    last_turn: int = 0
    called: asyncio.Event = field(default_factory=asyncio.Event)


class Limiter:
    def __init__(self, count: int) -> None:
        self._count = count
        self._claims: list[Claim] = []
        self._held = Counter[str]()
        self._last_turn = Counter[str]()
        self._turns = itertools.count(1)

    @contextlib.contextmanager
    def claim(self, owner: str) -> Iterator[Claim]:
        """Its turn is kept while it fetches lines, so leave once it has no more."""
        self._claims.append(claim := Claim(owner))
        try:
            yield claim
        finally:
            self._claims.remove(claim)
            self._call_next()

    async def take(self, claim: Claim, wanted: int) -> int:
        """Wait for the claim's turn. Says how many to give back."""
        while self._next() is not claim:
            self._call_next()
            claim.called.clear()
            await claim.called.wait()
        taken = min(wanted, max(1, self._count // 2))  # one huge line leaves others room
        claim.held += taken
        self._held[claim.owner] += taken
        claim.last_turn = self._last_turn[claim.owner] = next(self._turns)
        self._call_next()
        return taken

    def give_back(self, claim: Claim, taken: int) -> None:
        claim.held -= taken
        self._held[claim.owner] -= taken
        self._call_next()

    def _next(self) -> Claim | None:
        if self._held.total() >= self._count:
            return None
        return min(self._claims, key=self._rank, default=None)

    def _rank(self, claim: Claim) -> tuple[int, ...]:
        return self._held[claim.owner], self._last_turn[claim.owner], claim.held, claim.last_turn

    def _call_next(self) -> None:
        if claim := self._next():
            claim.called.set()
