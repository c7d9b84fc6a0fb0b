"""Feeds jobs to the engine, a few lines at a time."""

import asyncio
import contextlib
from typing import Protocol

from depthbatch.server.batches.backlog import Order, Ticket
from depthbatch.server.batches.limiter import Limiter
from depthbatch.server.batches.results import Answer

MAX_CRASHES = 5  # under one line, before that line is blamed


class Runner(Protocol):
    seats: int

    async def wait_until_up(self) -> None: ...

    async def run(self, owner: str, order: Order) -> Answer: ...


class Source(Protocol):
    """One job."""

    async def tickets(self, after: Ticket | None) -> list[Ticket]: ...

    async def order(self, number: int) -> Order: ...

    async def save(self, order: Order, answer: Answer) -> None: ...


class Feeder:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        # A few more than can run, so that no seat is empty while a result is saved.
        self._places = Limiter(runner.seats + max(2, runner.seats // 4))
        self._suspects = asyncio.Lock()

    async def feed(self, owner: str, source: Source) -> None:
        """Returns when every line's result is saved. Cancelling it aborts those that run."""

        async def start(ticket: Ticket) -> None:
            taken = await self._places.take(claim, ticket.places)
            task = lines.create_task(self._run(owner, source, ticket.number))
            # Not a `finally`, which a task that is cancelled before it starts never runs.
            task.add_done_callback(lambda _: self._places.give_back(claim, taken))

        try:
            async with asyncio.TaskGroup() as lines:
                with self._places.claim(owner) as claim:
                    last = None
                    while tickets := await source.tickets(last):
                        for last in tickets:
                            await start(last)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None

    async def _run(self, owner: str, source: Source, number: int) -> None:
        order = await source.order(number)
        crashes = 0
        while crashes < MAX_CRASHES:
            # Lines that were in two crashes go on singly, so that only one that kills the engine
            # is there every time.
            async with self._suspects if crashes > 1 else contextlib.nullcontext():
                await self._runner.wait_until_up()
                answer = await self._runner.run(owner, order)
            if answer.status == 503:
                crashes += 1
            elif answer.status != 429:
                break
        await source.save(order, answer)
