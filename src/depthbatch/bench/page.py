"""The report as one HTML file, with no scripts and nothing to fetch."""

from typing import Any

import jinja2

from depthbatch.bench import charts
from depthbatch.bench.report import Report
from depthbatch.bench.tables import heading, number, result, tables
from depthbatch.core.logs import printable


def render_page(report: Report) -> str:
    return render(
        "bench.html",
        title="depthbatch bench",
        report=report,
        created=report["created"],
        notes=report["notes"],
        result=result(report),
        heading=heading(report),
        tables=tables(report),
        series=charts.series(report),
        dashes=charts.DASHES,
        against_throughput=charts.against_throughput(report),
        against_load=charts.against_load(report),
        timelines=list(charts.timelines(report)),
    )


def render(template: str, **values: Any) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("depthbatch.bench"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_clean,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["number"] = number
    return environment.get_template(template).render(values)


def _clean(value: Any) -> Any:
    if isinstance(value, float):
        return round(value, 1)
    return printable(value) if type(value) is str else value  # a subclass is our own markup
