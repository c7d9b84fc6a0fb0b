"""Runs a line as any request is run, in the background workload."""

import asyncio

from depthbatch.errors import EngineError
from depthbatch.server.access import Caller
from depthbatch.server.batches.backlog import Order
from depthbatch.server.batches.results import Answer
from depthbatch.server.service import Service
from depthbatch.server.visit import Visit, new_request_id
from depthbatch.workloads import BACKGROUND

_POLL_SECONDS = 0.2


class ServiceRunner:
    def __init__(self, service: Service, max_failed_starts: int | None = None) -> None:
        self.seats = service.engine_options.max_num_seqs
        self._service, self._max_failed_starts = service, max_failed_starts

    async def wait_until_up(self) -> None:
        hub, limit = self._service.hub, self._max_failed_starts
        while True:
            try:
                return hub.check()
            except EngineError:
                if limit and hub.engine.failed_starts >= limit:
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    async def run(self, owner: str, order: Order) -> Answer:
        visit = Visit(new_request_id(), order.url, Caller(owner), body=order.body)
        return Answer(visit.id, *await self._service.complete(visit, BACKGROUND))
