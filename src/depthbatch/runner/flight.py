"""The tokens in flight: between their prelude and their coda."""

from typing import Protocol

import numpy as np

from depthbatch.arrays import Flags, Ints
from depthbatch.kernels.sampling import Samples, SamplingTable
from depthbatch.protocol import Request


class Flight:
    """A table with a column for each field. A seat's tokens are adjacent, in order of position."""

    def __init__(self, columns: Ints) -> None:
        self._columns = columns
        self.seats, self.positions, self.places = columns[:3]  # place: in the pool of states
        self.loops = columns[3]  # run so far
        self.depths = columns[4]  # the most that it will run; lowered when it exits

    @classmethod
    def new(cls, seats: Ints, positions: Ints, places: Ints, depths: Ints) -> "Flight":
        return cls(np.array([seats, positions, places, np.zeros_like(seats), depths], np.int64))

    def __len__(self) -> int:
        return len(self.seats)

    def __getitem__(self, chosen: Flags | Ints) -> "Flight":
        return Flight(self._columns[:, chosen])

    def in_order(self) -> "Flight":
        return self[np.lexsort((self.positions, self.seats))]

    def __add__(self, other: "Flight") -> "Flight":
        return Flight(np.concatenate([self._columns, other._columns], axis=1))


class Progress:
    """How far each seat's request has come, in tokens."""

    def __init__(self, seats: int) -> None:
        self.cursor = np.zeros(seats, np.int64)  # the next position to start
        self.settled = np.zeros(seats, np.int64)
        self.length = np.zeros(seats, np.int64)  # known
        self.limit = np.zeros(seats, np.int64)
        self.scored = np.zeros(seats, np.int64)  # its prompt, if the logprobs of that are wanted
        self.full_depth = np.zeros(seats, np.int64)


class Seats(Protocol):
    """What a model's stages know of each seat."""

    table: Ints  # [seat, plane, position] -> slot
    sampling: SamplingTable

    def seat(self, seat: int, request: Request) -> None: ...


class Stages(Seats, Protocol):
    """A model that answers at once. It keeps each token's hidden state at the token's place."""

    def prelude(self, rows: Flight) -> None: ...

    def core(self, rows: Flight) -> Flags:
        """Run each row's next loop, and say which meet their request's exit rule."""

    def coda(self, rows: Flight) -> None:
        """Run the layers after the loop. Called only if the layout has an outer plane.

        The result is for `sample` alone, so a row can go on looping afterwards.
        """

    def sample(self, rows: Flight) -> Samples: ...
