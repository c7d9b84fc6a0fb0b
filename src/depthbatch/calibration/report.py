"""A calibration as JSON, and as tables, plots and advice."""

import json
import math
from collections.abc import Iterator

from depthbatch.bench.findings import Findings, Plot, Point
from depthbatch.bench.report import Report, stamp
from depthbatch.bench.tables import Table, number, processor
from depthbatch.calibration.choice import TUNING, Choice
from depthbatch.calibration.intervals import Interval, added_loss, figures, speedup
from depthbatch.calibration.sweep import Measurement, deeper_than_full

VERSION = 1
_FEW_TOKENS = 5000
_PLOTTED_LOSS = 15  # times the limit; a far worse setting would flatten all the others
_COLUMNS = {
    "mean_depth": ("Mean depth", ".2f"),
    "speedup": ("Speed ×", ".2f"),
    "loss": ("Loss", ".2f"),
    "added_loss": ("Added loss", ".3f"),
    "agreement": ("Agreement", ".1%"),
}


def build_report(measurements: list[Measurement], choice: Choice, settings: Report) -> Report:
    full = measurements[0]
    return {
        **stamp("depthbatch-calibrate", VERSION),
        "settings": settings,
        "passages": len(full.scores),
        "tokens": sum(len(scores.losses) for scores in full.scores),
        "rounds": len(full.seconds),
        "trials": [
            {"name": measurement.name, "fields": measurement.fields}
            | {"tokens_per_s": measurement.tokens / sum(measurement.seconds)}
            | {name: interval._asdict() for name, interval in figures(measurement, full).items()}
            | {"tuning_added_loss": added_loss(measurement, full, TUNING)._asdict()}
            for measurement in measurements
        ],
        "recommended": choice.recommended.name,
        "held_out": choice.held_out
        and choice.candidate
        and {"name": choice.candidate.name, "added_loss": choice.held_out._asdict()},
    }


def describe(
    report: Report, measurements: list[Measurement], choice: Choice, notes: list[str]
) -> Findings:
    settings = report["settings"]
    heading = [
        f"Model {settings['model']}: {settings['engine']}",
        f"Text: {report['tokens']:,} tokens of {report['passages']:,} passages from"
        f" {settings['prompts']}, decoded {settings['concurrency']} at a time",
        f"Run on {processor(report)}; {report['rounds']} interleaved rounds",
    ]
    rows = [
        {"Setting": row["name"], "Tokens/s": number(row["tokens_per_s"])}
        | {title: _spelled(Interval(**row[key]), form) for key, (title, form) in _COLUMNS.items()}
        for row in report["trials"]
    ]
    table = Table("Beside full depth: loss in nats a token, and 95% intervals", ["Setting"], rows)
    if report["tokens"] < _FEW_TOKENS:
        notes = [*notes, f"With under {_FEW_TOKENS:,} tokens, rare large losses can be missed."]
    advice = [*_advice(measurements, choice, settings["max_loss"]), *_gains(measurements)]
    config = [f"{key} = {json.dumps(value)}" for key, value in choice.recommended.fields.items()]
    if choice.recommended.exits and settings["depth"]:
        config.insert(0, f"depth = {settings['depth']}")
    plots = _plots(report, measurements)
    if sum(map(len, plots[0].lines.values())) < len(measurements):
        notes = [*notes, "The plots leave out settings with a loss far over the limit."]
    return Findings("depthbatch calibrate", heading, [table], plots, advice, config, notes)


def _spelled(interval: Interval, form: str) -> str:
    value, low, high = (format(each, "z" + form) for each in interval)
    return value if low == high else f"{value} ({low}, {high})"


def _advice(measurements: list[Measurement], choice: Choice, max_loss: float) -> Iterator[str]:
    full, candidate = measurements[0], choice.candidate
    limit = f"{max_loss:g} nats a token ({math.expm1(max_loss):.1%} in perplexity)"
    if not (candidate and choice.held_out):
        yield f"Keep full depth: no setting was surely faster, and surely within {limit}."
        return
    checked = f"On the held-out half it adds {_spelled(choice.held_out, '.3f')}"
    if choice.recommended is full:
        yield f"Keep full depth: {candidate.name} was within {limit} on half of the text."
        yield f"{checked}, so it fails the check. Calibrate on more text."
        return
    speed = _spelled(speedup(candidate, full), ".2f")
    yield f"Use {candidate.name}: {speed} times the speed of full depth, within {limit}."
    unsure = "; more text would rule out a loss over the limit" * (choice.held_out.high > max_loss)
    yield f"{checked}{unsure}."
    if choice.best_fixed and choice.best_exit:
        ratio = _spelled(speedup(choice.best_exit, choice.best_fixed), ".2f")
        verdict = "Early exits beat a fixed depth"
        if not candidate.exits:
            verdict = "A fixed depth does as well as early exits"
        yield (
            f"{verdict} here: within the limit, {choice.best_exit.name} has {ratio} times the"
            f" speed of {choice.best_fixed.name}."
        )
    elif not candidate.exits and any(measurement.exits for measurement in measurements):
        yield (
            "A fixed depth does as well as early exits here: no threshold was surely faster than"
            " full depth, and surely within the limit."
        )


def _gains(measurements: list[Measurement]) -> Iterator[str]:
    """What loops beyond the default buy, where they surely buy something."""
    full = measurements[0]
    for deeper in deeper_than_full(measurements):
        if (added := added_loss(deeper, full)).high < 0:
            saved = _spelled(Interval(-added.value, -added.high, -added.low), ".3f")
            speed = _spelled(speedup(deeper, full), ".2f")
            yield (
                f"For hard requests, {deeper.name} lowers the loss by {saved}, at {speed} times"
                f" the speed of {full.name}."
            )


def _plots(report: Report, measurements: list[Measurement]) -> list[Plot]:
    limit = report["settings"]["max_loss"]
    pairs = list(zip(measurements, report["trials"], strict=True))
    near = [(t, row) for t, row in pairs if row["added_loss"]["value"] <= _PLOTTED_LOSS * limit]
    shown = near if len(near) > len(pairs) / 2 else pairs

    def lines(x: str, y: str, scale: float = 1) -> dict[str, list[Point]]:
        found: dict[str, list[Point]] = {}
        for measurement, row in sorted(shown, key=lambda pair: (pair[0].exits, pair[0].value)):
            across, up = Interval(**row[x]), [scale * each for each in row[y].values()]
            chosen = row["name"] == report["recommended"]
            label = f"{measurement.value:g}"
            point = Point(across.value, up[0], label, across[1:], (up[1], up[2]), chosen=chosen)
            found.setdefault(measurement.fields.get("exit_criterion", "fixed depth"), []).append(
                point
            )
        return found

    depth, speed, loss = "Mean depth", "Times the speed of full depth", "Added loss, nats a token"
    agreement = lines("mean_depth", "agreement", 100)
    return [
        Plot("Loss against speed", speed, loss, lines("speedup", "added_loss"), limit=limit),
        Plot("Loss against depth", depth, loss, lines("mean_depth", "added_loss"), limit=limit),
        Plot("Speed against depth", depth, speed, lines("mean_depth", "speedup")),
        Plot("Agreement with full depth", depth, "Same best token, %", agreement),
    ]
