"""Flags that `bench`, `plan` and `calibrate` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer

from depthbatch.core.errors import ConfigError, EngineError, RequestError
from depthbatch.core.logs import printable


def option(panel: str, metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, **more)


def traffic(metavar: str, text: str, **more: Any) -> Any:
    return option("Traffic", metavar, text, **more)


def method(metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return option("Method and output", metavar, text, *names, **more)


Text = str | None
Texts = list[str] | None
File = Path | None

Model = Annotated[str, typer.Argument(help="A Hugging Face name, or a folder.")]
EngineSettings = Annotated[
    Texts, method("KEY=VALUE", "An engine flag of serve, as threads=2. Repeatable.", "--set")
]
Scenario = Annotated[File, traffic("FILE", "Streams to mix, in TOML.")]
Dataset = Annotated[
    File, traffic("FILE", "A trace, a request log or state folder, chats, a batch or prompts.")
]
InputTokens = Annotated[Text, traffic("LENGTHS", "As 128 (default), 64-256 or p50=128,p99=2000.")]
OutputTokens = Annotated[Text, traffic("LENGTHS", "Likewise. Default: the file's, or 64.")]
LengthScale = Annotated[float | None, traffic("X", "Multiply every length.")]
Arrival = Annotated[
    Text, traffic("SHAPE", "poisson, gamma:CV or trace. Default: trace if there is one.")
]
Duration = Annotated[float | None, traffic("SECONDS", "Send for this long.")]
Workload = Annotated[Text, traffic("NAME", "The workload that requests name.")]
Seed = Annotated[int, traffic("N", "Fixes arrivals and lengths.", min=0)]
Slo = Annotated[Text, method("LIMITS", "Latency targets, as ttft=2s,tpot=50ms,gap=200ms,e2e=30s.")]
Price = Annotated[float | None, method("X", "What one server costs.")]
Json = Annotated[File, method("FILE", "Write every figure.", "--json")]
Html = Annotated[File, method("FILE", "Write a page with pictures.", "--html")]
Svg = Annotated[File, method("FILE", "Write the pictures alone.", "--svg")]
Toml = Annotated[File, method("FILE", "Write the configuration, for serve --config.", "--toml")]


@contextmanager
def reporting_errors() -> Iterator[None]:
    """Bad input exits with 2, and a failure of the engine with 1."""
    from depthbatch.bench.settings import BenchError

    try:
        yield
    except (BenchError, ConfigError, RequestError, EngineError) as error:
        typer.echo(f"Error: {printable(str(error))}", err=True)
        raise typer.Exit(1 if isinstance(error, EngineError) else 2) from None
