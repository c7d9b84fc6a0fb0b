"""What `plan` simulates, over what a real server does with the same requests.

    python benchmarks/plan_accuracy.py MODEL --rates 0.5,1 [--set KEY=VALUE ...]

Each round sends the requests all at once, and then at each rate. Costs are measured as `plan`
measures them, but the server is timed before and after every run, so that drift cancels.
"""

import argparse
from dataclasses import replace

from depthbatch.bench.command import make_loads
from depthbatch.bench.figures import look_up, summarise
from depthbatch.bench.settings import engine_fields, engine_settings
from depthbatch.bench.targets import parse_setting
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.planning.costs import Costs
from depthbatch.planning.measure import measure_model
from depthbatch.planning.rehearsal import plain, rehearse, send, serving
from depthbatch.planning.simulation import Simulation

FIGURES = (
    "output_tokens_per_s",
    "e2e_ms.p50",
    "e2e_ms.p99",
    "ttft_ms.p50",
    "ttft_ms.p99",
    "tpot_ms.p50",
)


def runs(flags):
    """For each run: its load, the machine as measured around it, and the real records."""
    settings = engine_settings(engine_fields(dict(map(parse_setting, flags.set))))
    lengths = {"input_tokens": flags.input_tokens, "output_tokens": flags.output_tokens}
    paces = [{"burst": str(flags.requests)}]
    paces += [{"rate": rate, "duration": flags.seconds} for rate in flags.rates.split(",")]
    loads = [
        make_loads(None, lengths | pace | {"send_as": "ids"}, seed)[0]
        for seed in range(flags.rounds)
        for pace in paces
    ]
    checkpoint, seconds = Checkpoint.open(flags.model), flags.measure_seconds
    machine = plain(measure_model(checkpoint, settings, loads[0].traffic, seconds))
    with serving(flags.model, machine) as server:
        before = rehearse(machine, server, seconds)
        for load in loads:
            records = send(server, load.traffic)
            after = rehearse(machine, server, seconds)
            costs = Costs._make((a + b) / 2 for a, b in zip(before, after, strict=True))
            yield load, replace(machine, costs=costs), records
            before = after


def compare(results):
    """A load's rounds are pooled, so that its p99 has samples enough."""
    pairs = {}
    for load, machine, records in results:
        pace = f"rate {load.rate:g}" if load.rate else "all at once"
        pairs.setdefault(pace, []).append((Simulation(machine, load.traffic).run(), records))
    for pace, rounds in pairs.items():
        print(f"{pace}, {sum(len(real) for _, real in rounds)} requests")
        for name in FIGURES:
            ours, theirs = (figure(runs, name) for runs in zip(*rounds, strict=True))
            ratios = [figure([own], name) / figure([real], name) for own, real in rounds]
            print(
                f"    {name}: simulated {ours:.1f} over real {theirs:.1f} is {ours / theirs:.2f}"
                f" (by round, {min(ratios):.2f} to {max(ratios):.2f})"
            )


def figure(runs, name):
    return look_up(summarise(runs, {"main": {}}, None, None), name.split("."))


def parse_flags():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rates", required=True)
    parser.add_argument("--seconds", type=float, default=10, help="of sending at each rate")
    parser.add_argument("--requests", type=int, default=24, help="that come all at once")
    parser.add_argument("--input-tokens", default="32-160")
    parser.add_argument("--output-tokens", default="16-48")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--measure-seconds", type=float, default=3)
    parser.add_argument("--set", action="append", default=[])
    return parser.parse_args()


if __name__ == "__main__":
    compare(runs(parse_flags()))
