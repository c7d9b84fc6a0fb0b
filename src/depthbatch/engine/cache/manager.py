"""Who holds each slot. It is free, granted to a step, owned by a seat, or in a shared block."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from depthbatch.core.arrays import Ints
from depthbatch.core.host import lazy_zeros
from depthbatch.core.protocol import BLOCK_TOKENS
from depthbatch.engine.cache.pool import Block, Pool
from depthbatch.engine.cache.prefixes import PrefixKeys
from depthbatch.engine.cache.states import StateCache
from depthbatch.engine.steps import Layout, Plan, Report

# What a prefix is worth, as `Pool` counts it.
RANK_WORTH = 8  # for each priority below its workload's
PROMISE_WORTH = 1  # if its request had a `prompt_cache_key`
_REUSE_WORTH = 1
_RETURN_WORTH = 4


class Prefix(NamedTuple):
    """What a sequence left in the cache."""

    keys: list[bytes]
    worth: int


@dataclass
class _Part:
    """Some of a seat's planes, which are shared and freed together. Each part has its blocks."""

    tag: bytes
    planes: Ints
    is_windowed: bool
    is_prompts: bool  # whether only the prompt needs it
    blocks: dict[int, Block] = field(default_factory=dict)  # in use, by their place in the text
    start: int = 0  # the first block that it still holds


@dataclass
class _Account:
    keys: PrefixKeys
    planes: int
    parts: list[_Part]
    worth: int  # see `Pool`
    reused: int = 0  # blocks that it found in the cache
    offered: int = 0  # blocks that were matched, or offered to others


class KVCacheManager:
    def __init__(self, layout: Layout, prefix_caching: bool) -> None:
        self.pool = Pool(layout.slots)
        self.states = StateCache(layout.states, prefix_caching) if layout.states else None
        self._layout, self._prefix_caching = layout, prefix_caching
        # Unlike the runner's table, this is 0 for shared blocks and for loops that were skipped.
        self._owned = lazy_zeros(layout.table_shape, np.int32)
        self._accounts: dict[int, _Account] = {}

    @property
    def available(self) -> int:
        return self.pool.available

    def settle(self, plan: Plan, report: Report) -> None:
        """Account for all that a plan was granted."""
        writes, drafting = report.writes, report.drafting
        where = writes.seats, writes.planes, writes.positions
        if self._layout.keeps_last_loop:  # a token's loops take each other's place
            self._free(where)
        self._owned[where] = writes.slots
        if len(report.unused_slots):
            self.pool.give_back(report.unused_slots)
        if drafting:
            self._free((drafting.dropped_seats, slice(None), drafting.dropped_positions))
        if self.states and report.state_writes:
            wrong = (drafting.dropped_seats, drafting.dropped_positions) if drafting else ((), ())
            dropped = set(zip(*wrong, strict=True))
            self.states.settle(plan.states, report.state_writes, report.seats, dropped)

    def open(self, seat: int, kind: Hashable, depth: int, worth: int = 0) -> None:
        layout, planes = self._layout, np.arange(self._layout.planes(depth))
        loops = (planes - layout.outer_planes) // layout.loop_planes
        # A loop's keys don't depend on how many follow. But those of a coda do, and the state that
        # it would take to compute them is not kept, so then nothing can be skipped.
        across_depths = not (layout.outer_planes or layout.states or layout.keeps_last_loop)
        is_early = (loops >= 0) & (loops < depth - 1) & layout.keeps_last_loop
        members = defaultdict(list)
        for plane in planes.tolist():
            traits = layout.windowed[plane], is_early[plane], loops[plane] * across_depths
            members[tuple(map(int, traits))].append(plane)
        parts = [
            _Part(ascii(traits).encode(), np.array(own), bool(traits[0]), bool(traits[1]))
            for traits, own in members.items()
        ]
        keys = PrefixKeys((kind, 0 if across_depths else depth))
        self._accounts[seat] = _Account(keys, len(planes), parts, worth)
        if self.states:
            self.states.open(seat, worth)

    def match(self, seat: int, tokens: Ints, known: int) -> int:
        """Use the longest cached prefix of `tokens`, and say how long it is. It may be repeated."""
        account, pool = self._accounts[seat], self.pool
        full, windowed = (
            [part.tag for part in account.parts if part.is_windowed == kind] for kind in (0, 1)
        )
        usable = matched = in_window = 0
        for count in range(1, len(tokens) // BLOCK_TOKENS * self._prefix_caching + 1):
            key = account.keys(tokens, count)
            if not all(key + tag in pool for tag in full):
                break
            matched = count
            in_window = in_window + 1 if all(key + tag in pool for tag in windowed) else 0
            if count - in_window <= self._first(count) and (
                not self.states or key in self.states.pool
            ):
                usable = count
        account.offered = usable
        for part in account.parts:
            self._release(account, [part])
            part.start = self._first(usable) * part.is_windowed
            for index in range(part.start, usable):
                part.blocks[index] = pool.use(account.keys(tokens, index + 1) + part.tag)
        if self.states:
            key = account.keys(tokens, usable)
            self.states.restore(seat, key, usable * BLOCK_TOKENS, matched * BLOCK_TOKENS, known)
        return usable * BLOCK_TOKENS

    def matched_slots(self, seat: int) -> Ints:
        """[plane, position], for a sequence that starts from them."""
        account = self._accounts[seat]
        account.reused = account.offered
        slots = np.zeros((account.planes, account.offered * BLOCK_TOKENS), np.int32)
        for part in account.parts:
            if blocks := [block.slots for block in part.blocks.values()]:
                slots[part.planes, part.start * BLOCK_TOKENS :] = np.concatenate(blocks, axis=1)
        return slots

    def share(self, seat: int, tokens: Ints, closing: bool = False) -> None:
        """Offer others the whole blocks of `tokens`, which were computed as a prompt is."""
        account, end = self._accounts[seat], len(tokens) // BLOCK_TOKENS * self._prefix_caching
        for part in account.parts:
            for index in range(part.start if closing else max(part.start, account.offered), end):
                if index in part.blocks:
                    continue
                key = account.keys(tokens, index + 1) + part.tag
                if key not in self.pool:
                    where = seat, part.planes, _positions(index, index + 1)
                    part.blocks[index] = self.pool.add(key, self._owned[where])
                    self._owned[where] = 0
                elif closing:  # another seat computed it too; this makes that copy recently used
                    part.blocks[index] = self.pool.use(key)
        account.offered = max(account.offered, end)
        if self.states:
            self.states.share(seat, account.keys, tokens)

    def slide(self, seat: int, position: int) -> None:
        """Give up what has left the window, now that no row before `position` will run again."""
        # A block late, so that a next turn that differs in its last tokens still finds its window.
        start = self._first(position // BLOCK_TOKENS - 1)
        for part in (account := self._accounts[seat]).parts:
            if part.is_windowed and start > part.start:
                self._release(account, [part], start)
                self._free((seat, part.planes, _positions(part.start, start)))
                part.start = start

    def end_prompt(self, seat: int, length: int) -> None:
        """Give up the planes that only a prompt reads."""
        account = self._accounts[seat]
        if spent := [part for part in account.parts if part.is_prompts]:
            account.parts = [part for part in account.parts if not part.is_prompts]
            self._release(account, spent)
            for part in spent:
                self._free((seat, part.planes, slice(length)))

    def close(self, seat: int, shareable: Ints, length: int) -> Prefix:
        self.share(seat, shareable, closing=True)
        account = self._accounts.pop(seat)
        if 2 * account.reused >= account.offered > 0:  # a conversation, which is likely to go on
            account.reused = account.offered
        blocks = [
            block
            for is_windowed in (True, False)
            for block in self._release(
                account, [p for p in account.parts if p.is_windowed == is_windowed]
            )
        ]
        self._free((seat, slice(account.planes), slice(length)))
        if self.states:
            self.states.close(seat)
        return Prefix([block.key for block in blocks], account.worth)

    def expect_return(self, prefix: Prefix) -> None:
        """For a request that has ended in a call to a tool."""
        for key in prefix.keys:
            self.pool.raise_worth(key, prefix.worth + _RETURN_WORTH)

    def check_integrity(self, unreported: Sequence[Plan] = ()) -> None:
        """Raise AssertionError unless each slot and state has just one holder."""
        parts = [part for account in self._accounts.values() for part in account.parts]
        taken = [self._owned[self._owned > 0], *(plan.slots for plan in unreported)]
        self.pool.check_integrity(taken, (each for part in parts for each in part.blocks.values()))
        if self.states:
            self.states.check_integrity([plan.states for plan in unreported])

    def _first(self, blocks: int) -> int:
        """The first block that windowed layers read, for the token after this many."""
        return self._layout.window_start(blocks * BLOCK_TOKENS) // BLOCK_TOKENS

    def _release(self, account: _Account, parts: list[_Part], end: float = math.inf) -> list[Block]:
        """From the last block on, so that one is evicted before those that lead to it."""
        released = []
        for index in sorted({i for part in parts for i in part.blocks if i < end}, reverse=True):
            for part in reversed(parts):
                if block := part.blocks.pop(index, None):
                    self.pool.release(
                        block, account.worth + _REUSE_WORTH * (index < account.reused)
                    )
                    released.append(block)
        return released

    def _free(self, where: tuple[int | Ints | slice, ...]) -> None:
        owned = self._owned[where]
        self.pool.give_back(np.sort(owned[owned > 0]))  # adjacent slots are read faster
        self._owned[where] = 0


def _positions(first_block: int, end_block: int) -> slice:
    return slice(first_block * BLOCK_TOKENS, end_block * BLOCK_TOKENS)
