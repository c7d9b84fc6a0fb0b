"""The `depthbatch` command. Commands import what is slow only when they run."""

from typing import Any

import typer
from typer.core import TyperGroup

from depthbatch.cli.bench import bench
from depthbatch.cli.calibrate import calibrate
from depthbatch.cli.explain import explain
from depthbatch.cli.plan import plan
from depthbatch.cli.run_batch import run_batch
from depthbatch.cli.serve import serve
from depthbatch.cli.vllm_syntax import VllmCommand


class _PlainGroup(TyperGroup):
    """Lists the commands without Rich, whose import is half of the wait for `--help`."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.rich_markup_mode = None


app = typer.Typer(
    cls=_PlainGroup, add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False
)
for command in (serve, run_batch, explain, bench, plan, calibrate):
    app.command(cls=VllmCommand if command in (serve, run_batch) else None)(command)


@app.callback()
def main() -> None:
    """An inference server for language models that re-forms its batch at every loop."""
