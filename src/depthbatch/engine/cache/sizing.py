"""How many slots and recurrent states the cache gets, and so how long a sequence may be."""

from bisect import bisect_right
from dataclasses import replace
from typing import NamedTuple

from depthbatch.core.errors import ConfigError
from depthbatch.core.options import EngineOptions
from depthbatch.engine.steps import Layout

_STATES_A_SEAT = 4  # its own, and snapshots
_LEAST_STATES = 4


class UnitBytes(NamedTuple):
    slot: int
    state: int

    def of(self, slots: int, states: int) -> int:
        return slots * self.slot + states * self.state


def size_cache(
    layout: Layout, sizes: UnitBytes, options: EngineOptions, free: int, share: float
) -> Layout:
    """By default it takes a `share` of the `free` bytes, and states take up to half of that."""
    planes, asked = layout.planes(layout.loops), options.kv_cache_tokens
    token_bytes, budget, states = planes * sizes.slot, int(free * share), 0
    if sizes.state:
        room = min(budget, free - asked * token_bytes) if asked else budget // 2
        states = max(_LEAST_STATES, min(_STATES_A_SEAT * layout.seats, room // sizes.state))
    most_useful = layout.seats * layout.max_length
    tokens = asked or min(max(0, budget - states * sizes.state) // token_bytes, most_useful)
    if sizes.of(max(tokens, 2) * planes, states) > free or tokens < 2:
        raise ConfigError(
            f"no room for a cache of {tokens:,} tokens (kv_cache_tokens; at least 2): each takes"
            f" {token_bytes:,} bytes"
            + f", beside {states} recurrent states of {sizes.state:,} bytes" * bool(states)
            + f", and the weights leave {free / 2**20:,.0f} MiB free"
            + " within gpu_memory_utilization" * (options.device == "cuda" and not asked)
        )
    lengths = range(1, layout.max_length + 1)
    longest = bisect_right(
        lengths, tokens * planes, key=lambda n: layout.slots_for(n, layout.loops)
    )
    return replace(layout, max_length=longest, slots=tokens * planes, states=states)
