"""The one endpoint. It keeps the keys and all that is stored, and relays the rest."""

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator
from pathlib import Path
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from ray.serve.handle import DeploymentHandle
from starlette.responses import RedirectResponse

from depthbatch.core.config import ConfigFile, Settings
from depthbatch.core.errors import ConfigError, EngineError
from depthbatch.observe.record import Record
from depthbatch.replicas.fleet import Fleet
from depthbatch.replicas.metrics import merge_metrics
from depthbatch.replicas.relay import FleetRunner, Relay
from depthbatch.server.access import Access
from depthbatch.server.accounts import Accounts
from depthbatch.server.batches import attach as batches
from depthbatch.server.exchange import Exchange
from depthbatch.server.gate import guarded
from depthbatch.server.listen import Endpoint
from depthbatch.server.monitoring.attach import accounting, request_log
from depthbatch.server.monitoring.metrics import FrontRecords, key_metrics
from depthbatch.server.monitoring.recording import make_record
from depthbatch.server.responses import attach as responses
from depthbatch.server.routes import bare_app
from depthbatch.server.wire import JsonResponse


@contextlib.asynccontextmanager
async def running_front(
    model: str, settings: Settings, replicas: DeploymentHandle[Any], state_dir: Path
) -> AsyncIterator[Endpoint]:
    options, name = settings.server, settings.server.model_names(model)[0]
    access, app = Access(settings.file, options.api_key), bare_app()

    def log(exchange: Exchange, record: Record | None = None) -> None:
        if record is None:
            own_records.add(record := make_record(exchange, name, options.log_text))
        journal.add(record)
        account_for(exchange, record)

    def log_unless_relayed(exchange: Exchange) -> None:
        if exchange not in relay.relayed:
            log(exchange)

    def keep_workloads(file: ConfigFile) -> None:
        old = settings.file
        if (file.workloads, file.default_workload) != (old.workloads, old.default_workload):
            raise ConfigError("with replicas, only a restart changes workloads")

    fleet, own_records, accounts = Fleet(replicas, log), FrontRecords(), Accounts(access)
    relay = Relay(fleet, settings.engine.share_prefixes, own_records)
    app.state.describe_open = relay.describe_open
    runner = FleetRunner(relay, options.most_replicas * settings.engine.max_num_seqs)
    async with contextlib.AsyncExitStack() as stack:
        journal = stack.enter_context(request_log(app, state_dir, options))
        account_for = stack.enter_context(accounting(app, accounts, options))
        stack.push_async_callback(fleet.wait_for_records)
        _add_fleet_routes(app, fleet, relay, own_records, accounts)
        storing = await stack.enter_async_context(responses.attach(app, runner, state_dir))
        await stack.enter_async_context(batches.attach(app, storing, state_dir, lambda _: name))
        app.router.default = relay
        outer = guarded(app, access, accounts, log_unless_relayed, options, has_replicas=True)
        yield Endpoint(outer, access, fleet.close, keep_workloads)


def _add_fleet_routes(
    app: FastAPI, fleet: Fleet, relay: Relay, own_records: FrontRecords, accounts: Accounts
) -> None:
    @app.api_route("/health", methods=["GET", "HEAD"])
    async def health() -> Response:
        statuses = await fleet.check()
        is_whole = statuses and not any(status.failure for status in statuses)
        return JsonResponse(
            {
                "status": "ok" if is_whole else "degraded",
                "running": sum(status.running for status in statuses),
                "waiting": sum(status.waiting for status in statuses),
                "replicas": list(map(dataclasses.asdict, statuses)),
            }
        )

    @app.api_route("/health/live", methods=["GET", "HEAD"])
    async def live() -> Response:
        return JsonResponse({"status": "ok"})

    @app.get("/metrics")
    async def scrape(request: Request) -> Response:
        try:
            texts = dict(await fleet.poll("metrics"))
        except TimeoutError:
            raise EngineError("a replica did not answer in time") from None
        texts["front"] = own_records.metrics() + key_metrics(accounts, request.state.caller)
        text = await asyncio.to_thread(merge_metrics, texts)
        return Response(text, media_type=CONTENT_TYPE_PLAIN_0_0_4)

    @app.get("/dashboard")
    async def dashboard(request: Request) -> Response:
        """A page shows one engine, so its address must say which."""
        if not request.scope["replica"] and (statuses := await fleet.check()):
            return RedirectResponse(f"replicas/{statuses[0].name}/dashboard")
        return relay
