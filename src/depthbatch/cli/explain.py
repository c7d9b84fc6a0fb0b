"""`depthbatch explain`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.core.logs import printable

_DEFAULT_PORT = 8000


def explain(
    ids: Annotated[
        list[str] | None,
        typer.Argument(
            help="One request id, or two to compare. With none, the tail of a time range.",
            metavar="[ID [ID]]",
            show_default=False,
        ),
    ] = None,
    since: Annotated[
        str | None,
        typer.Option(
            help="As 15m, 14:30, 'yesterday 09:00' or 2026-03-01T14:30Z. Default: the log's start."
        ),
    ] = None,
    until: Annotated[str | None, typer.Option(help="The same. Default: now.")] = None,
    state_dir: Annotated[
        Path | None, typer.Option(help="The server's state folder. It need not be running.")
    ] = None,
    port: Annotated[
        int | None,
        typer.Option(
            help="Read this port's default state folder. Default: 8000.", min=1, max=65535
        ),
    ] = None,
    url: Annotated[str | None, typer.Option(help="Ask a running server instead.")] = None,
    api_key: Annotated[
        str | None, typer.Option(help="For --url.", envvar="DEPTHBATCH_API_KEY")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Say where a request's time went, and which setting would change it."""
    import asyncio

    from depthbatch.core.state import default_state_dir
    from depthbatch.observe import lookup, moments, terminal

    names = ids or []
    try:
        if len(names) > 2:
            raise ConfigError(f"give one id, two or none, not {len(names)}")
        if names and (since or until):
            raise ConfigError("give ids or a time range, not both")
        if sum(each is not None for each in (state_dir, port, url)) > 1:
            raise ConfigError("give only one of --state-dir, --port and --url")
        span = moments.parse_range(since, until)
        explanation: dict[str, Any]
        if url is None:
            folder = state_dir or default_state_dir(port or _DEFAULT_PORT)
            explanation, unreadable = lookup.from_folder(folder, names, span)
            if unreadable:
                note = f"note: left out {unreadable:,} damaged or newer lines of the log"
                typer.echo(note, err=True)
        else:
            explanation = asyncio.run(lookup.from_server(url, api_key, names, span))
    except (ConfigError, RequestError) as error:
        typer.echo(f"error: {printable(str(error))}", err=True)
        raise typer.Exit(1) from None
    if as_json:
        typer.echo(json.dumps(explanation, indent=2))
    else:
        (terminal.print_many, terminal.print_one, terminal.print_two)[len(names)](explanation)
