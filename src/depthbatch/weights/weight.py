"""A weight that has not been read yet, and the interface of the readers that give them.

Models cut and join weights before a back end packs them. Here that only notes what to read, so a
weight passes through memory a slice at a time, and not at all if its packed form is cached.
"""

import itertools
import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from depthbatch.core.arrays import Floats, Ints
from depthbatch.weights.formats import Format, Quantized, to_floats

_SLICE_NUMBERS = 1 << 20  # few enough to stay in the processor's cache as floats


@dataclass(frozen=True)
class Weight:
    """A matrix has a row for each output."""

    format: Format
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]  # the rows from `start` to `stop`, in the format
    origin: str | None = None  # weights of one origin are equal; None if no file holds it
    # If it joins quantized weights whose formats differ. It then reads as floats.
    parts: tuple["Weight", ...] = ()

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Weight":
        return cls(array.dtype.name, array.shape, lambda start, stop: array[start:stop])

    def floats(self) -> Floats:
        """All of it, in a new float32 array."""
        return np.ascontiguousarray(to_floats(self.format, self.read(0, self.shape[0])))

    def widened(self) -> "Weight":
        def read(start: int, stop: int) -> NDArray[Any]:
            return to_floats(self.format, self.read(start, stop))

        return Weight("float32", self.shape, read, self.origin)

    def for_kernels(self) -> "Weight":
        """Itself, unless it is quantized in rows that no kernel reads."""
        is_odd = isinstance(self.format, Quantized) and not self.format.has_kernels(self.shape[1])
        return self.widened() if is_odd else self

    def mapped(self, name: str, change: Callable[[Floats], Floats]) -> "Weight":
        """With each number changed. `name` stands for the change in its origin."""
        wide = self.widened()
        return replace(
            wide, read=lambda *rows: change(wide.read(*rows)), origin=derived(name, self)
        )

    def slices(self, unit: int = 1) -> Iterator[tuple[int, NDArray[Any]]]:
        """All of it in bounded slices, each with its first row, a multiple of `unit`."""
        return ((start, self.read(start, stop)) for start, stop in self.slice_bounds(unit))

    def slice_bounds(self, unit: int = 1) -> list[tuple[int, int]]:
        rows = self.shape[0]
        step = unit * max(1, _SLICE_NUMBERS // (unit * math.prod(self.shape[1:])))
        return [(start, min(start + step, rows)) for start in range(0, rows, step)]

    def equals(self, other: "Weight") -> bool:
        return (self.format, self.shape) == (other.format, other.shape) and all(
            ours.tobytes() == theirs.tobytes()
            for (_, ours), (_, theirs) in zip(self.slices(), other.slices(), strict=True)
        )

    def rows(self, order: Ints) -> "Weight":
        """These rows, in this order."""

        def read(start: int, stop: int) -> NDArray[Any]:
            wanted = order[start:stop]
            first = int(wanted.min())
            return self.read(first, int(wanted.max()) + 1)[wanted - first]

        origin = derived(f"rows {zlib.crc32(order.tobytes())}", self)
        return Weight(self.format, (len(order), *self.shape[1:]), read, origin)

    def split(self, count: int) -> list["Weight"]:
        """Into equal runs of rows."""
        size = self.shape[0] // count
        return [self.span(index * size, (index + 1) * size) for index in range(count)]

    def span(self, first: int, end: int) -> "Weight":
        def read(start: int, stop: int) -> NDArray[Any]:
            return self.read(first + start, first + stop)

        origin = derived(f"rows {first}:{end}", self)
        return Weight(self.format, (end - first, *self.shape[1:]), read, origin)

    def transposed(self) -> "Weight":
        if isinstance(self.format, Quantized):
            return self.widened().transposed()

        def read(start: int, stop: int) -> NDArray[Any]:
            return self.read(0, self.shape[0]).T[start:stop]

        return Weight(self.format, self.shape[::-1], read, derived("transpose", self))

    def columns(self, first: int, end: int) -> "Weight":
        format, inputs = self.format, self.shape[1]
        if isinstance(format, Quantized):
            if format.order:
                return self.widened().columns(first, end)
            # A group or a block that the cut divides becomes several smaller ones.
            block = format.block and math.gcd(format.block, first, end)
            format = replace(format, group=math.gcd(format.group, first, end), block=block)

        def read(start: int, stop: int) -> NDArray[Any]:
            rows = self.read(start, stop)
            if isinstance(format, str):
                return rows[:, first:end]
            cut = np.empty(len(rows), format.row_type(end - first))
            for name in cut.dtype.names or ():
                starts = np.arange(first, end, (end - first) // cut[name].shape[1])
                cut[name] = rows[name][:, starts * rows[name].shape[1] // inputs]
            return cut

        origin = derived(f"columns {first}:{end}", self)
        return Weight(format, (self.shape[0], end - first), read, origin)

    def with_inputs_from(self, order: Ints) -> "Weight":
        """The weight whose input `order[i]` is this one's input `i`."""
        origin = derived(f"inputs {zlib.crc32(order.tobytes())}", self)
        if isinstance(self.format, Quantized):
            format = replace(self.format, order=order.astype(np.int32).tobytes())
            return replace(self, format=format, origin=origin)
        back = order.argsort()
        return replace(
            self, read=lambda start, stop: self.read(start, stop)[:, back], origin=origin
        )


def concat(*parts: Weight) -> Weight:
    """The rows of each part in turn."""
    alike = [list(run) for _, run in itertools.groupby(parts, lambda part: part.format)]
    if len(alike) > 1:
        joined = concat(*(part.widened() for part in parts))
        is_quantized = any(isinstance(part.format, Quantized) for part in parts)
        return replace(joined, parts=tuple(concat(*run) for run in alike) * is_quantized)

    def read(start: int, stop: int) -> NDArray[Any]:
        pieces = []
        for part in parts:
            if (first := max(start, 0)) < (end := min(stop, part.shape[0])):
                pieces.append(part.read(first, end))
            start, stop = start - part.shape[0], stop - part.shape[0]
        return np.concatenate(pieces)

    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    return Weight(parts[0].format, shape, read, derived("concat", *parts))


def derived(operation: str, *sources: Weight) -> str | None:
    """The origin of a weight that is made from others."""
    origins = [source.origin for source in sources]
    return f"{operation} of ({', '.join(map(str, origins))})" if all(origins) else None


class Reader(Protocol):
    """Gives weights by their names in Hugging Face checkpoints."""

    def __contains__(self, name: str) -> bool:
        """Whether a tensor that a checkpoint may leave out is there."""

    def take(self, name: str, *shape: int) -> Weight:
        """Raises ConfigError if it is missing or has another shape. See `as_matrix` for its own."""

    def skip(self, prefix: str) -> None:
        """Count the tensors whose names begin so as used."""


def as_matrix(shape: tuple[int, ...]) -> tuple[int, ...]:
    """A tensor of more than two axes, such as all of a layer's experts, is given as its rows."""
    return (math.prod(shape[:-1]), shape[-1]) if len(shape) > 2 else shape
