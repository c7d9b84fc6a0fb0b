"""Runs a line as any request is run, in the background workload."""

import asyncio

from depthbatch.core.errors import EngineError
from depthbatch.core.workloads import BACKGROUND
from depthbatch.server.access import Caller
from depthbatch.server.batches.backlog import Order
from depthbatch.server.batches.results import Answer
from depthbatch.server.exchange import Exchange, new_request_id
from depthbatch.server.service import Service

_POLL_SECONDS = 0.2


class ServiceRunner:
    def __init__(self, service: Service, max_failed_starts: int | None = None) -> None:
        self.seats = service.engine_options.max_num_seqs
        self._service, self._max_failed_starts = service, max_failed_starts

    async def wait_until_up(self) -> None:
        dispatcher, limit = self._service.dispatcher, self._max_failed_starts
        while True:
            try:
                return dispatcher.check()
            except EngineError:
                if limit and dispatcher.engine.failed_starts >= limit:
                    raise
            await asyncio.sleep(_POLL_SECONDS)

    async def run(self, owner: str, order: Order) -> Answer:
        exchange = Exchange(new_request_id(order.url), order.url, Caller(owner), body=order.body)
        return Answer(exchange.id, *await self._service.complete(exchange, BACKGROUND))
