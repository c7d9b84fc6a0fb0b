"""Gives a workload its `min_share` when higher priorities would take every seat, or all the cache.

While a workload is held back, it is owed its share of each step's time. Once that would pay for
half of a sequence's prompt and first tokens, the sequence gets the next free room, and is protected
from preemption. Its decode steps pay the debt off, and the protection ends with the debt.

A prompt is paid for only when its request ends. So a prompt that is lost to preemption costs the
workload nothing, and a longer prompt earns a longer run of decode steps.
"""

import numpy as np

from depthbatch.scheduler.budget import Batch
from depthbatch.scheduler.cost import StepCosts, Work
from depthbatch.scheduler.job import Job
from depthbatch.scheduler.lane import Lane

_FIRST_TOKENS = 8


class MinShares:
    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs

    def overdue(self, lane: Lane) -> float:
        """If the workload's next request is owed a seat: how many seconds behind it is. Else 0."""
        if lane.owed <= 0 or len(lane.protected) < len(lane.seated):
            return 0.0
        if not (jobs := lane.line.next_jobs()) or not self._can_pay(lane, jobs[0]):
            return 0.0
        return (lane.owed - sum(lane.protected.values())) / (lane.workload.min_share or 1)

    def protect(self, lane: Lane, job: Job) -> None:
        lane.protected[job] = self._prompt_seconds(job)

    def charge(self, batch: Batch, lanes: list[Lane]) -> None:
        """Keep the accounts, for a batch that is going to run."""
        for lane in lanes:
            if lane.workload.min_share and (lane.seated or lane.line or lane.owed):
                self._charge(lane, batch)
            elif lane.owed or lane.protected:  # a reload took its share away
                lane.owed, lane.protected = 0.0, {}

    def charge_prompt(self, lane: Lane, job: Job) -> None:
        """For a request that ends."""
        if job in lane.protected and job.joined:
            lane.owed -= lane.protected[job]
        elif lane.owed > 0 and job.joined:
            lane.owed = max(0.0, lane.owed - self._prompt_seconds(job))

    def _charge(self, lane: Lane, batch: Batch) -> None:
        seconds = self._costs.predict(batch.work)
        decoding = int(np.count_nonzero(lane.seats[batch.streams]))
        leads = bool(lane.seated) and lane.workload.priority == batch.lead
        waits = decoding < len(lane.seated) or (bool(lane.line) and lane.clock.cause != "window")
        repeats = any(job.cursor < job.lost and job in lane.seated for job in batch.spans)
        if repeats or (waits and not leads) or lane.owed < 0:
            lane.owed += lane.workload.min_share * seconds
        if lane.owed > 0:  # time that nobody else wanted puts no workload in debt
            spent = seconds * decoding / batch.work.rows if lane.seated or lane.line else lane.owed
            lane.owed = max(0.0, lane.owed - spent)
        if lane.owed <= 0:
            lane.protected = {job: cost for job, cost in lane.protected.items() if job.unplanned}
            return
        for job in lane.seated:
            if job not in lane.protected:
                if not self._can_pay(lane, job):
                    break
                self.protect(lane, job)

    def _can_pay(self, lane: Lane, job: Job) -> bool:
        steps = min(_FIRST_TOKENS, job.tokens_left) * job.request.depth
        turn = self._prompt_seconds(job) + steps * self._costs.predict(Work(1))
        return lane.owed >= sum(lane.protected.values()) + turn / 2

    def _prompt_seconds(self, job: Job) -> float:
        cached = job.cached_tokens or (job.cursor if job.seat >= 0 and not job.joined else 0)
        work = Work().with_prompt(len(job.tokens) - cached, cached)
        return job.request.depth * self._costs.predict(work)
