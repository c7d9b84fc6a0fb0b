"""Who is the cause of a sequence's time: in the queue, in a step, or left out of one."""

from collections.abc import Collection

import numpy as np

from depthbatch.core.arrays import Flags, Floats, Ints
from depthbatch.engine.scheduler.cost import StepCosts, Work
from depthbatch.engine.scheduler.queue import WorkloadQueue
from depthbatch.engine.scheduler.seating import Seating
from depthbatch.observe.stopwatch import STEP_CAUSES
from depthbatch.observe.waits import Cause, Holding

_ROW = {name: row for row, name in enumerate(STEP_CAUSES)}
# Each is a pair of rows: for others' decoding, and for their prompts.
_EQUALS, _AHEAD, _LOWER = (
    slice(_ROW[name], _ROW[name] + 2)
    for name in ("neighbours", "neighbours.ahead", "neighbours.lower")
)


def note_holders(
    waiting: WorkloadQueue,
    cause: Cause,
    now: float,
    queues: Collection[WorkloadQueue],
    seating: Seating,
) -> None:
    """Tell a queue's clock who has what it waits for: the seats, or the tokens in the cache."""
    if cause == "places.workload":
        queues = [waiting]
    by_cache = cause in ("cache", "priority") and seating.has_free_seat
    sizes = seating.lengths if by_cache else np.ones_like(seating.lengths)
    held = {queue: int(sizes[queue.seats].sum()) for queue in queues if queue.seated}
    total = sum(held.values())
    holders = [Holding(queue.name, len(queue.seated), size / total) for queue, size in held.items()]
    own = {}
    for parent in waiting.seated_choices.keys() & waiting.waiting_choices.keys():
        size = int(sizes[waiting.seats & (waiting.parents == parent)].sum())
        own[parent] = Holding(waiting.name, waiting.seated_choices[parent], size / total)
    waiting.clock.set_holders(cause, now, holders, own)


def step_shares(
    costs: StepCosts,
    work: Work,
    decoding: Ints,
    chunks: list[tuple[int, Work, bool]],
    too_late: Flags,
    queues: list[WorkloadQueue],
) -> Floats:
    """How a step's time divides among `STEP_CAUSES`, for each running sequence: [cause, seat].

    A sequence's own part is what the cost model says that it would have taken alone. `chunks` are
    a seat, its prompt's rows, and whether they repeat lost work. `too_late` came during the step.
    """
    queues = [queue for queue in queues if queue.seated]
    shares = np.zeros((len(STEP_CAUSES), len(too_late)))
    rows = np.zeros((2, len(too_late)))  # that decode, and of prompts
    others = np.zeros_like(rows)  # the parts of the step that other sequences' rows add
    whole = costs.predict(work)
    replies = costs.predict(Work(work.decodes, 0, work.decode_context)) / whole * bool(work.decodes)
    if len(decoding) + len(chunks) < sum(len(queue.seated) for queue in queues):
        running = np.logical_or.reduce([queue.seats for queue in queues])
        others[:, running & ~too_late] = [[replies], [1 - replies]]
        shares[_ROW["step"], running & too_late] = 1
    if work.decodes:
        alone = costs.predict(Work(1, 0, work.decode_context // work.decodes)) / whole
        shares[_ROW["own_reply"], decoding], rows[0, decoding] = alone, 1
        others[:, decoding] = [[replies - alone], [1 - replies]]
    prompts = costs.predict(Work(0, work.prompt_rows, 0, work.prompt_context)) / whole
    for seat, own, is_repeat in chunks:
        alone = costs.predict(own) / whole
        shares[_ROW["repeat" if is_repeat else "own_prompt"], seat] = alone
        others[:, seat], rows[1, seat] = (1 - prompts, prompts - alone), own.prompt_rows

    if len(queues) > 1 or any(len(queue.seated_choices) < len(queue.seated) for queue in queues):
        _tell_apart(shares, others, rows, queues)
    # Shorter steps help a sequence that decodes beside prompts, but not one that waits its turn.
    shares[_EQUALS] = others * (rows.any(axis=0), rows[0])
    shares[_AHEAD] = others - shares[_EQUALS]
    return shares


def _tell_apart(shares: Floats, others: Floats, rows: Floats, queues: list[WorkloadQueue]) -> None:
    """Take out of `others` what is due to other priorities, and to a request's own choices."""
    per_row = others / np.maximum(1, rows.sum(axis=1, keepdims=True) - rows)
    by_priority: dict[int, Floats] = {}
    for queue in queues:
        priority = queue.workload.priority
        by_priority[priority] = by_priority.get(priority, 0) + rows @ queue.seats
    for queue in queues:
        for priority, their_rows in by_priority.items():
            if priority != queue.workload.priority:
                theirs = per_row * their_rows[:, None] * queue.seats
                others -= theirs
                if priority < queue.workload.priority:
                    shares[_ROW["priority"]] += theirs.sum(axis=0)
                else:
                    shares[_LOWER] += theirs
        if len(queue.seated_choices) < len(queue.seated):
            seats = queue.seats.nonzero()[0]
            _, parents = np.unique(queue.parents[seats], return_inverse=True)
            totals = np.stack([np.bincount(parents, kind)[parents] for kind in rows[:, seats]])
            theirs = per_row[:, seats] * (totals - rows[:, seats])
            others[:, seats] -= theirs
            shares[_ROW["own_choices"], seats] = theirs.sum(axis=0)
