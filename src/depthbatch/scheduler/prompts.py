"""How prompts share the rows that a step has for them."""

import numpy as np

from depthbatch.scheduler.job import Job

_WORTH_SHARING = 128  # tokens


def share_rows(jobs: list[Job], rows: int) -> dict[Job, int]:
    """Shortest first, so that none waits behind a long one; but the oldest may always take half.

    Those that a window gathered start together.
    """
    shares = dict.fromkeys(_gathered(jobs)[:rows], 1)
    rows -= len(shares)
    oldest = min(jobs, key=lambda job: (job.timeline.arrived, job.request.id))
    turns = [(oldest, (rows + 1) // 2)]
    turns += [(job, rows) for job in sorted(jobs, key=lambda job: job.unplanned)]
    for job, most in turns:
        if rows <= 0:
            break
        extra = min(job.unplanned - shares.get(job, 0), most, rows)
        shares[job] = shares.get(job, 0) + extra
        rows -= extra
    return shares


def _gathered(jobs: list[Job]) -> list[Job]:
    """Of those that begin with the same long text, one starts and the others then reuse it."""
    started = [job for job in jobs if job.joined]
    known = len(started)
    for job in jobs:
        if job.starts_at_once:
            part = slice(job.cursor, job.cursor + _WORTH_SHARING)
            if job.unplanned <= _WORTH_SHARING or not any(
                np.array_equal(job.tokens[part], other.tokens[part]) for other in started
            ):
                started.append(job)
    return started[known:]
