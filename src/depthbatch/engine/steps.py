"""The contract between the scheduler, which grants, and the runner, which advances.

A running request has a *seat*. Its tokens up to `known` have a depth known in advance: the
prompt, and after a preemption its earlier output. They run in *chunks* that the scheduler cuts,
and a chunk takes one step for each loop. Later tokens run one at a time, and only the runner
knows which loop each is at, so such a seat is granted one row a step whatever it does with it,
or more rows for a *chain* of drafts (see `runner/rules/drafts.py`).

A *plane* is a line of a seat's slot table: the first is for layers outside the loop, if the model
has any, and then comes one for each loop. Reports come in the order of plans, maybe a step late.
"""

from dataclasses import dataclass
from typing import NamedTuple, Protocol

from depthbatch.core.arrays import Ints
from depthbatch.core.protocol import Request
from depthbatch.core.sampling import Samples

RUNNING, STOPPED, FULL, BROKEN = range(4)  # a request's state after a token
MAX_CHAIN = 8  # a token and its drafts


@dataclass(frozen=True)
class Layout:
    """The sizes that scheduler and runner agree on."""

    seats: int
    rows: int  # in one step
    max_length: int
    loops: int
    outer_planes: int  # 1 if prelude or coda has layers, else 0
    slots: int  # numbered from 1: slot 0 means none

    @property
    def hidden_states(self) -> int:
        """In the pool of hidden states: for each stream, a step of drafts, and two of chunks.

        The second lets a higher priority start while a lower one's chunks wait between loops.
        """
        return self.seats + 3 * self.rows

    @property
    def table_shape(self) -> tuple[int, int, int]:
        return self.seats, self.outer_planes + self.loops, self.max_length


class Join(NamedTuple):
    seat: int
    request: Request
    tokens: Ints
    known_depths: Ints
    cached_slots: Ints  # [plane, position] for the tokens that need not run


class CodaRule(NamedTuple):
    """When exited tokens go on. They always do once no row is left in the core."""

    min_batch: int
    max_wait: float  # in steps
    refill: bool  # whether a request's next token may start while others are mid-depth


@dataclass
class Plan:
    leaves: list[int]  # seats taken from their requests; they come before joins
    joins: list[Join]
    seats: Ints  # who runs
    rows: Ints  # for each, how many tokens it starts if it has none in flight
    slots: Ints  # enough fresh ones for every row that could run
    coda: CodaRule
    chains: Ints | None = None  # for the first seats, how many tokens each may have in flight
    decodes: int = 0  # how many of the first seats are past their known tokens


class Writes(NamedTuple):
    """The slots that a step filled."""

    seats: Ints
    planes: Ints
    positions: Ints
    slots: Ints


class NewTokens(NamedTuple):
    seats: Ints
    positions: Ints
    depths: Ints  # of the token before, which this one was read from
    states: Ints
    samples: Samples


class Scores(NamedTuple):
    """Logprobs of prompts' own tokens."""

    seats: Ints
    positions: Ints
    samples: Samples


class Drafting(NamedTuple):
    counts: Ints  # [made or kept, seat]
    dropped_seats: Ints  # these tokens' slots are free again, this step's too
    dropped_positions: Ints
    final: int  # tokens that chains gave
    steady_loops: int  # summed over those: the loop from which its draft was right


@dataclass
class Report:
    seats: Ints  # those of the plan that had not ended by then
    writes: Writes
    unused_slots: Ints
    tokens: NewTokens | None
    mid_depth: bool  # whether any of its rows is left between loops
    core_seconds: float
    outer_seconds: float  # prelude, coda and sampling
    scores: Scores | None = None
    drafting: Drafting | None = None
    core_rows: int = 0
    head_rows: int = 0
    steps: int = 1  # a simulation may run one plan several times over


class Runner(Protocol):
    def run(self, plan: Plan | None) -> Report | None:
        """Start a plan, and return the oldest report if it is due. With no plan, it is due."""
