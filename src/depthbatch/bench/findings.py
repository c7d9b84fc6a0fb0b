"""What `plan` and `calibrate` found, for the terminal, a page, a picture and a configuration."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from depthbatch.bench import terminal
from depthbatch.bench.charts import COLOURS, Axis
from depthbatch.bench.outputs import write, write_json
from depthbatch.bench.page import render
from depthbatch.bench.report import Report
from depthbatch.bench.tables import Table

_LEFT, _RIGHT, _TOP, _BOTTOM = 64, 500, 54, 298
_LETTER_WIDTH, _LINE_HEIGHT = 7, 12


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""
    x_range: tuple[float, float] | None = None
    y_range: tuple[float, float] | None = None
    hollow: bool = False
    chosen: bool = False


@dataclass
class Plot:
    title: str
    x_title: str
    y_title: str
    lines: dict[str, list[Point]]
    log_x: bool = False
    limit: float | None = None  # of y


class Files(NamedTuple):
    json: Path | None
    html: Path | None
    svg: Path | None
    config: Path | None


@dataclass
class Findings:
    title: str
    heading: list[str]
    tables: list[Table]
    plots: list[Plot]
    advice: list[str]
    config: list[str]  # lines of TOML
    notes: list[str]
    config_file: list[str] | None = None  # if it has more than is shown, such as secrets

    def publish(self, report: Report, files: Files) -> None:
        shown = vars(self) | {
            "created": report["created"],
            "plots": [_laid_out(plot) for plot in self.plots if any(plot.lines.values())],
        }
        said = {"advice": self.advice, "config": "\n".join(self.config), "notes": self.notes}
        try:
            write_json(files.json, report | said)
            write(files.html, lambda: render("findings.html", **shown))
            write(files.svg, lambda: render("plots.svg", **shown) + "\n")
            lines = self.config_file or self.config
            write(files.config, lambda: "\n".join([*lines, ""]), private=lines != self.config)
        finally:
            terminal.print_parts(self.heading, self.tables, self.notes)
            terminal.print_lines(["", *self.advice, "", *self.config])


def _laid_out(plot: Plot) -> dict[str, Any]:
    points = [point for line in plot.lines.values() for point in line]
    xs = [value for point in points for value in (point.x, *(point.x_range or ()))]
    ys = [value for point in points for value in (point.y, *(point.y_range or ()))]
    ys += [] if plot.limit is None else [plot.limit]
    x = Axis.between(plot.x_title, min(xs), max(xs), _LEFT, _RIGHT)
    if plot.log_x:
        x = Axis.over(plot.x_title, xs, _LEFT, _RIGHT, log=True)
    y = Axis.between(plot.y_title, min(ys), max(ys), _BOTTOM, _TOP)
    lines, legend_x = [], _LEFT
    for (name, own), colour in zip(plot.lines.items(), COLOURS, strict=False):
        if own:
            lines.append({"name": name, "colour": colour, "points": own, "legend_x": legend_x})
            legend_x += 26 + _LETTER_WIDTH * len(name)
    # A label that would cover another is left to its point's tooltip.
    labels: list[tuple[float, float, str]] = []
    for point in sorted((p for p in points if p.label), key=lambda point: not point.chosen):
        left, base = x(point.x) + 6, y(point.y) - 7
        if not any(
            abs(base - other_base) < _LINE_HEIGHT
            and -_LETTER_WIDTH * len(point.label) < left - other_left < _LETTER_WIDTH * len(text)
            for other_left, other_base, text in labels
        ):
            labels.append((left, base, point.label))
    return vars(plot) | {"x": x, "y": y, "lines": lines, "labels": labels}
