"""The report as one HTML file, with no scripts and nothing to fetch."""

from importlib import resources
from typing import Any

import jinja2

from depthbatch.bench import charts
from depthbatch.bench.report import Report
from depthbatch.bench.tables import heading, number, printable, tables


def render_page(report: Report) -> str:
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_clean,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    source = resources.files("depthbatch.bench").joinpath("page.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(
        report=report,
        heading=heading(report),
        tables=tables(report),
        series=charts.series(report),
        dashes=charts.DASHES,
        against_throughput=charts.against_throughput(report),
        against_load=charts.against_load(report),
        timelines=list(charts.timelines(report)),
    )


def _clean(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 1)
    return printable(value) if type(value) is str else value  # a subclass is our own markup
