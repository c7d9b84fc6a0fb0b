"""`depthbatch bench`."""

import math
from typing import Annotated, Any

import typer

from depthbatch.cli import flags
from depthbatch.cli.flags import Text, Texts, method, traffic


def _target(metavar: str, text: str, *names: str, **more: Any) -> Any:
    return flags.option("Targets", metavar, text, *names, **more)


def bench(
    url: Annotated[
        Texts,
        _target("URL", "An OpenAI-compatible server; KEY=VALUE may follow. Repeatable.", "--url"),
    ] = None,
    engine: Annotated[
        Texts, _target("MODEL", "A model to run in-process; KEY=VALUE may follow. Repeatable.")
    ] = None,
    settings: Annotated[
        Texts,
        _target(
            "KEY=VALUE", "For all targets: an engine option, or body.FIELD. Repeatable.", "--set"
        ),
    ] = None,
    variant: Annotated[
        Texts, _target("SETTINGS", "Run each target with these, as 'depth=2 name=two'. Repeatable.")
    ] = None,
    model: Annotated[
        Text, _target("NAME", "The model to ask for. Default: the first listed.")
    ] = None,
    api_key: Annotated[
        Text, _target("KEY", "Sent to servers.", envvar="DEPTHBATCH_API_KEY")
    ] = None,
    scenario: flags.Scenario = None,
    dataset: flags.Dataset = None,
    input_tokens: flags.InputTokens = None,
    output_tokens: flags.OutputTokens = None,
    length_scale: flags.LengthScale = None,
    send_as: Annotated[
        Text, traffic("FORM", "ids, text, chat or embedding. Default: text, or chat for chats.")
    ] = None,
    texts: Annotated[int | None, traffic("N", "In each request for embeddings.")] = None,
    rate: Annotated[
        Text, traffic("R,...", "Requests a second. Default: the trace's, or 1.")
    ] = None,
    arrival: flags.Arrival = None,
    speedup: Annotated[Text, traffic("X,...", "Multiply every rate, a trace's too.")] = None,
    burst: Annotated[Text, traffic("N,...", "N at once; again and again if given a rate.")] = None,
    concurrency: Annotated[Text, traffic("N,...", "A closed loop of N requests.")] = None,
    requests: Annotated[int | None, traffic("N", "How many. Default: the file's, or 100.")] = None,
    duration: flags.Duration = None,
    workload: flags.Workload = None,
    seed: flags.Seed = 0,
    slo: flags.Slo = None,
    sweep: Annotated[
        bool, method(None, "Find the highest rate that meets them.", "--sweep")
    ] = False,
    attainment: Annotated[
        float, method("SHARE", "The share that must meet them in a sweep.")
    ] = 0.9,
    rounds: Annotated[
        int | None, method("N", "Default: 3 with several targets, else 1.", min=1)
    ] = None,
    warmup: Annotated[int, method("N", "Short requests sent first, uncounted.", min=0)] = 1,
    timeout: Annotated[float, method("SECONDS", "A request fails after this long.")] = 600,
    price_per_hour: flags.Price = None,
    json_file: flags.Json = None,
    html_file: flags.Html = None,
    dry_run: Annotated[bool, method(None, "Describe the traffic, and stop.", "--dry-run")] = False,
) -> None:
    """Measure throughput and latency under realistic traffic, over HTTP or in-process."""
    typed = dict(locals())
    from depthbatch.bench import command, outputs, terminal
    from depthbatch.bench.experiment import Experiment
    from depthbatch.bench.page import render_page
    from depthbatch.bench.report import build_report
    from depthbatch.bench.settings import BenchError, check_goals
    from depthbatch.bench.targets import parse_setting, parse_targets

    with flags.reporting_errors():
        check_goals(attainment, price_per_hour)
        if not 0 < timeout < math.inf:
            raise BenchError("--timeout must be positive and finite")
        loads = command.make_loads(scenario, typed, seed)
        if dry_run:
            terminal.print_lines(command.preview(loads))
            return
        inputs = [scenario, *(each.stream.dataset for each in loads[0].traffic)]
        outputs.check_outputs([json_file, html_file], inputs)
        shared = {"model": model, "api_key": url and api_key}
        given = {key: value for key, value in shared.items() if isinstance(value, str)}
        given |= map(parse_setting, settings or [])
        specs = parse_targets(url or [], engine or [], given, variant or [])
        experiment = Experiment(
            command.make_targets(specs, timeout),
            loads,
            rounds=rounds or (3 if len(specs) > 1 else 1),
            warmup=warmup,
            sweep=sweep,
            attainment=attainment,
            price_per_hour=price_per_hour,
            watch=terminal.watch,
        )
        experiment.run()
        report = build_report(experiment)
        try:
            outputs.write_json(json_file, report)
            outputs.write(html_file, lambda: render_page(report))
        finally:
            terminal.print_report(report)
    answering = {row["target"] for row in report["summary"] if row["all"]["requests"]["ok"]}
    if experiment.stopped or len(answering) < len(specs):
        raise typer.Exit(1)
