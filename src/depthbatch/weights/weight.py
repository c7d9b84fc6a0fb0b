"""A weight that has not been read yet, and the interface of the readers that give them.

Models cut and join weights before a back end packs them. Here that only notes what to read, so a
weight passes through memory a slice at a time, and not at all if its packed form is cached.
"""

import math
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes  # noqa: F401 (gives NumPy the type "bfloat16")
import numpy as np
from numpy.typing import NDArray

from depthbatch.core.arrays import Floats, Ints

_SLICE_NUMBERS = 1 << 20  # few enough to stay in the processor's cache as floats


@dataclass(frozen=True)
class Weight:
    """A matrix has a row for each output."""

    format: str  # how its numbers are stored: the name of a NumPy type
    shape: tuple[int, ...]
    read: Callable[[int, int], NDArray[Any]]  # the rows from `start` to `stop`, in the format
    origin: str | None = None  # weights of one origin are equal; None if no file holds it

    @classmethod
    def of(cls, array: NDArray[Any]) -> "Weight":
        return cls(array.dtype.name, array.shape, lambda start, stop: array[start:stop])

    def floats(self) -> Floats:
        """All of it, in a new float32 array."""
        return np.array(self.read(0, self.shape[0]), np.float32, order="C")

    def slices(self, unit: int = 1) -> Iterator[tuple[int, NDArray[Any]]]:
        """All of it in bounded slices, each with its first row, a multiple of `unit`."""
        step = unit * max(1, _SLICE_NUMBERS // (unit * math.prod(self.shape[1:])))
        for start in range(0, self.shape[0], step):
            yield start, self.read(start, min(start + step, self.shape[0]))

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

        origin = _origin(f"rows {zlib.crc32(order.tobytes())}", self)
        return Weight(self.format, (len(order), *self.shape[1:]), read, origin)

    def split(self, count: int) -> list["Weight"]:
        """Into equal runs of rows."""
        size = self.shape[0] // count

        def part(first: int) -> Weight:
            def read(start: int, stop: int) -> NDArray[Any]:
                return self.read(first + start, first + stop)

            origin = _origin(f"rows {first}:{first + size}", self)
            return Weight(self.format, (size, *self.shape[1:]), read, origin)

        return [part(index * size) for index in range(count)]

    def transposed(self) -> "Weight":
        def read(start: int, stop: int) -> NDArray[Any]:
            return self.read(0, self.shape[0]).T[start:stop]

        return Weight(self.format, self.shape[::-1], read, _origin("transpose", self))

    def columns(self, first: int, end: int) -> "Weight":
        def read(start: int, stop: int) -> NDArray[Any]:
            return self.read(start, stop)[:, first:end]

        origin = _origin(f"columns {first}:{end}", self)
        return Weight(self.format, (self.shape[0], end - first), read, origin)


def concat(*parts: Weight) -> Weight:
    """The rows of each part in turn."""
    format = parts[0].format if len({part.format for part in parts}) == 1 else "float32"

    def read(start: int, stop: int) -> NDArray[Any]:
        pieces = []
        for part in parts:
            if (first := max(start, 0)) < (end := min(stop, part.shape[0])):
                pieces.append(part.read(first, end).astype(format, copy=False))
            start, stop = start - part.shape[0], stop - part.shape[0]
        return np.concatenate(pieces)

    shape = sum(part.shape[0] for part in parts), *parts[0].shape[1:]
    return Weight(format, shape, read, _origin("concat", *parts))


def _origin(operation: str, *sources: Weight) -> str | None:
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
