"""Divides a step's time among its causes, for each request in it or left out of it."""

from depthbatch.arrays import Ints
from depthbatch.scheduler.budget import Batch
from depthbatch.scheduler.cost import StepCosts, Work
from depthbatch.scheduler.job import Job
from depthbatch.scheduler.lane import Lane
from depthbatch.timeline.stopwatch import Stopwatch
from depthbatch.timeline.waits import Cause, add_seconds


def stream_shares(costs: StepCosts, work: Work) -> tuple[float, float, float]:
    """What a stream would have taken alone, what other streams add, and what prompts add."""
    if not work.streams:
        return 0.0, 0.0, 0.0
    alone = costs.predict(Work(1, 0, work.stream_context // work.streams))
    streams = costs.predict(Work(work.streams, 0, work.stream_context))
    whole = costs.predict(work) if work.prompt_rows else streams
    return alone / whole, (streams - alone) / whole, 1 - streams / whole


def blame_span(
    costs: StepCosts, work: Work, job: Job, own: Work, is_repeat: bool, seconds: float
) -> None:
    scale, alone = seconds / costs.predict(work), costs.predict(own)
    prompts = costs.predict(Work(0, work.prompt_rows, 0, work.prompt_context))
    cause: Cause = "preemption" if is_repeat else "own_prompt"
    add_seconds(
        job.timeline.causes,
        {
            cause: alone * scale,
            "prompts": (prompts - alone) * scale,
            "neighbours": seconds - prompts * scale,
        },
    )


def blame_left_out(
    stopwatch: Stopwatch, lanes: list[Lane], batch: Batch, ran: Ints, seconds: float
) -> None:
    for lane in lanes:
        if lane.seated:
            idle = lane.seats.copy()
            idle[ran] = False
            if batch.lead is not None and lane.workload.priority > batch.lead:
                stopwatch.count_left_out(idle, "priority", seconds)
                continue
            mostly_prompts = batch.work.prompt_rows >= batch.work.streams
            stopwatch.count_left_out(idle, "prompts" if mostly_prompts else "neighbours", seconds)
