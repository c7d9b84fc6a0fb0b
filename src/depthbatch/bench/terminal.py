"""The progress bar and the terminal's tables."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import box, progress
from rich.console import Console
from rich.table import Table as Grid
from rich.text import Text

from depthbatch.bench.experiment import Load
from depthbatch.bench.report import Report
from depthbatch.bench.schedule import Schedule
from depthbatch.bench.tables import Table, heading, result, tables
from depthbatch.core.logs import printable

REDRAW_EVERY = 0.5  # drawing takes time from the measurement


@contextmanager
def watch(title: str, load: Load, schedule: Schedule) -> Iterator[Callable[[], None]]:
    console = Console(stderr=True)
    if not console.is_terminal:
        say(f"Running {title}")
        yield lambda: None
        return
    counts = [each.count for each in load.traffic if not each.stream.until_others_end]
    fillers = {each.stream.name for each in load.traffic if each.stream.until_others_end}
    bar = progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TextColumn("{task.fields[open]} in flight"),
        progress.TimeElapsedColumn(),
        console=console,
        auto_refresh=False,
    )
    total = sum(filter(None, counts)) if all(counts) else None
    task, drawn = bar.add_task(printable(title), total=total, open=0), 0.0

    def tick() -> None:
        nonlocal drawn
        if schedule.done or time.monotonic() - drawn > REDRAW_EVERY:
            ended = sum(n for name, n in schedule.finished.items() if name not in fillers)
            bar.update(task, completed=ended, open=len(schedule.open), refresh=True)
            drawn = time.monotonic()

    with bar:
        yield tick
        tick()


def print_report(report: Report) -> None:
    print_parts([*result(report), "", *heading(report)], tables(report), report["notes"])


def print_parts(top: list[str], parts: list[Table], notes: list[str]) -> None:
    console = Console()
    if not console.is_terminal:
        console.width = 160
    print_lines(top)
    for table in parts:
        drawn = Grid(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for name in table.columns:
            is_label = name in table.labels
            drawn.add_column(_text(name), justify="left" if is_label else "right", overflow="fold")
        for row in table.cells():
            drawn.add_row(*map(_text, row))
        console.print(Text("\n") + _text(table.title), style="bold")
        console.print(drawn)
        if table.footnote:
            console.print(_text(table.footnote), style="dim")
    if notes:
        console.print("\nNotes", style="bold")
    print_lines([f"- {note}" for note in notes])


def say(progress: str) -> None:
    Console(stderr=True).print(_text(progress), soft_wrap=True)


def print_lines(lines: list[str]) -> None:
    for line in lines:
        Console().print(_text(line), soft_wrap=True)


def _text(text: str) -> Text:
    """Never markup, and never beyond what the terminal can encode."""
    encoding = sys.stdout.encoding or "utf-8"
    return Text(printable(text).encode(encoding, "backslashreplace").decode(encoding))
