"""How prompts share the rows that a step has left."""

from collections.abc import Iterator

from depthbatch.scheduler.job import Job


def share_rows(jobs: list[Job], rows: int) -> Iterator[tuple[Job, int]]:
    """Shortest first, so that none waits behind a long one; but the oldest may always take half.

    `jobs` are in order of arrival. The rest of the oldest's share is decided in its turn.
    """
    if not jobs or rows <= 0:
        return
    oldest = jobs[0]
    kept = min(oldest.unplanned, (rows + 1) // 2)
    rows -= kept
    for job in sorted(jobs, key=lambda job: job.unplanned):
        guaranteed = kept if job is oldest else 0
        extra = min(job.unplanned - guaranteed, rows)
        rows -= extra
        if guaranteed + extra:
            yield job, guaranteed + extra
