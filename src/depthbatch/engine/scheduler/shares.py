"""Gives a workload its `min_share` when higher priorities would take every seat, or all the cache.

While a workload is held back, it is owed its share of each step's time. Once that would pay for
half of a sequence's prompt and first tokens, the sequence gets the next free room, and is protected
from preemption. Its decode steps pay the debt off, and the protection ends with the debt.

A prompt is paid for only when its request ends. So a prompt that is lost to preemption costs the
workload nothing, and a longer prompt earns a longer run of decode steps.
"""

import numpy as np

from depthbatch.engine.scheduler.budget import Batch
from depthbatch.engine.scheduler.cost import StepCosts, Work
from depthbatch.engine.scheduler.queue import WorkloadQueue
from depthbatch.engine.scheduler.sequence import Sequence

_FIRST_TOKENS = 8


class MinShares:
    def __init__(self, costs: StepCosts) -> None:
        self._costs = costs

    def overdue(self, queue: WorkloadQueue) -> float:
        """If the workload's next request is owed a seat: how many seconds behind it is. Else 0."""
        if queue.owed <= 0 or len(queue.protected) < len(queue.seated):
            return 0.0
        if not (seqs := queue.line.next_seqs()) or not self._can_pay(queue, seqs[0]):
            return 0.0
        return (queue.owed - sum(queue.protected.values())) / (queue.workload.min_share or 1)

    def protect(self, queue: WorkloadQueue, seq: Sequence) -> None:
        queue.protected[seq] = self._prompt_seconds(seq)

    def charge(self, batch: Batch, queues: list[WorkloadQueue]) -> None:
        """Keep the accounts, for a batch that is going to run."""
        for queue in queues:
            if queue.workload.min_share and (queue.seated or queue.line or queue.owed):
                self._charge(queue, batch)
            elif queue.owed or queue.protected:  # a reload took its share away
                queue.owed, queue.protected = 0.0, {}

    def charge_prompt(self, queue: WorkloadQueue, seq: Sequence) -> None:
        """For a request that ends."""
        if seq in queue.protected and seq.joined:
            queue.owed -= queue.protected[seq]
        elif queue.owed > 0 and seq.joined:
            queue.owed = max(0.0, queue.owed - self._prompt_seconds(seq))

    def _charge(self, queue: WorkloadQueue, batch: Batch) -> None:
        seconds = batch.seconds(self._costs)
        decoding = int(np.count_nonzero(queue.seats[batch.decodes]))
        leads = bool(queue.seated) and queue.workload.priority == batch.lead
        waits = decoding < len(queue.seated) or (bool(queue.line) and queue.clock.cause != "window")
        repeats = any(seq.cursor < seq.lost and seq in queue.seated for seq in batch.chunks)
        if repeats or (waits and not leads) or queue.owed < 0:
            queue.owed += queue.workload.min_share * seconds
        if queue.owed > 0:  # time that nobody else wanted puts no workload in debt
            spent = (
                seconds * decoding / batch.work.rows if queue.seated or queue.line else queue.owed
            )
            queue.owed = max(0.0, queue.owed - spent)
        if queue.owed <= 0:
            queue.protected = {seq: cost for seq, cost in queue.protected.items() if seq.unplanned}
            return
        for seq in queue.seated:
            if seq not in queue.protected:
                if not self._can_pay(queue, seq):
                    break
                self.protect(queue, seq)

    def _can_pay(self, queue: WorkloadQueue, seq: Sequence) -> bool:
        steps = min(_FIRST_TOKENS, seq.tokens_left) * seq.request.depth
        turn = self._prompt_seconds(seq) + steps * self._costs.predict(Work(1))
        return queue.owed >= sum(queue.protected.values()) + turn / 2

    def _prompt_seconds(self, seq: Sequence) -> float:
        cached = seq.cached_tokens or (seq.cursor if seq.seat >= 0 and not seq.joined else 0)
        work = Work().with_prompt(len(seq.tokens) - cached, cached)
        return seq.request.depth * self._costs.predict(work)
