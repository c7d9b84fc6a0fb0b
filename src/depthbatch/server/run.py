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
from depthbatch.core.protocol import ModelInfo
from depthbatch.core.requests import check_workloads
from depthbatch.frontend.client import EngineProcess
from depthbatch.frontend.encoding import EncoderIntake
from depthbatch.frontend.intake import Intake
from depthbatch.frontend.supervisor import Supervisor
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.server.access import Access
from depthbatch.server.accounts import Accounts
from depthbatch.server.batches import attach as batches
from depthbatch.server.batches.lines import ServiceRunner
from depthbatch.server.dispatcher import Dispatcher
from depthbatch.server.exchange import task_of
from depthbatch.server.gate import guarded
from depthbatch.server.listen import Endpoint, answer_on, claimed
from depthbatch.server.models import Models, ServedModel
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
    wanted = settings.models(model)
    opened = [(open_checkpoint(each.source, each.options), each.options) for each in wanted]
    sources = ", ".join(each.source for each in wanted)
    logger.info("Loading %s. The first start on a machine also compiles the kernels.", sources)
    with Supervisor(Start(*opened[0], access.workloads, tuple(opened[1:])), process) as engine:
        # While the engine loads.
        texts = [
            (Tokenizer(checkpoint), ChatTemplate(checkpoint, each.chat_template))
            for each, (checkpoint, _) in zip(wanted, opened, strict=True)
        ]
        ready, served = await engine.ready(), []
        for index, (each, info) in enumerate(zip(wanted, ready.infos, strict=True)):
            logger.info("%s", ready.summaries[index])
            tokenizer, template = texts[index]
            intake: Intake | EncoderIntake = (
                Intake(info, tokenizer, template)
                if isinstance(info, ModelInfo)
                else EncoderIntake(opened[index][0], info, each.chat_template)
            )
            served.append(ServedModel(index, each.names, intake, template))
            if not served[-1].tokenizer.exists:
                logger.warning(
                    "There is no tokenizer.json: prompts must be token ids, and text is empty."
                )
        for warning in ready.warnings:
            logger.warning("%s", warning)
        del texts  # an encoder has set up a tokenizer of its own
        models = Models(served)
        dispatcher = Dispatcher(engine, options.max_num_seqs, models.usual().index)
        release_freed_memory()
        pump = asyncio.create_task(dispatcher.pump())
        try:
            yield Service(dispatcher, models, access, options)
        finally:
            pump.cancel()


@contextlib.asynccontextmanager
async def _running_endpoint(
    model: str, settings: Settings, state_dir: Path, process: EngineProcess | None
) -> AsyncIterator[Endpoint]:
    async with running_service(model, settings, process) as service:
        dispatcher, access, options = service.dispatcher, service.access, settings.server

        def set_workloads(file: ConfigFile) -> None:
            if isinstance(intake := service.models.usual().intake, Intake):
                info = dataclasses.replace(intake.info, workloads=file.workloads)
                check_workloads(info)
                intake.info = info
            dispatcher.engine.set_workloads(file.workloads)

        def model_for(route: str) -> str:
            return service.models.usual(task_of(route)).name

        app, accounts = make_app(service), Accounts(access)
        with (
            request_log(app, state_dir, options) as journal,
            accounting(app, accounts, options) as account_for,
        ):
            async with (
                responses.attach(app, ServiceRunner(service), state_dir) as runner,
                watching(app, Observer(service, journal, options.log_text, account_for), accounts),
                batches.attach(app, runner, state_dir, model_for),
            ):
                outer = guarded(app, access, accounts, dispatcher.end, options)
                yield Endpoint(outer, access, dispatcher.close, set_workloads)
