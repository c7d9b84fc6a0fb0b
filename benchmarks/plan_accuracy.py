"""What `plan` simulates, over what a real server does with the same requests.

    python benchmarks/plan_accuracy.py MODEL --rates 0.5,1 [--set KEY=VALUE ...]

Each round sends the requests all at once, and then at each rate. Costs are measured as `plan`
measures them, but the server is timed before and after every run, so that drift cancels.
"""

import argparse
import statistics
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

FIGURES = ("output_tokens_per_s", "e2e_ms.p50", "ttft_ms.p50", "tpot_ms.p50")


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
    ratios = {}
    for load, machine, records in results:
        pace = f"rate {load.rate:g}" if load.rate else "all at once"
        both = Simulation(machine, load.traffic).run(), records
        simulated, real = (summarise([each], {"main": {}}, None, None) for each in both)
        for name in FIGURES:
            ours, theirs = (look_up(each, name.split(".")) for each in (simulated, real))
            ratios.setdefault((pace, name), []).append(ours / theirs)
            print(f"{pace}, {name}: simulated {ours:.1f}, real {theirs:.1f}", flush=True)
    print("\nSimulated over real: median (least to greatest)")
    for (pace, name), own in ratios.items():
        print(f"{pace}, {name}: {statistics.median(own):.2f} ({min(own):.2f} to {max(own):.2f})")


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
