"""Who gets a seat, and who gives one up. The five policies differ here."""

import math
from collections.abc import Callable

from depthbatch.core.options import WHOLE_BATCH_POLICIES, Policy
from depthbatch.engine.scheduler.attribution import note_holders
from depthbatch.engine.scheduler.queue import WorkloadQueue
from depthbatch.engine.scheduler.seating import Seating
from depthbatch.engine.scheduler.sequence import Sequence
from depthbatch.engine.scheduler.shares import MinShares
from depthbatch.observe.waits import Cause

_LEAST_CHARGE = 32  # tokens, since even the shortest prompt's reply takes room


class Admission:
    def __init__(
        self,
        policy: Policy,
        seating: Seating,
        queues: dict[str, WorkloadQueue],
        shares: MinShares,
        on_seat: Callable[[Sequence], None],
        preempt: Callable[[Sequence, Cause], None],
    ) -> None:
        self.window_closes = math.inf  # the next to do so
        self._policy, self._seating, self._queues = policy, seating, queues
        self._shares, self._on_seat, self._preempt = shares, on_seat, preempt
        self._batch_closes = -math.inf

    def run(self, now: float, may_preempt: bool) -> bool:
        """Seat whom we can. False if that takes a preemption, and we may not make one now."""
        self.window_closes = math.inf
        queues = [
            queue for queue in self._queues.values() if queue.line and self._is_open(queue, now)
        ]
        gathered = [queue for queue in queues if queue.has_gathered]
        new_batch = not self._seating.seqs
        while queues:
            queue = min(queues, key=self._rank)
            if not (seqs := queue.line.next_seqs()):
                has_room = len(queue.seated) < queue.limit and self._seating.has_free_seat
                self._note_wait(queue, "schema" if has_room else self._full(queue), now)
                queues.remove(queue)
                continue
            seq, *behind = seqs
            if len(queue.seated) >= queue.limit and not self._crowder(queue, seq):
                self._note_wait(queue, self._full(queue), now)
                queues.remove(queue)
            elif self._is_whole and not self._joins_batch(queue, seq, new_batch):
                self._note_wait(queue, "batch", now)
                queues.remove(queue)
            elif len(queue.seated) < queue.limit and self._seat(queue, seq, now):
                seq.starts_at_once = queue in gathered
            elif victim := self._victim_for(queue, seq):
                if not may_preempt:
                    return False
                self._preempt(victim, self._preemption_reason(seq, victim))
            else:
                # Those behind it wait too, or the room that it needs would never come free.
                self._overtake(queue, seq, behind, now)
                self._note_lack_of_room(queues, queue, now)
                break
            queues = [queue for queue in queues if queue.line]
        return True

    def room(self, queue: WorkloadQueue) -> int:
        """How many more of a workload's requests could have a seat at once."""
        if (queue.line and queue.clock.cause not in ("window", "step", "schema")) or (
            self._is_whole and self._seating.seqs
        ):
            return 0
        priority = queue.workload.priority
        others = [other for other in self._queues.values() if other.workload.priority <= priority]
        free = len(queue.seats) - sum(len(other.seated) for other in others)
        return max(0, min(queue.limit - len(queue.seated), free))

    def least_wanted(self) -> Sequence:
        """Whose slots go when they run out: the last seated of the lowest priority."""
        return max(reversed(self._seating.seqs.values()), key=self._weakness)

    @property
    def _is_whole(self) -> bool:
        return self._policy in WHOLE_BATCH_POLICIES

    def _is_open(self, queue: WorkloadQueue, now: float) -> bool:
        closes = queue.window_closes
        if closes <= now or (self._is_whole and self._seating.seqs):
            return True
        queue.clock.set_cause("window", now, closes)
        self.window_closes = min(self.window_closes, closes)
        return False

    def _joins_batch(self, queue: WorkloadQueue, seq: Sequence, new_batch: bool) -> bool:
        if not self._seating.seqs:
            # An adaptive window starts its batch at once, and lets it fill while it runs.
            adaptive = self._policy == "dynamic" and queue.workload.adaptive_window
            window = queue.workload.window_ms / 1000 if adaptive else -math.inf
            self._batch_closes = seq.timeline.arrived + window
            return True
        in_time = seq.timeline.started is None and seq.timeline.arrived <= self._batch_closes
        return self._policy != "none" and (new_batch or (in_time and bool(queue.seated)))

    def _full(self, queue: WorkloadQueue) -> Cause:
        if self._is_whole:
            return "batch"
        return (
            "places.workload" if len(queue.seated) >= queue.limit < len(queue.seats) else "places"
        )

    def _rank(self, queue: WorkloadQueue) -> tuple[float, int, int]:
        return -self._shares.overdue(queue), queue.workload.priority, len(queue.seated)

    def _seat(self, queue: WorkloadQueue, seq: Sequence, now: float) -> bool:
        is_owed = self._shares.overdue(queue)
        if seq in queue.unstarted:
            seq.run_as(queue.overload.apply(seq.asked))
        if not self._seating.try_seat(seq):
            return False
        queue.leave_line(seq, now, served=True)
        queue.sit(seq)
        self._on_seat(seq)
        if is_owed:
            self._shares.protect(queue, seq)
        return True

    def _preemption_reason(self, seq: Sequence, victim: Sequence) -> Cause:
        if victim.request.workload == seq.request.workload:
            return "preemption.key"
        has_seat = self._seating.has_free_seat
        return "preemption.priority_cache" if has_seat else "preemption.priority_seat"

    def _victim_for(self, queue: WorkloadQueue, seq: Sequence) -> Sequence | None:
        if self._is_whole:
            return None
        if len(queue.seated) < queue.limit:
            lower = [
                other
                for other in reversed(self._seating.seqs.values())
                if self._weakness(other) > (True, queue.workload.priority)
            ]
            if lower and self._seating.would_fit_without(seq, lower):
                return max(lower, key=self._weakness)
        return self._crowder(queue, seq)

    def _crowder(self, queue: WorkloadQueue, seq: Sequence) -> Sequence | None:
        """A request of a key that has at least two seats more, so that the two never swap back."""
        held = queue.line.seats_held
        if self._is_whole or len(held) == (seq.request.owner in held):
            return None
        [(owner, most)] = held.most_common(1)
        if most < held[seq.request.owner] + 2:
            return None
        return next(other for other in reversed(queue.seated) if other.request.owner == owner)

    def _weakness(self, seq: Sequence) -> tuple[bool, int]:
        queue = self._queues[seq.request.workload]
        return seq not in queue.protected, queue.workload.priority

    def _overtake(
        self, queue: WorkloadQueue, head: Sequence, behind: list[Sequence], now: float
    ) -> None:
        """Short requests may pass one that waits for cache, up to half its length in all."""
        for seq in behind:
            overtaken = head.overtaken_tokens + max(len(seq.tokens), _LEAST_CHARGE)
            may_pass = (
                len(queue.seated) < queue.limit and seq.request.priority == head.request.priority
            )
            if may_pass and 2 * overtaken <= len(head.tokens) and self._seat(queue, seq, now):
                head.overtaken_tokens = overtaken

    def _note_lack_of_room(
        self, queues: list[WorkloadQueue], blocked: WorkloadQueue, now: float
    ) -> None:
        lacking: Cause = "cache" if self._seating.has_free_seat else "places"
        for queue in queues:
            priority = queue.workload.priority
            higher = sum(
                len(other.seated)
                for other in self._queues.values()
                if other.workload.priority < priority
            )
            outranked = blocked.workload.priority < priority or 2 * higher > len(self._seating.seqs)
            self._note_wait(queue, "priority" if outranked else lacking, now)

    def _note_wait(self, queue: WorkloadQueue, cause: Cause, now: float) -> None:
        note_holders(queue, cause, now, self._queues.values(), self._seating)
