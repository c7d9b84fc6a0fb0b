"""Cache groups: which attention layers keep their keys and values together in a slot.

A slot is freed as a whole, so its layers must agree on how long they need a token, and on whether
they run once a loop. All groups draw on one pool of slots, so they are cut to about one size.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from depthbatch.core.errors import ConfigError

MAX_GROUPS = 12  # in the loop, and again outside it. Each costs a line of the slot table.
KEY_BLOCK = 64  # attention reads keys from a multiple of this on, so a window starts at one
_CONTEXT_IN_WINDOWS = 4  # a typical context, for weighing the room that a slot leaves unused


class KVShape(NamedTuple):
    """What one attention layer keeps of a token."""

    heads: int
    head_size: int
    window: int | None = None  # how many positions a row sees, itself included
    looped: bool = True

    @property
    def width(self) -> int:
        return self.heads * self.head_size


class CacheGroup(NamedTuple):
    shape: KVShape
    layers: tuple[int, ...]


@dataclass
class CacheSpec:
    """What a model needs of the cache. Each block adds its own part as it loads."""

    layers: list[KVShape] = field(default_factory=list)
    state_floats: int = 0  # of one sequence, for all recurrent layers together
    queries_a_key: int = 1  # the most query heads that share a key head

    def add_layer(self, shape: KVShape, query_heads: int) -> int:
        self.queries_a_key = max(self.queries_a_key, query_heads // shape.heads)
        self.layers.append(shape)
        return len(self.layers) - 1

    def add_state(self, floats: int) -> int:
        """Returns where they begin in a state."""
        self.state_floats += floats
        return self.state_floats - floats

    def groups(self) -> tuple[CacheGroup, ...]:
        """The grouping that takes the least memory. Those outside the loop come first."""
        alike = defaultdict(list)
        for index, shape in sorted(enumerate(self.layers), key=lambda layer: layer[1].looped):
            alike[shape].append(index)
        if not any(shape.looped for shape in alike):
            raise ConfigError("a model with no attention layer in its loop is not implemented")
        widest = max(shape.width for shape in alike)
        widths = {
            shape.width * count
            for shape, layers in alike.items()
            for count in range(1, len(layers) + 1)
        }
        return min((_cut(alike, width) for width in sorted(widths) if width >= widest), key=_cost)


def _cut(alike: dict[KVShape, list[int]], slot_width: int) -> tuple[CacheGroup, ...]:
    return tuple(
        CacheGroup(shape, tuple(layers[first : first + slot_width // shape.width]))
        for shape, layers in alike.items()
        for first in range(0, len(layers), slot_width // shape.width)
    )


def _cost(groups: tuple[CacheGroup, ...]) -> tuple[bool, int, int]:
    looped = sum(group.shape.looped for group in groups)
    slot_width = max(group.shape.width * len(group.layers) for group in groups)
    slots = sum(1 if group.shape.window else _CONTEXT_IN_WINDOWS for group in groups)
    return max(looped, len(groups) - looped) > MAX_GROUPS, slot_width * slots, len(groups)


class LayerPlace(NamedTuple):
    shape: KVShape
    plane: int  # counted from the first plane of its stage
    first_cell: int
    cell_size: int


class Banks:
    """How a back end lays slots out: as [bank][slot][size], so that a layer's reads stay close.

    A *cell* is what a kernel reads in one piece, such as one head's key. `cells` gives a layer's
    count and size of them. A bank holds one cell of the largest size, or several smaller ones.
    """

    def __init__(
        self, groups: Sequence[CacheGroup], cells: Callable[[KVShape], tuple[int, int]]
    ) -> None:
        self.size = max(cells(group.shape)[1] for group in groups)
        self.count, self.layers = 0, {}
        outer = sum(not group.shape.looped for group in groups)
        for index, (shape, layers) in enumerate(groups):
            count, size = cells(shape)
            self.count = max(self.count, -(-count * len(layers) // (self.size // size)))
            for rank, layer in enumerate(layers):
                plane = index - outer * shape.looped
                self.layers[layer] = LayerPlace(shape, plane, rank * count, size)

    def find(self, layer: int, cell: int) -> tuple[int, slice, slice]:
        """The index of one of a layer's cells, in all slots."""
        _, _, first, size = self.layers[layer]
        bank, rank = divmod(first + cell, self.size // size)
        return bank, slice(None), slice(rank * size, (rank + 1) * size)


def whole_layers(shape: KVShape) -> tuple[int, int]:
    """Cells for `Banks`: all of a layer's keys, and all of its values."""
    return 2, shape.width
