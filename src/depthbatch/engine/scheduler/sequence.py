"""A request as the scheduler sees it."""

import math
from dataclasses import dataclass, field

import numpy as np

from depthbatch.core.arrays import Ints
from depthbatch.core.protocol import Finished, FinishReason, Gaps, Request
from depthbatch.engine.steps import Layout
from depthbatch.observe.stopwatch import Timeline
from depthbatch.observe.waits import Reading


@dataclass(eq=False)
class Sequence:
    request: Request
    timeline: Timeline
    tokens: Ints  # as of when it last left a seat
    depths: Ints  # of the known tokens, which run again at these same depths
    asked: Request  # before overload changed it
    # Past this, a token reads the last loop of the one before. So it is not computed as a prompt's
    # would be, and runs alone.
    last_loop_from: int
    cached_tokens: int | None = None  # of the prompt, when it first started
    scored: int = 1  # the next position of the prompt whose logprob is to be sent, if any are
    worth: int = 0  # of its prefix, to the cache
    deadline: float = math.inf  # of its first token
    gaps: Gaps | None = None  # as of when it last left a seat
    last_token_at: float = math.nan  # likewise
    lost: int = 0  # the tokens that it had computed when it was preempted

    # While it is in line:
    held_until: float = 0.0  # by its window
    is_compiled: bool = True  # its grammar, if it has one; until then it is passed over
    turn: tuple[int, ...] = ()
    clock_reading: Reading = field(default_factory=Reading)
    lost_reading: float = 0.0  # of `Slowdown.lost`
    overtaken_tokens: int = 0  # of later requests that were seated while this one was next

    # While it has a seat:
    seat: int = -1
    starts_at_once: bool = False  # with the others that its window gathered
    joined: bool = False  # whether the runner has been told
    cursor: int = 0  # the known tokens before this are cached, or planned to their last loop
    chunk: int = 0  # how many tokens from the cursor are in flight
    chunk_loop: int = 0
    chunk_sublayer: int = 0  # at which it is parked
    owed_slots: int = 0  # what the known tokens still need
    computed: int = 0  # the known tokens that are reported done

    @classmethod
    def new(cls, request: Request, now: float, layout: Layout) -> "Sequence":
        depths = np.full(len(request.prompt), request.depth, np.int16)
        tokens = request.prompt.astype(np.int32)
        last_loop_from = len(tokens) if layout.keeps_last_loop else layout.max_length
        return cls(request, Timeline(now), tokens, depths, request, last_loop_from)

    def run_as(self, request: Request) -> None:
        """Only before it first starts."""
        self.request, self.depths[:] = request, request.depth

    @property
    def parent(self) -> int:
        """The same for all the choices and prompts of one call."""
        parent_id = self.request.parent_id
        return -1 - self.request.id if parent_id is None else parent_id

    @property
    def unplanned(self) -> int:
        return len(self.depths) - self.cursor

    @property
    def mid_chunk(self) -> bool:
        return bool(self.chunk_loop or self.chunk_sublayer)

    @property
    def longest_chunk(self) -> int:
        return min(self.unplanned, max(1, self.last_loop_from - self.cursor))

    @property
    def tokens_left(self) -> int:
        return len(self.request.prompt) + self.request.max_tokens - len(self.tokens)

    @property
    def shareable(self) -> Ints:
        """The computed tokens before the first early exit."""
        end = min(self.computed, self.last_loop_from)
        early = np.flatnonzero(self.depths[:end] < self.request.depth)
        return self.tokens[: early[0] if len(early) else end]

    @property
    def mean_depth(self) -> float:
        """Of the loops behind each generated token."""
        behind = self.depths[len(self.request.prompt) - 1 : len(self.tokens) - 1]
        return float(behind.mean()) if len(behind) else 0.0

    def finished(self, reason: FinishReason, now: float) -> Finished:
        request, timeline = self.request, self.timeline
        return Finished(
            request.id,
            reason,
            timeline.timings(now, request.workload, self.mean_depth),
            self.cached_tokens or 0,
            timeline.explanation(),
            request.exit_rule.threshold if request.exit_rule else None,
            lowered_depth=request.depth if request.depth < self.asked.depth else None,
            gaps=self.gaps,
            delays=timeline.delays(),
        )

    def skip_to(self, cursor: int, layout: Layout) -> None:
        self.cursor = self.computed = cursor
        loops = int(self.depths[cursor:].sum())
        self.owed_slots = loops * layout.loop_planes + self.unplanned * layout.outer_planes

    def chunk_slots(self, layout: Layout) -> int:
        """What the chunk writes in its next step."""
        if self.chunk_sublayer:
            return 0
        depths = self.depths[self.cursor : self.cursor + self.chunk]
        outer = 0 if self.chunk_loop else self.chunk * layout.outer_planes
        return int(np.count_nonzero(depths > self.chunk_loop)) * layout.loop_planes + outer

    def advance_chunk(self, layout: Layout, stop: int) -> bool:
        """Note that the chunk runs up to a sublayer, and say whether that is its end."""
        self.owed_slots -= self.chunk_slots(layout)
        self.chunk_sublayer = stop % layout.sublayers
        if self.chunk_sublayer:
            return False
        self.chunk_loop += 1
        if self.chunk_loop < self.depths[self.cursor : self.cursor + self.chunk].max():
            return False
        self.cursor += self.chunk
        self.chunk = self.chunk_loop = 0
        return True
