"""`depthbatch run-batch`."""

import dataclasses
import inspect
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from depthbatch.cli.serve import serve, settings_of
from depthbatch.core.errors import ConfigError, EngineError
from depthbatch.core.options import EngineOptions

if TYPE_CHECKING:
    from depthbatch.core.config import Settings
    from depthbatch.server.batches.offline import FileJob

_FROM_SERVE = {"chat_template", "config", *(f.name for f in dataclasses.fields(EngineOptions))}
_MAX_FAILED_STARTS = 3
_RESUME = "Finished results are kept: run the same command to go on."


def run_batch(
    context: typer.Context,
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", help="Requests, in OpenAI's batch format.")
    ],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="Results. A run resumes from this file.")
    ],
    model: Annotated[
        str | None, typer.Option(help="A Hugging Face name, or a folder. Default: the input's.")
    ] = None,
    **_: Any,
) -> None:
    """Run a file of requests with no server."""
    import uvloop

    from depthbatch.server.batches.disk import StorageError, storage_errors
    from depthbatch.server.batches.offline import open_job

    try:
        settings = _with_one_model(settings_of(context))
        model = model or settings.file.model
        with storage_errors(), open_job(input_file, output_file, model, settings) as job:
            if job.done:
                typer.echo(f"{job.done:,} of {job.total:,} results are there already.", err=True)
            if job.done < job.total:
                uvloop.run(_run(job, settings))
            job.journal.put_in_order()
    except (ConfigError, EngineError, StorageError) as error:
        advice = "" if isinstance(error, ConfigError) else f". {_RESUME}"
        typer.echo(f"error: {error}{advice}", err=True)
        raise typer.Exit(1) from None
    except KeyboardInterrupt:
        typer.echo(f"Interrupted. {_RESUME}", err=True)
        raise typer.Exit(130) from None
    counts = f"{job.journal.completed:,} completed, {job.journal.failed:,} failed"
    typer.echo(f"{counts}. The results are in {output_file}.", err=True)


def _with_one_model(settings: "Settings") -> "Settings":
    """A server's file may name more, but all lines run on one."""
    server = dataclasses.replace(settings.server, extra_models=())
    file = dataclasses.replace(settings.file, extra_models={})
    return dataclasses.replace(settings, server=server, file=file)


async def _run(job: "FileJob", settings: "Settings") -> None:
    from rich import progress
    from rich.console import Console

    from depthbatch.server.batches.feeder import Feeder
    from depthbatch.server.batches.lines import ServiceRunner
    from depthbatch.server.run import running_service

    columns = progress.BarColumn(), progress.MofNCompleteColumn(), progress.TimeRemainingColumn()
    bar = progress.Progress(
        *columns, "{task.fields[failed]} failed", console=Console(stderr=True), refresh_per_second=2
    )
    async with running_service(job.model, settings) as service:
        with bar:
            task = bar.add_task("", total=job.total, completed=job.done, failed=job.journal.failed)
            job.on_result = lambda: bar.update(task, completed=job.done, failed=job.journal.failed)
            await Feeder(ServiceRunner(service, _MAX_FAILED_STARTS)).feed("", job)


def _with_flags_of_serve() -> inspect.Signature:
    """Typer reads a command's flags from its signature."""
    *own, _ = inspect.signature(run_batch).parameters.values()
    shared = [p for p in inspect.signature(serve).parameters.values() if p.name in _FROM_SERVE]
    return inspect.Signature([*own, *shared])


run_batch.__signature__ = _with_flags_of_serve()  # type: ignore[attr-defined]
