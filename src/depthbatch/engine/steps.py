"""The contract between the scheduler, which grants, and the runner, which advances.

A running request has a *seat*. Its *known* tokens have a depth that is known in advance: the
prompt, and after a preemption its earlier output. They are prefilled in chunks that the scheduler
cuts, and a chunk takes one step for each loop. Later tokens are decoded one at a time, and only the
runner knows which loop each is at. So such a seat is granted one row a step whatever it does with
it, or more rows for a *chain* of drafts (see `runner/rules/drafts.py`).

A loop is made of *sublayers*, and a row may be *parked* between two of them as it waits between two
loops. A plan can give a chunk only some of them, and a step can be stopped for more urgent work.
The row joins a later step when that gets to its sublayer. A step that was stopped is reported
before the next is planned. On a GPU, each group of layers counts as one sublayer.

A *plane* is a line of a seat's slot table. Each cache group outside the loop has one, and then each
group in the loop has one for every loop. Reports come in the order of plans, maybe a step late.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from depthbatch.core.arrays import Flags, Ints
from depthbatch.core.groups import KEY_BLOCK, CacheGroup
from depthbatch.core.protocol import Request
from depthbatch.core.sampling import Samples

RUNNING, STOPPED, FULL, BROKEN = range(4)  # a request's state after a token
REPLY_SNAPSHOT_TOKENS = 32  # a reply's recurrent state is kept at the last multiple of this
_NO_STATES = np.empty(0, np.int32)
_WINDOW_SLACK = 2 * KEY_BLOCK  # tokens past its window that a sequence may hold between steps


@dataclass(frozen=True)
class Layout:
    """What scheduler and runner agree on."""

    seats: int
    rows: int  # in one step
    max_length: int
    loops: int
    groups: tuple[CacheGroup, ...]
    slots: int  # numbered from 1: slot 0 means none
    states: int = 0  # recurrent ones, numbered from 1: state 0 is the empty one
    short_context: int | None = None  # past this length, LongRoPE computes a sequence anew
    expert_share: float = 1.0  # of a layer's experts, those that one row takes
    # Whether a reply's tokens read and write the last loop's planes at every loop. A prompt still
    # uses each loop's own, which are freed at its end.
    keeps_last_loop: bool = False
    sublayer_bounds: tuple[float, ...] = (0.0, 1.0)  # as shares of a loop

    @cached_property
    def sublayers(self) -> int:
        return len(self.sublayer_bounds) - 1

    @cached_property
    def outer_planes(self) -> int:
        return sum(not group.shape.looped for group in self.groups)

    @cached_property
    def loop_planes(self) -> int:
        return len(self.groups) - self.outer_planes

    def planes(self, depth: int) -> int:
        return self.outer_planes + depth * self.loop_planes

    @property
    def can_draft(self) -> bool:
        """A draft runs loops behind the token before it, and the coda after each of them.

        So it cannot read that token's last loop, nor rerun a coda that updates a recurrent state.
        """
        return self.loops == 1 or not (self.keeps_last_loop or self.states)

    @property
    def state_lines(self) -> int:
        """A recurrent state has a line for each loop. Layers outside the loop use the first."""
        return (self.states + 1) * self.loops

    @cached_property
    def windowed(self) -> Flags:
        """By plane."""
        flags = [bool(group.shape.window) for group in self.groups]
        return np.array(flags + flags[self.outer_planes :] * (self.loops - 1))

    @cached_property
    def window(self) -> int:
        """The widest, or 0 if no layer has one."""
        return max(group.shape.window or 0 for group in self.groups)

    def window_start(self, position: int) -> int:
        """The first position whose slot a windowed layer reads, for a row at this one."""
        return max(0, position + 1 - self.window) // KEY_BLOCK * KEY_BLOCK if self.window else 0

    def slots_for(self, length: int, depth: int) -> int:
        """The most that a sequence holds at once on its way to this length."""
        planes, beyond = self.planes(depth), length - self.window - _WINDOW_SLACK - self.rows
        if not self.window or beyond <= 0:
            return length * planes
        return length * planes - beyond * int(self.windowed[:planes].sum())

    @property
    def hidden_states(self) -> int:
        """The size of their pool: one for each seat, a step of drafts, and two steps of chunks.

        The second lets a higher priority start while a lower one's chunks wait between loops.
        """
        return self.seats + 3 * self.rows

    @property
    def tokens(self) -> int:
        """That the cache holds, at full depth and in every layer."""
        return self.slots // self.planes(self.loops)

    @property
    def table_shape(self) -> tuple[int, int, int]:
        return self.seats, self.planes(self.loops), self.max_length


class StateStart(NamedTuple):
    """A sequence's first row reads the recurrent state `source`, and writes `target`."""

    source: int = 0
    target: int = 0
    snapshot_at: tuple[int, int] = (0, 0)  # lengths at which its state is worth keeping


class Join(NamedTuple):
    seat: int
    request: Request
    tokens: Ints
    known_depths: Ints
    cached_slots: Ints  # [plane, position] for the tokens that need not run
    limit: int  # of its length
    state: StateStart = StateStart()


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
    states: Ints = field(default_factory=lambda: _NO_STATES)  # fresh: one for each draft, and
    snapshots: int = 0  # this many more
    stops: Ints | None = None  # for each seat, the sublayer before which its rows are parked
    should_stop: Callable[[], bool] | None = None  # to be asked between sublayers
    goes_through: bool = False  # set by a runner that reports late, once it will ask that no more


class Writes(NamedTuple):
    """The slots that a step filled."""

    seats: Ints
    planes: Ints
    positions: Ints
    slots: Ints
    loops: Ints  # from 1 in one write of each row of the core, and 0 in the others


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
    state_writes: Writes | None = None  # the fresh states that it used, in the order granted
    core_rows: int = 0
    head_rows: int = 0
    stopped_at: int = 0  # the sublayer before which it was told to stop, if it was
    steps: int = 1  # a simulation may run one plan several times over


class Runner(Protocol):
    def run(self, plan: Plan | None) -> Report | None:
        """Start a plan, and return the oldest report if it is due.

        With no plan, go on with a step that may still stop. If there is none, a report is due.
        """
