"""Gives the machine to one model at a time: to the one whose work has the highest priority.

A *claim* is the generating model, or one queue of an encoder. Within a priority, an encoder's large
requests rank below all else. The best rank *leads*, and claims of that rank share the time equally.
A lower one runs between the leader's steps: in what `max_slowdown` or `target_gap_ms` leaves
between a stream's tokens, or else for its `min_share`.
"""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from depthbatch.core.encoding import EncodeRequest
from depthbatch.core.protocol import Output, Request
from depthbatch.core.workloads import Workload, Workloads
from depthbatch.engine.encoder.engine import EncoderEngine
from depthbatch.engine.encoder.queue import EncoderQueue
from depthbatch.engine.engine import Engine
from depthbatch.observe.waits import Cause

_LISTEN_SECONDS = 0.001  # an encoder looks for new orders this often, if its sublayers allow
_TURN_SECONDS = 0.005  # among equals; shorter turns would leave no weights in the cache
_HEAD_START_SECONDS = 0.02  # for one that has been idle, so that a lone query runs straight through
_MOST_OWED_SECONDS = 0.25
_REPORT_SECONDS = 0.1


@dataclass(eq=False)
class _Claim:
    encoder: EncoderEngine | None = None
    queue: EncoderQueue | None = None
    workload: Workload = Workload()  # noqa: RUF009 (it is frozen)
    served: float = -math.inf  # seconds as the leader, on a clock that its equals share
    owed: float = 0.0

    @property
    def rank(self) -> tuple[int, bool]:
        return self.workload.priority, bool(self.queue and self.queue.is_large)

    @property
    def next_seconds(self) -> float:
        """The least that it can run for."""
        if self.encoder and self.queue:
            return self.encoder.next_seconds(self.queue)
        return _TURN_SECONDS

    def share_under(self, leader: "_Claim") -> float:
        if self.workload.priority > leader.workload.priority:
            return self.workload.min_share
        return min(
            0.9, max(self.workload.min_share, 1 - 1 / max(1.1, leader.workload.max_slowdown))
        )


class SharedEngine:
    """As `Engine`, for any number of encoders and at most one generating model."""

    def __init__(
        self, generator: Engine | None, encoders: Mapping[int, EncoderEngine], workloads: Workloads
    ) -> None:
        """`encoders` are by `EncodeRequest.model`."""
        self.generator, self.encoders, self._by_index = generator, [*encoders.values()], encoders
        self.listen: Callable[[], None] = lambda: None
        self._workloads = dict(workloads)
        self._generating = _Claim()
        self._claims: dict[EncoderQueue, _Claim] = {}
        self._active: list[_Claim] = []  # those of encoders that have requests
        self._leader: _Claim | None = None  # that ran last
        self._running: _Claim | None = None
        self._began = self._turn_ends = 0.0  # of the generating step that is under way
        self._served = 0.0  # the clock of `_Claim.served`
        self._spare: float | None = None  # what streams leave before their next step, if any run
        self._has_lent = False  # since that model's last step
        if generator:
            generator.listen = self._listen_in_step
            generator.is_outranked = self._is_outranked

    @property
    def busy(self) -> bool:
        generates = self.generator and self.generator.busy
        return bool(generates or any(each.jobs or each.finished for each in self.encoders))

    @property
    def idle_seconds(self) -> float:
        if any(encoder.finished for encoder in self.encoders):
            return 0.0
        due = (min(c.queue.ready_at, c.queue.times_out) for c in self._active if c.queue)
        idle = max(0.0, min(due, default=math.inf) - time.monotonic())
        if self.generator and self.generator.busy:
            return min(idle, self.generator.idle_seconds)
        return idle

    def set_workloads(self, workloads: Workloads) -> None:
        self._workloads |= workloads
        for encoder in self.encoders:
            encoder.set_workloads(workloads)
        if self.generator:
            self.generator.set_workloads(workloads)

    def submit(self, request: Request | EncodeRequest, arrived: float | None = None) -> None:
        if isinstance(request, Request):
            assert self.generator
            self.generator.submit(request, arrived)
            if self._spare and (workload := self._workloads.get(request.workload)):
                self._spare *= workload.priority > self._generating.workload.priority
            return
        now, encoder = time.monotonic(), self._by_index[request.model]
        queue = encoder.submit(request, now if arrived is None else arrived, now)
        if queue not in self._claims:
            self._claims[queue] = _Claim(encoder, queue)
        if (claim := self._claims[queue]) not in self._active:
            self._active.append(claim)
        self._note_cause(claim, now)

    def abort(self, request_id: int) -> None:
        for encoder in self.encoders:
            encoder.abort(request_id)
        if self.generator:
            self.generator.abort(request_id)

    def step(self) -> Output:
        """Work until there is something to report."""
        report_at = time.monotonic() + _REPORT_SECONDS
        while True:
            now = time.monotonic()
            claims = self._ready(now)
            output = self._run(claims, now) if claims else None
            is_over = not claims or now > report_at or any(e.finished for e in self.encoders)
            if output or is_over:
                break
            self.listen()
        output = output or (self.generator.take_output() if self.generator else Output())
        for encoder in self.encoders:
            output.finished += encoder.finished
            encoder.finished.clear()
        return output

    def _ready(self, now: float) -> list[_Claim]:
        claims = []
        for claim in list(self._active):
            assert claim.encoder and claim.queue
            claim.encoder.time_out(claim.queue, now)
            claim.workload = claim.queue.workload
            if not claim.queue.jobs:
                claim.owed = 0.0
                self._active.remove(claim)
            elif claim.queue.ready_at <= now:
                claims.append(claim)
        generator = self.generator
        if generator and generator.busy and not self._running:
            if claims:
                loads = generator.scheduler.workload_loads().items()
                names = (name for name, load in loads if load.running or load.waiting)
                workloads = (self._workloads.get(name, Workload()) for name in names)
                usual = self._generating.workload
                self._generating.workload = min(workloads, key=lambda w: w.priority, default=usual)
            if not claims or generator.is_ready:
                claims.append(self._generating)
        for claim in claims:
            claim.served = max(claim.served, self._served - _HEAD_START_SECONDS)
        return claims

    def _lead(self, claims: list[_Claim]) -> _Claim:
        def order(claim: _Claim) -> tuple[tuple[int, bool], float]:
            return claim.rank, claim.served - _TURN_SECONDS * (claim is self._leader)

        return min(claims, key=order)

    def _follower(self, claims: list[_Claim], leader: _Claim) -> tuple[_Claim, float] | None:
        """A lower claim that may run now, and for how long."""
        if leader.queue and leader.queue.step:
            return None
        lower = [claim for claim in claims if claim.rank > leader.rank]
        is_new = leader is not self._leader
        if is_new:  # it starts at once, unless leaders that take turns have long left no gap
            lower = [claim for claim in lower if claim.owed > _MOST_OWED_SECONDS / 2]
        lower.sort(key=lambda claim: (claim.owed < claim.next_seconds, claim.rank, -claim.owed))
        streams = self._spare is not None and self._generating in claims
        for claim in lower:
            seconds, is_under_streams = claim.next_seconds, streams and claim.queue is not None
            if is_under_streams and leader is self._generating and seconds <= (self._spare or 0):
                return claim, self._spare or 0
            if seconds <= claim.owed:
                if not is_under_streams:
                    return claim, seconds if is_new else claim.owed
                if not self._has_lent:  # one sublayer between two tokens, however much it is owed
                    return claim, 0.0
        return None

    def _run(self, claims: list[_Claim], now: float) -> Output | None:
        leader, output = self._lead(claims), None
        claim, allowed = self._follower(claims, leader) or (leader, math.inf)
        self._running = claim
        for each in self._active:
            self._note_cause(each, now)
        try:
            if claim.encoder and claim.queue:
                claim.encoder.run(claim.queue, now, now + min(allowed, _LISTEN_SECONDS))
            elif self.generator:
                self._began, self._turn_ends = now, now + (0 if claim is leader else allowed)
                output = self.generator.step()
        finally:
            self._running = None
        ended = time.monotonic()
        for each in self._active:
            self._note_cause(each, ended)
        self._charge(claims, leader, claim, ended - now)
        if self.generator and claim.queue:
            self.generator.scheduler.stand_aside(now, ended)
            self._spare, self._has_lent = self._spare and max(0.0, self._spare - ended + now), True
        elif self.generator:
            self._spare = self.generator.scheduler.spare_seconds() if self._active else None
            self._has_lent = False
        return output

    def _charge(self, claims: list[_Claim], leader: _Claim, ran: _Claim, seconds: float) -> None:
        if ran is not leader:
            ran.owed -= seconds
            if ran.queue:  # spare time puts nobody in debt
                ran.owed = max(0.0, ran.owed)
            return
        self._leader, self._served = leader, max(self._served, leader.served)
        leader.served += seconds
        leader.owed -= min(seconds, max(0.0, leader.owed))
        for claim in claims:
            if claim.rank > leader.rank:
                share = claim.share_under(leader)
                most = max(_MOST_OWED_SECONDS, claim.next_seconds)
                claim.owed = min(most, claim.owed + seconds * share / (1 - share))

    def _listen_in_step(self) -> None:
        self.listen()

    def _is_outranked(self) -> bool:
        """Whether the generating step that is under way should stop for an encoder."""
        if not self._active or (now := time.monotonic()) < self._turn_ends:
            return False
        own = self._generating
        served = own.served + now - self._began - _TURN_SECONDS
        return any((c.rank, c.served) < (own.rank, served) for c in self._ready(now))

    def _note_cause(self, claim: _Claim, now: float) -> None:
        """Tell a queue's clock what its requests wait for from now on."""
        assert claim.queue
        running = self._running
        cause: Cause = "prompts.ahead"
        if (ready_at := claim.queue.ready_at) > now:
            claim.queue.clock.set_cause("window", now, ready_at)
            return
        if running is None:
            cause = "step"
        elif running.encoder is not claim.encoder:
            cause = "other_model"
        elif running.workload.priority < claim.queue.workload.priority:
            cause = "priority"
        claim.queue.clock.set_cause(cause, now)
