"""`depthbatch calibrate`."""

from pathlib import Path
from typing import Annotated, Any

from depthbatch.cli import flags
from depthbatch.cli.flags import Text, method


def _text(metavar: str | None, text: str, *names: str, **more: Any) -> Any:
    return flags.option("Text", metavar, text, *names, **more)


def _sweep(metavar: str, text: str, **more: Any) -> Any:
    return flags.option("Settings to try", metavar, text, **more)


def calibrate(
    model: flags.Model,
    prompts: Annotated[Path, _text("FILE", "Prompts or chats, with answers if you have them.")],
    passages: Annotated[int, _text("N", "Use at most this many of them.", min=8)] = 256,
    max_tokens: Annotated[int, _text("N", "Tokens to score in each, at most.", min=1)] = 128,
    own_words: Annotated[
        bool, _text(None, "Score texts that have no answer, not replies to them.", "--own-words")
    ] = False,
    seed: Annotated[int, _text("N", "Fixes the replies, and what is held out.", min=0)] = 0,
    depths: Annotated[Text, _sweep("N,...", "Fixed depths. Default: up to 8, evenly.")] = None,
    thresholds: Annotated[Text, _sweep("X,...", "Default: a range for the criterion.")] = None,
    exit_criterion: Annotated[Text, _sweep("NAME", "Default: the model's first.")] = None,
    min_depth: Annotated[int | None, _sweep("N", "Loops before any exit.", min=1)] = None,
    max_loss: Annotated[float, method("NATS", "The loss that may be added to a token.")] = 0.02,
    concurrency: Annotated[int, method("N", "Requests at once.", min=1, max=4096)] = 4,
    rounds: Annotated[int, method("N", "Timed rounds, at least.", min=4, max=1000)] = 8,
    settings: flags.EngineSettings = None,
    json_file: flags.Json = None,
    html_file: flags.Html = None,
    svg_file: flags.Svg = None,
    toml_file: flags.Toml = None,
) -> None:
    """Measure what fixed depths and exit thresholds cost and gain, on your own text."""
    from depthbatch.bench.findings import Files
    from depthbatch.bench.outputs import check_outputs
    from depthbatch.bench.settings import listed
    from depthbatch.calibration.command import Calibration

    with flags.reporting_errors():
        files = Files(json_file, html_file, svg_file, toml_file)
        check_outputs(files, [prompts])
        report, findings = Calibration(
            model=model,
            prompts=prompts,
            passages=passages,
            max_tokens=max_tokens,
            own_words=own_words,
            seed=seed,
            depths=listed("--depths", depths, int),
            thresholds=listed("--thresholds", thresholds, float),
            exit_criterion=exit_criterion,
            min_depth=min_depth,
            max_loss=max_loss,
            concurrency=concurrency,
            rounds=rounds,
            engine_settings=settings or [],
        ).run()
        findings.publish(report, files)
