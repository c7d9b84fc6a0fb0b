"""`depthbatch plan`."""

from typing import Annotated

import typer

from depthbatch.cli import flags
from depthbatch.cli.flags import File, Text, method, traffic

DEFAULT_REQUESTS = 5000


def plan(
    model: flags.Model,
    scenario: flags.Scenario = None,
    dataset: flags.Dataset = None,
    input_tokens: flags.InputTokens = None,
    output_tokens: flags.OutputTokens = None,
    length_scale: flags.LengthScale = None,
    rate: Annotated[Text, traffic("R", "Requests a second. Default: the trace's, or 1.")] = None,
    arrival: flags.Arrival = None,
    speedup: Annotated[Text, traffic("X", "Multiply every rate, a trace's too.")] = None,
    burst: Annotated[Text, traffic("N", "They come N at once, at that mean rate.")] = None,
    requests: Annotated[
        int | None, traffic("N", "How many. Default: the file's, or 5,000.")
    ] = None,
    duration: flags.Duration = None,
    workload: flags.Workload = None,
    seed: flags.Seed = 0,
    slo: flags.Slo = None,
    attainment: Annotated[float, method("SHARE", "The share that must meet them.")] = 0.9,
    replicas: Annotated[
        int | None, method("N", "Simulate this many. Default: as few as will do.", min=1, max=10**9)
    ] = None,
    price_per_hour: flags.Price = None,
    config: Annotated[File, method("FILE", "The configuration to start from.")] = None,
    settings: flags.EngineSettings = None,
    windows: Annotated[str, method("MS,...", "The windows to try.")] = "0,20,100,500,2000",
    sample: Annotated[
        int, method("N", "Requests on which configurations are compared.", min=10)
    ] = 400,
    measure_seconds: Annotated[float, method("SECONDS", "For timing the model and a server.")] = 15,
    json_file: flags.Json = None,
    html_file: flags.Html = None,
    svg_file: flags.Svg = None,
    toml_file: flags.Toml = None,
) -> None:
    """Simulate your traffic, to choose a configuration and count the replicas that it needs."""
    typed = dict(locals())
    from depthbatch.bench.command import make_loads
    from depthbatch.bench.findings import Files
    from depthbatch.bench.outputs import check_outputs
    from depthbatch.bench.settings import BenchError, listed
    from depthbatch.bench.targets import parse_setting
    from depthbatch.planning.command import Planning

    with flags.reporting_errors():
        if not (scenario or dataset or requests or duration):
            typed["requests"] = DEFAULT_REQUESTS
        load, *others = make_loads(scenario, typed, seed)
        if others:
            raise BenchError("a plan is for one load: it tries other rates by itself")
        files = Files(json_file, html_file, svg_file, toml_file)
        inputs = [scenario, config, *(each.stream.dataset for each in load.traffic)]
        check_outputs(files, inputs)
        given = {"config": str(config)} if config else {}
        report, findings = Planning(
            model=model,
            windows_ms=listed("--windows", windows, float) or (),
            attainment=attainment,
            replicas=replicas,
            sample=sample,
            measure_seconds=measure_seconds,
            price_per_hour=price_per_hour,
        ).run(load.traffic, given | dict(map(parse_setting, settings or [])))
        findings.publish(report, files)
    if not (report["fleet"] and report["fleet"]["passes"]):
        raise typer.Exit(1)
