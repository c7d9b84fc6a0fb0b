"""Who holds each recurrent state, such as Gated DeltaNet's.

A row reads the state that the row before it wrote, and mostly writes over it. Where that state may
be wanted again, the row writes to a fresh one instead (see `runner/rules/slots.py`). So nothing is
ever copied: what is left behind is a *snapshot* for the prefix cache, or the way back from a draft.
"""

from dataclasses import dataclass, field

import numpy as np

from depthbatch.core.arrays import Ints
from depthbatch.core.protocol import BLOCK_TOKENS
from depthbatch.engine.cache.pool import Block, Pool
from depthbatch.engine.cache.prefixes import PrefixKeys
from depthbatch.engine.steps import REPLY_SNAPSHOT_TOKENS, StateStart, Writes


@dataclass
class _Account:
    worth: int
    current: int = 0  # the state after its last token that has run
    restored: Block | None = None  # the snapshot that it starts from, until that has been read
    snapshot_at: tuple[int, int] = (0, 0)
    known: int = 0
    snapshots: dict[int, int] = field(default_factory=dict)  # by length; not yet offered to others


class StateCache:
    def __init__(self, states: int, prefix_caching: bool) -> None:
        self.pool, self._prefix_caching = Pool(states), prefix_caching
        self._accounts: dict[int, _Account] = {}

    def open(self, seat: int, worth: int) -> None:
        self._accounts[seat] = _Account(worth)

    def restore(self, seat: int, key: bytes, start: int, matched: int, known: int) -> None:
        """Start after `start` of `known` tokens, of which others have had the first `matched`."""
        account = self._accounts[seat]
        self._release_restored(account)
        account.restored = self.pool.use(key) if start else None
        # The next turn of a chat often differs in the last few tokens of this prompt.
        near_end = (known - BLOCK_TOKENS - 1) // BLOCK_TOKENS * BLOCK_TOKENS
        parting = matched if matched >= start + REPLY_SNAPSHOT_TOKENS else 0
        if self._prefix_caching:
            account.snapshot_at = parting, near_end if near_end > start else 0
        account.known = known

    def reserve(self, seat: int) -> bool:
        """Take the state that a seat cannot do without, if there is one."""
        if self.pool.available:
            self._accounts[seat].current = int(self.pool.take(1)[0])
        return bool(self._accounts[seat].current)

    def start(self, seat: int) -> StateStart:
        account = self._accounts[seat]
        source = int(account.restored.slots[0]) if account.restored else 0
        return StateStart(source, account.current, account.snapshot_at)

    def snapshots_in(self, seat: int, first: int, end: int) -> int:
        return sum(max(first, 1) <= at < end for at in self._accounts[seat].snapshot_at)

    def snapshots_near(self, lengths: Ints, tokens_ahead: int) -> int:
        """How many of these replies may pass a snapshot's position, if they are that far ahead."""
        due = -(lengths - 1) % REPLY_SNAPSHOT_TOKENS <= tokens_ahead
        return int(np.count_nonzero(due)) * self._prefix_caching

    def settle(
        self, granted: Ints, writes: Writes, seats: Ints, dropped: set[tuple[int, int]]
    ) -> None:
        """Account for a step of `seats`, in which the `dropped` seats and positions were wrong."""
        unused = granted[len(writes.slots) :].tolist()
        for seat, _, position, state, _ in zip(
            *(column.tolist() for column in writes), strict=True
        ):
            if (seat, position) in dropped or seat not in seats:
                unused.append(state)
                continue
            account = self._accounts[seat]
            left, account.current = account.current, state
            if position >= account.known and position % REPLY_SNAPSHOT_TOKENS == 0:
                earlier = [length for length in account.snapshots if length >= account.known]
                unused += [account.snapshots.pop(length) for length in earlier]
            elif position not in account.snapshot_at:
                unused.append(left)
                continue
            account.snapshots[position] = left
        self.pool.give_back(np.array(unused, np.int32))

    def share(self, seat: int, keys: PrefixKeys, tokens: Ints) -> None:
        """Offer others the snapshots within `tokens`, which have run."""
        account = self._accounts[seat]
        self._release_restored(account)
        for length in [length for length in account.snapshots if length <= len(tokens)]:
            key, state = keys(tokens, length // BLOCK_TOKENS), np.array([account.snapshots[length]])
            if self._prefix_caching and key not in self.pool:
                self.pool.release(self.pool.add(key, state), account.worth)
            else:
                self.pool.give_back(state)
            del account.snapshots[length]

    def close(self, seat: int) -> None:
        self.pool.give_back(self._owned(self._accounts.pop(seat)))

    def check_integrity(self, granted: list[Ints]) -> None:
        accounts = self._accounts.values()
        uses = (account.restored for account in accounts if account.restored)
        self.pool.check_integrity([*granted, *map(self._owned, accounts)], uses)

    def _owned(self, account: _Account) -> Ints:
        return np.array([*filter(None, [account.current]), *account.snapshots.values()], int)

    def _release_restored(self, account: _Account) -> None:
        if account.restored:
            self.pool.release(account.restored)
            account.restored = None
