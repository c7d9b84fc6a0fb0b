"""The `depthbatch` command. Commands import what is slow only when they run."""

import typer

from depthbatch.cli.bench import bench
from depthbatch.cli.calibrate import calibrate
from depthbatch.cli.explain import explain
from depthbatch.cli.plan import plan
from depthbatch.cli.run_batch import run_batch
from depthbatch.cli.serve import serve

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
for command in (serve, run_batch, explain, bench, plan, calibrate):
    app.command()(command)


@app.callback()
def main() -> None:
    """An inference server for language models that re-forms its batch at every loop."""
