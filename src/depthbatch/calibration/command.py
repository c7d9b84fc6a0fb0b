"""From the flags of `depthbatch calibrate` to its findings."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from depthbatch.bench.findings import Findings
from depthbatch.bench.report import Report
from depthbatch.bench.settings import BenchError, typed_fields
from depthbatch.bench.targets import parse_setting
from depthbatch.bench.terminal import say
from depthbatch.calibration.passages import Reader
from depthbatch.core.options import EngineOptions
from depthbatch.core.workloads import INTERACTIVE, Workload
from depthbatch.weights.opening import open_checkpoint

# What would spoil the comparison, or is swept.
_OWN: dict[str, Any] = {"prefix_caching": False, "speculation": "off"}
_OWN |= dict.fromkeys(("exit_criterion", "exit_threshold", "min_depth"))
_OWN |= dict.fromkeys(("replay_depths", "replay_acceptance"))
# No window, and no limit on a step.
_WORKLOADS = {INTERACTIVE: Workload()}


@dataclass(kw_only=True)
class Calibration:
    model: str
    prompts: Path
    passages: int
    max_tokens: int
    own_words: bool
    seed: int
    depths: Sequence[int] | None
    thresholds: Sequence[float] | None
    exit_criterion: str | None
    min_depth: int | None
    max_loss: float
    concurrency: int
    rounds: int
    engine_settings: list[str]

    def run(self) -> tuple[Report, Findings]:
        if not 0 < self.max_loss <= 10:
            raise BenchError(f"--max-loss is in nats, above 0 and at most 10, not {self.max_loss}")
        given = typed_fields(EngineOptions, dict(map(parse_setting, self.engine_settings)))
        if taken := given.keys() & _OWN.keys():
            raise BenchError(f"--set cannot change {min(taken)}: calibration sets it")
        given.setdefault("max_num_seqs", self.concurrency)
        options = EngineOptions(**given | _OWN)
        checkpoint = open_checkpoint(self.model, options)
        reader = Reader(self.prompts, checkpoint, self.own_words)

        # These import torch, and bad input should not wait for that.
        from depthbatch.calibration.choice import choose
        from depthbatch.calibration.forcing import Scorer
        from depthbatch.calibration.replies import with_replies
        from depthbatch.calibration.report import build_report, describe
        from depthbatch.calibration.sweep import (
            deeper_than_full,
            make_measurements,
            run_measurements,
        )
        from depthbatch.engine.build import build_engine

        loaded = build_engine(checkpoint, options, workloads=_WORKLOADS)
        info = loaded.info
        deepest = options.depth or info.max_depth
        measurements = make_measurements(
            info, self.depths, self.thresholds, self.exit_criterion, self.min_depth, deepest
        )
        passages = reader.passages(
            self.passages, self.max_tokens, info.context, info.vocabulary, self.seed
        )
        scorer = Scorer(loaded, self.concurrency)
        for measurement in measurements:
            scorer.check(measurement.fields)
        notes = ["The weights are random, so losses mean nothing."] * options.random_weights
        if not all(passage.scored for passage in passages):
            if deeper := deeper_than_full(measurements):
                notes.append(
                    f"No depth can beat {measurements[0].name} on its own replies. To judge deeper"
                    f" ones, give answers, or --set depth={deeper[0].value:g}."
                )
            say("Replying at full depth")
            ends = reader.turn_ends(info)
            passages = with_replies(loaded, passages, self.max_tokens, ends, self.seed)
        run_measurements(scorer, measurements, passages, self.concurrency, self.rounds, say)
        choice = choose(measurements, self.max_loss)
        settings = vars(self) | {"prompts": self.prompts.name, "engine": loaded.summary}
        report = build_report(measurements, choice, settings | {"depth": options.depth})
        return report, describe(report, measurements, choice, notes + reader.notes)
