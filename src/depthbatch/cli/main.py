"""The `depthbatch` command. Commands import what is slow only when they run."""

import typer

from depthbatch.cli.bench import bench
from depthbatch.cli.serve import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(serve)
app.command()(bench)


@app.callback()
def main() -> None:
    """An inference server for language models that re-forms its batch at every loop."""
