"""What a reader must know before trusting the figures."""

from collections.abc import Iterator

from depthbatch.bench.experiment import Experiment, Run
from depthbatch.bench.figures import look_up
from depthbatch.bench.targets import TargetSpec

LATE_MS = 20
BUSY_SHARE = 0.85
LENGTH_TOLERANCE = 0.05
SUSTAINED_SHARE = 0.8
SHARE = ("engine", "decode", "share_of_limit")
SIMULATED = {
    "random_weights": "has random weights",
    "replay_depths": "replays its exits",
    "replay_acceptance": "replays which drafts are kept",
}


def notes(experiment: Experiment) -> list[str]:
    found = [note for load in experiment.loads for each in load.traffic for note in each.notes()]
    if experiment.stopped:
        found.insert(0, f"The benchmark is incomplete: {experiment.stopped}.")
    for target in experiment.targets:
        spec = target.spec
        runs = [run for run in experiment.runs if run.target == spec.name]
        remarks = [remark for key, remark in SIMULATED.items() if spec.settings.get(key)]
        remarks += [*_generator(runs), *_requests(runs), *_sweep(experiment, spec, runs)]
        if any((look_up(run.own_figures, SHARE) or 0) > 1 for run in runs):
            remarks.append(
                "passed the limit of memory: the probe read low, or caches hold its weights"
            )
        found += [f"{spec.name} {remark}." for remark in remarks]
    if len(experiment.targets) > 1 and experiment.rounds == 1:
        found.append("One round gives ratios no spread: use --rounds 3 or more.")
    real = any(each.has_text for each in experiment.loads[0].traffic)
    if real and len(experiment.runs) > len({target.cache_key for target in experiment.targets}):
        found.append("A file's prompts went out in every run, so a prefix cache may have had them.")
    return list(dict.fromkeys(found))


def _generator(runs: list[Run]) -> Iterator[str]:
    for load in dict.fromkeys(run.load.name for run in runs if "generator" in run.own_figures):
        own = [run for run in runs if run.load.name == load]
        lags = [(r.sent - r.scheduled) * 1000 for run in own for r in run.records]
        pause, share = (
            max(look_up(run.own_figures, ["generator", name]) or 0 for run in own)
            for name in ("longest_pause_ms", "cpu_share")
        )
        signs = []
        if late := [lag for lag in lags if lag > LATE_MS]:
            signs.append(
                f"{len(late):,} of {len(lags):,} requests left late, by up to {max(late):.0f} ms"
            )
        if pause > LATE_MS:
            signs.append(f"its longest pause was {pause:.0f} ms")
        if share > BUSY_SHARE:
            signs.append(f"it used {share:.0%} of a core")
        if signs:
            where, causes = f" at {load}" if load else "", "; ".join(signs)
            yield f"looks slower than it is{where}, as the generator fell behind: {causes}"


def _requests(runs: list[Run]) -> Iterator[str]:
    records = [record for run in runs for record in run.records]
    answered = [record for record in records if record.status == "ok"]
    if faults := sum(record.status in ("refused", "failed") for record in records):
        yield (
            f"refused or failed {faults:,} of {len(records):,} requests: they count against "
            "goodput, and have no latency in the percentiles"
        )
    if any(record.output_tokens is None for record in answered):
        yield "reported no usage, so each chunk counts as one token"
    if short := sum(r.tokens != r.planned_output for r in answered if r.planned_output):
        yield f"gave {short:,} answers of another length than was asked for with ignore_eos"
    counts = [(r.planned_input, r.input_tokens) for r in answered]
    pairs = [(planned, counted) for planned, counted in counts if planned and counted]
    if pairs:
        ratio = sum(counted for _, counted in pairs) / sum(planned for planned, _ in pairs)
        if abs(ratio - 1) > LENGTH_TOLERANCE:
            yield f"counted {ratio:.2f}× the planned input tokens; --send-as ids is exact"
    chunks, tokens = sum(len(r.arrivals) for r in answered), sum(r.tokens for r in answered)
    if tokens > chunks * (1 + LENGTH_TOLERANCE):
        yield f"sent {tokens:,} tokens in {chunks:,} chunks, and gaps are between chunks"
    if preempted := sum(bool(look_up(record.timings, ["preemptions"])) for record in answered):
        yield f"preempted {preempted:,} requests, so the size of its cache shaped these figures"
    drafts = (("drafts", "made"), ("draft_n",))  # ours, and llama.cpp's
    if any(r.planned_input and look_up(r.timings, path) for r in answered for path in drafts):
        yield "speculated on made-up prompts, whose repetitive answers flatter speculation"


def _sweep(experiment: Experiment, spec: TargetSpec, runs: list[Run]) -> Iterator[str]:
    for search in experiment.searches:
        if search.target != spec.name:
            continue
        if not search.passed:
            yield "met the latency targets at no rate that was tried"
        elif not search.failed:
            yield "met the latency targets at every rate: send more requests to find its limit"
        else:
            best = experiment.loads[0].faster(search.passed)
            run = next(r for r in runs if r.round == search.round and r.load.name == best.name)
            paced = {each.stream.name for each in best.traffic if each.rate}
            records = [record for record in run.records if record.stream in paced]
            start = min(record.scheduled for record in records)
            sending = max(record.scheduled for record in records) - start
            if sending < SUSTAINED_SHARE * (max(record.ended for record in records) - start):
                yield "may not sustain its highest rate: that run was short, so send more requests"
