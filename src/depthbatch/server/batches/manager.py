"""Takes each job from its stored state to its end, whether it is new or was left by a crash."""

import asyncio
import contextlib
import logging
import math
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import TypeVar

from depthbatch.server.batches.backlog import Order, Ticket
from depthbatch.server.batches.bodies import NewBatch
from depthbatch.server.batches.database import open_database
from depthbatch.server.batches.disk import Chore, Damaged, Disk, StorageError
from depthbatch.server.batches.feeder import Feeder
from depthbatch.server.batches.files import Files
from depthbatch.server.batches.jobs import Job, Jobs
from depthbatch.server.batches.results import Answer

logger = logging.getLogger("depthbatch")

FIRST_RETRY_SECONDS, LAST_RETRY_SECONDS = 1.0, 30.0
CLOCK_SECONDS = 60.0  # between looks at the wall clock, which runs on while a machine sleeps

Result = TypeVar("Result")


class Manager:
    def __init__(self, disk: Disk, files: Files, jobs: Jobs, feeder: Feeder) -> None:
        self.disk, self.files, self.jobs = disk, files, jobs
        self._feeder = feeder
        self._tasks: set[asyncio.Task[None]] = set()
        self._cancels: dict[str, asyncio.Event] = {}
        # One long chore at a time for each key, so that no key's pile of jobs holds up the others.
        self._chores: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._untidy = asyncio.Event()
        self._last_refusal = -math.inf

    @classmethod
    @contextlib.asynccontextmanager
    async def running(cls, folder: Path, feeder: Feeder) -> AsyncIterator["Manager"]:
        disk = Disk()
        async with contextlib.AsyncExitStack() as stack:
            stack.callback(disk.shutdown, wait=False)
            db = await disk.call(open_database, folder)
            stack.push_async_callback(disk.call, db.close)
            files = await disk.call(Files, db, folder / "files")
            manager = cls(disk, files, Jobs(db, files), feeder)
            stack.push_async_callback(manager._stop)
            manager._spawn(manager._keep_tidy())
            for job in await disk.call(manager.jobs.unfinished):
                logger.info("Going on with %s", job["id"])
                manager._start(job)
            yield manager

    async def create(self, owner: str, model: str, new: NewBatch) -> Job:
        job = await self.disk.call(self.jobs.create, owner, model, new)
        self._start(job)
        return job

    async def cancel(self, owner: str | None, id: str) -> Job:
        job = await self.disk.call(self.jobs.cancel, owner, id)
        if cancel := self._cancels.get(id):
            cancel.set()
        return job

    async def patiently(self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Try until the disk allows it. However many wait, the log says so once."""
        seconds = FIRST_RETRY_SECONDS
        while True:
            try:
                return await attempt()
            except StorageError as error:
                if time.monotonic() - self._last_refusal > 2 * LAST_RETRY_SECONDS:
                    kept = "" if isinstance(error, Damaged) else ", with nothing lost,"
                    logger.error("Batch jobs are paused%s because %s.", kept, error)
                self._last_refusal = time.monotonic()
            await asyncio.sleep(seconds)
            seconds = min(2 * seconds, LAST_RETRY_SECONDS)

    def _start(self, job: Job) -> None:
        self._cancels[job["id"]] = asyncio.Event()
        self._spawn(self._drive(job))

    def _spawn(self, work: Awaitable[None]) -> None:
        self._tasks.add(task := asyncio.ensure_future(work))
        task.add_done_callback(self._tasks.discard)

    async def _stop(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _drive(self, job: Job) -> None:
        try:
            if job["total"] is None:
                job = await self._do(self.jobs.validate, job)
            if job["status"] == "in_progress":
                await self._feed(job)
            if job["status"] != "failed":
                await self._do(self.jobs.finalize, job)
        except Exception:
            logger.exception("%s has stopped, and goes on at the next start", job["id"])
        finally:
            del self._cancels[job["id"]]

    async def _do(self, chore: Callable[[Job], Chore], job: Job) -> Job:
        async def attempt() -> None:
            async with self._chores[job["owner"]]:
                await self.disk.finish(chore(job))

        await self.patiently(attempt)
        self._untidy.set()
        return await self.patiently(lambda: self.disk.call(self.jobs.refresh, job))

    async def _feed(self, job: Job) -> None:
        """Until all lines have run, or the job is cancelled, or it expires."""
        if time.time() >= job["expires_at"]:
            return
        feeding = asyncio.create_task(self._feeder.feed(job["owner"], _StoredJob(self, job)))
        tasks = [feeding, asyncio.create_task(self._cancels[job["id"]].wait())]
        try:
            while (left := job["expires_at"] - time.time()) > 0:
                done, _ = await asyncio.wait(
                    tasks, timeout=min(left, CLOCK_SECONDS), return_when=asyncio.FIRST_COMPLETED
                )
                if done:
                    break
            if feeding.done():
                feeding.result()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _keep_tidy(self) -> None:
        while True:
            self._untidy.clear()
            await self.patiently(lambda: self.disk.finish(self.jobs.tidy()))
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(CLOCK_SECONDS):
                    await self._untidy.wait()


class _StoredJob:
    """A job as the feeder sees it. A result that can't be saved keeps its place until it can."""

    def __init__(self, manager: Manager, job: Job) -> None:
        self._jobs, self._job, self._backlog = manager.jobs, job, manager.jobs.backlog(job)
        self._patiently, self._call = manager.patiently, manager.disk.call

    async def tickets(self, after: Ticket | None) -> list[Ticket]:
        return await self._patiently(lambda: self._call(self._backlog.tickets, after))

    async def order(self, number: int) -> Order:
        return await self._patiently(lambda: self._call(self._backlog.order, number))

    async def save(self, order: Order, answer: Answer) -> None:
        await self._patiently(lambda: self._call(self._jobs.save, self._job, order, answer))
