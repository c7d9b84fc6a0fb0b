"""Who gets a seat, and who gives one up. The five policies differ here."""

import math
from collections.abc import Callable

from depthbatch.options import WHOLE_BATCH_POLICIES, Policy
from depthbatch.scheduler.attribution import note_holders
from depthbatch.scheduler.job import Job
from depthbatch.scheduler.lane import Lane
from depthbatch.scheduler.seating import Seating
from depthbatch.scheduler.shares import MinShares
from depthbatch.timeline.waits import Cause

_LEAST_CHARGE = 32  # tokens, since even the shortest prompt's reply takes room


class Admission:
    def __init__(
        self,
        policy: Policy,
        seating: Seating,
        lanes: dict[str, Lane],
        shares: MinShares,
        on_seat: Callable[[Job], None],
        preempt: Callable[[Job, Cause], None],
    ) -> None:
        self.window_closes = math.inf  # the next to do so
        self._policy, self._seating, self._lanes = policy, seating, lanes
        self._shares, self._on_seat, self._preempt = shares, on_seat, preempt
        self._batch_closes = -math.inf

    def run(self, now: float, may_preempt: bool) -> bool:
        """Seat whom we can. False if that takes a preemption, and we may not make one now."""
        self.window_closes = math.inf
        lanes = [lane for lane in self._lanes.values() if lane.line and self._is_open(lane, now)]
        gathered = [lane for lane in lanes if lane.has_gathered]
        new_batch = not self._seating.jobs
        while lanes:
            lane = min(lanes, key=self._rank)
            if not (jobs := lane.line.next_jobs()):
                has_room = len(lane.seated) < lane.limit and self._seating.has_free_seat
                self._note_wait(lane, "schema" if has_room else self._full(lane), now)
                lanes.remove(lane)
                continue
            job, *behind = jobs
            if len(lane.seated) >= lane.limit and not self._crowder(lane, job):
                self._note_wait(lane, self._full(lane), now)
                lanes.remove(lane)
            elif self._is_whole and not self._joins_batch(lane, job, new_batch):
                self._note_wait(lane, "batch", now)
                lanes.remove(lane)
            elif len(lane.seated) < lane.limit and self._seat(lane, job, now):
                job.starts_at_once = lane in gathered
            elif victim := self._victim_for(lane, job):
                if not may_preempt:
                    return False
                self._preempt(victim, self._preemption_reason(job, victim))
            else:
                # Those behind it wait too, or the room that it needs would never come free.
                self._overtake(lane, job, behind, now)
                self._note_lack_of_room(lanes, lane, now)
                break
            lanes = [lane for lane in lanes if lane.line]
        return True

    def room(self, lane: Lane) -> int:
        """How many more of a workload's requests could have a seat at once."""
        if (lane.line and lane.clock.cause not in ("window", "step", "schema")) or (
            self._is_whole and self._seating.jobs
        ):
            return 0
        priority = lane.workload.priority
        others = [other for other in self._lanes.values() if other.workload.priority <= priority]
        free = len(lane.seats) - sum(len(other.seated) for other in others)
        return max(0, min(lane.limit - len(lane.seated), free))

    def least_wanted(self) -> Job:
        """Whose slots go when they run out: the last seated of the lowest priority."""
        return max(reversed(self._seating.jobs.values()), key=self._weakness)

    @property
    def _is_whole(self) -> bool:
        return self._policy in WHOLE_BATCH_POLICIES

    def _is_open(self, lane: Lane, now: float) -> bool:
        closes = lane.window_closes
        if closes <= now or (self._is_whole and self._seating.jobs):
            return True
        lane.clock.set_cause("window", now, closes)
        self.window_closes = min(self.window_closes, closes)
        return False

    def _joins_batch(self, lane: Lane, job: Job, new_batch: bool) -> bool:
        if not self._seating.jobs:
            # An adaptive window starts its batch at once, and lets it fill while it runs.
            adaptive = self._policy == "dynamic" and lane.workload.adaptive_window
            window = lane.workload.window_ms / 1000 if adaptive else -math.inf
            self._batch_closes = job.timeline.arrived + window
            return True
        in_time = job.timeline.started is None and job.timeline.arrived <= self._batch_closes
        return self._policy != "none" and (new_batch or (in_time and bool(lane.seated)))

    def _full(self, lane: Lane) -> Cause:
        if self._is_whole:
            return "batch"
        return "places.workload" if len(lane.seated) >= lane.limit < len(lane.seats) else "places"

    def _rank(self, lane: Lane) -> tuple[float, int, int]:
        return -self._shares.overdue(lane), lane.workload.priority, len(lane.seated)

    def _seat(self, lane: Lane, job: Job, now: float) -> bool:
        is_owed = self._shares.overdue(lane)
        if not self._seating.try_seat(job):
            return False
        lane.leave_line(job, now, served=True)
        lane.sit(job)
        self._on_seat(job)
        if is_owed:
            self._shares.protect(lane, job)
        return True

    def _preemption_reason(self, job: Job, victim: Job) -> Cause:
        if victim.request.workload == job.request.workload:
            return "preemption.key"
        has_seat = self._seating.has_free_seat
        return "preemption.priority_cache" if has_seat else "preemption.priority_seat"

    def _victim_for(self, lane: Lane, job: Job) -> Job | None:
        if self._is_whole:
            return None
        if len(lane.seated) < lane.limit:
            lower = [
                other
                for other in reversed(self._seating.jobs.values())
                if self._weakness(other) > (True, lane.workload.priority)
            ]
            if lower and self._seating.would_fit_without(job, lower):
                return max(lower, key=self._weakness)
        return self._crowder(lane, job)

    def _crowder(self, lane: Lane, job: Job) -> Job | None:
        """A request of a key that has at least two seats more, so that the two never swap back."""
        held = lane.line.seats_held
        if self._is_whole or len(held) == (job.request.owner in held):
            return None
        [(owner, most)] = held.most_common(1)
        if most < held[job.request.owner] + 2:
            return None
        return next(other for other in reversed(lane.seated) if other.request.owner == owner)

    def _weakness(self, job: Job) -> tuple[bool, int]:
        lane = self._lanes[job.request.workload]
        return job not in lane.protected, lane.workload.priority

    def _overtake(self, lane: Lane, head: Job, behind: list[Job], now: float) -> None:
        """Short requests may pass one that waits for cache, up to half its length in all."""
        for job in behind:
            overtaken = head.overtaken_tokens + max(len(job.tokens), _LEAST_CHARGE)
            may_pass = (
                len(lane.seated) < lane.limit and job.request.priority == head.request.priority
            )
            if may_pass and 2 * overtaken <= len(head.tokens) and self._seat(lane, job, now):
                head.overtaken_tokens = overtaken

    def _note_lack_of_room(self, lanes: list[Lane], blocked: Lane, now: float) -> None:
        lacking: Cause = "cache" if self._seating.has_free_seat else "places"
        for lane in lanes:
            priority = lane.workload.priority
            higher = sum(
                len(other.seated)
                for other in self._lanes.values()
                if other.workload.priority < priority
            )
            outranked = blocked.workload.priority < priority or 2 * higher > len(self._seating.jobs)
            self._note_wait(lane, "priority" if outranked else lacking, now)

    def _note_wait(self, lane: Lane, cause: Cause, now: float) -> None:
        note_holders(lane, cause, now, self._lanes.values(), self._seating)
