"""`depthbatch bench`."""

import math
from pathlib import Path
from typing import Annotated, Any

import typer


def _option(panel: str, metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, **more)


def _target(metavar: str, text: str, *names: str, **more: Any) -> Any:
    return _option("Targets", metavar, text, *names, **more)


def _traffic(metavar: str, text: str, **more: Any) -> Any:
    return _option("Traffic", metavar, text, **more)


def _method(metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return _option("Method and output", metavar, text, *names, **more)


Text = str | None
Texts = list[str] | None
File = Path | None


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
    scenario: Annotated[File, _traffic("FILE", "Streams to mix, in TOML.")] = None,
    dataset: Annotated[
        File, _traffic("FILE", "A trace, conversations, a batch or prompts.")
    ] = None,
    input_tokens: Annotated[
        Text, _traffic("LENGTHS", "As 128 (default), 64-256 or p50=128,p99=2000.")
    ] = None,
    output_tokens: Annotated[
        Text, _traffic("LENGTHS", "Likewise. Default: the file's, or 64.")
    ] = None,
    length_scale: Annotated[float | None, _traffic("X", "Multiply every length.")] = None,
    send_as: Annotated[
        Text, _traffic("FORM", "ids, text or chat. Default: chat for conversations, else text.")
    ] = None,
    rate: Annotated[
        Text, _traffic("R,...", "Requests a second. Default: the trace's, or 1.")
    ] = None,
    arrival: Annotated[
        Text, _traffic("SHAPE", "poisson, gamma:CV or trace. Default: trace if there is one.")
    ] = None,
    speedup: Annotated[Text, _traffic("X,...", "Multiply every rate, a trace's too.")] = None,
    burst: Annotated[Text, _traffic("N,...", "N at once; again and again if given a rate.")] = None,
    concurrency: Annotated[Text, _traffic("N,...", "A closed loop of N requests.")] = None,
    requests: Annotated[int | None, _traffic("N", "How many. Default: the file's, or 100.")] = None,
    duration: Annotated[float | None, _traffic("SECONDS", "Send for this long.")] = None,
    workload: Annotated[Text, _traffic("NAME", "The workload that requests name.")] = None,
    seed: Annotated[int, _traffic("N", "Fixes arrivals and lengths.", min=0)] = 0,
    slo: Annotated[
        Text, _method("LIMITS", "Latency targets, as ttft=2s,tpot=50ms,gap=200ms,e2e=30s.")
    ] = None,
    sweep: Annotated[
        bool, _method(None, "Find the highest rate that meets them.", "--sweep")
    ] = False,
    attainment: Annotated[
        float, _method("SHARE", "The share that must meet them in a sweep.")
    ] = 0.9,
    rounds: Annotated[
        int | None, _method("N", "Default: 3 with several targets, else 1.", min=1)
    ] = None,
    warmup: Annotated[int, _method("N", "Short requests sent first, uncounted.", min=0)] = 1,
    timeout: Annotated[float, _method("SECONDS", "A request fails after this long.")] = 600,
    price_per_hour: Annotated[float | None, _method("X", "What the server costs.")] = None,
    json_file: Annotated[File, _method("FILE", "Write every figure and request.", "--json")] = None,
    html_file: Annotated[File, _method("FILE", "Write a page with pictures.", "--html")] = None,
    dry_run: Annotated[bool, _method(None, "Describe the traffic, and stop.", "--dry-run")] = False,
) -> None:
    """Measure throughput and latency under realistic traffic, over HTTP or in-process."""
    flags = dict(locals())
    from depthbatch.bench import command, terminal
    from depthbatch.bench.experiment import Experiment
    from depthbatch.bench.report import build_report
    from depthbatch.bench.settings import BenchError
    from depthbatch.bench.tables import printable
    from depthbatch.bench.targets import parse_setting, parse_targets

    try:
        if not 0 < attainment <= 1:
            raise BenchError(f"--attainment is a share, above 0 and at most 1, not {attainment}")
        if not (0 < timeout < math.inf and 0 <= (price_per_hour or 0) < math.inf):
            raise BenchError("--timeout and --price-per-hour must be positive and finite")
        loads = command.make_loads(scenario, flags, seed)
        if dry_run:
            terminal.print_lines(command.preview(loads))
            return
        inputs = [scenario, *(each.stream.dataset for each in loads[0].traffic)]
        command.check_outputs([*filter(None, (json_file, html_file))], [*filter(None, inputs)])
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
            command.write_outputs(report, json_file, html_file)
        finally:
            terminal.print_report(report)
    except BenchError as error:
        typer.echo(f"Error: {printable(str(error))}", err=True)
        raise typer.Exit(2) from None
    answering = {row["target"] for row in report["summary"] if row["all"]["requests"]["ok"]}
    if experiment.stopped or len(answering) < len(specs):
        raise typer.Exit(1)
