"""Puts the server of one engine together."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from collections.abc import AsyncIterator
from pathlib import Path

import uvloop

from depthbatch.core.config import ConfigFile, Settings
from depthbatch.core.host import release_freed_memory
from depthbatch.core.messages import Start
from depthbatch.core.requests import check_workloads
from depthbatch.frontend.client import EngineProcess
from depthbatch.frontend.intake import Intake
from depthbatch.frontend.supervisor import Supervisor
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.server.access import Access
from depthbatch.server.accounts import Accounts
from depthbatch.server.batches import attach as batches
from depthbatch.server.batches.lines import ServiceRunner
from depthbatch.server.dispatcher import Dispatcher
from depthbatch.server.gate import guarded
from depthbatch.server.listen import Endpoint, answer_on, claimed
from depthbatch.server.monitoring.attach import accounting, request_log, watching
from depthbatch.server.monitoring.observer import Observer
from depthbatch.server.responses import attach as responses
from depthbatch.server.routes import make_app
from depthbatch.server.service import Service
from depthbatch.weights.opening import open_checkpoint

logger = logging.getLogger("depthbatch")


def serve(model: str, settings: Settings, process: EngineProcess | None = None) -> None:
    with claimed(settings.server) as (listener, state_dir):
        endpoint = _running_endpoint(model, settings, state_dir, process)
        uvloop.run(answer_on(listener, endpoint, settings))


@contextlib.asynccontextmanager
async def running_service(
    model: str, settings: Settings, process: EngineProcess | None = None
) -> AsyncIterator[Service]:
    """An engine's process, and all that it takes to answer a request but HTTP."""
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # the cores are the engine's
    server, options = settings.server, settings.engine
    access = Access(settings.file, server.api_key)
    checkpoint = open_checkpoint(model, options)
    logger.info("Loading %s. The first start on a machine also compiles the kernels.", model)
    with Supervisor(Start(checkpoint, options, access.workloads), process) as engine:
        tokenizer, template = Tokenizer(checkpoint), ChatTemplate(checkpoint, server.chat_template)
        ready = await engine.ready()
        logger.info("%s", ready.summary)
        for warning in ready.warnings:
            logger.warning("%s", warning)
        if not tokenizer.exists:
            logger.warning(
                "There is no tokenizer.json: prompts must be token ids, and text is empty."
            )
        dispatcher, intake = (
            Dispatcher(engine, options.max_num_seqs),
            Intake(ready.info, tokenizer, template),
        )
        release_freed_memory()
        pump = asyncio.create_task(dispatcher.pump())
        name, *other_names = server.model_names(model)
        try:
            yield Service(dispatcher, intake, access, name, options, other_names)
        finally:
            pump.cancel()


@contextlib.asynccontextmanager
async def _running_endpoint(
    model: str, settings: Settings, state_dir: Path, process: EngineProcess | None
) -> AsyncIterator[Endpoint]:
    async with running_service(model, settings, process) as service:
        dispatcher, access, options = service.dispatcher, service.access, settings.server

        def set_workloads(file: ConfigFile) -> None:
            info = dataclasses.replace(service.intake.info, workloads=file.workloads)
            check_workloads(info)
            service.intake.info = info
            dispatcher.engine.set_workloads(file.workloads)

        app, accounts = make_app(service), Accounts(access)
        with (
            request_log(app, state_dir, options) as journal,
            accounting(app, accounts, options) as account_for,
        ):
            async with (
                responses.attach(app, ServiceRunner(service), state_dir) as runner,
                watching(app, Observer(service, journal, options.log_text, account_for), accounts),
                batches.attach(app, runner, state_dir, service.model_name),
            ):
                outer = guarded(app, access, accounts, dispatcher.end, options)
                yield Endpoint(outer, access, dispatcher.close, set_workloads)
