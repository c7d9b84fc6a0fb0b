"""Agents beside bulk work in a cache that just holds the agents: this tree against another."""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from serving import launched

AGENTS, TURNS, REPLY = 8, 10, 16
SPARE = 256  # tokens of cache, beyond the agents' last turns
SCENARIO = f"""
[streams.agents]
concurrency = {AGENTS}
requests = {AGENTS * TURNS}
turns = {TURNS}
input_tokens = {{opening}}
turn_tokens = {{turn}}
output_tokens = {REPLY}
pause = 2

[streams.bulk]
workload = "background"
concurrency = 16
input_tokens = 500
output_tokens = 16
until_others_end = true
"""


def bench(url, folder, seed, options):
    (scenario := folder / "scenario.toml").write_text(SCENARIO.format(**vars(options)))
    flags = "--url", url, "--scenario", scenario, "--json", folder / "report.json", "--seed", seed
    command = [sys.executable, "-m", "depthbatch", "bench", "--send-as=ids", *map(str, flags)]
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    [summary] = json.loads((folder / "report.json").read_text())["summary"]
    return summary["streams"]


def describe(streams):
    agents, bulk = streams["agents"], streams["bulk"]
    assert agents["requests"]["ok"] == AGENTS * TURNS, agents["errors"]
    return (
        f"a task took {agents['conversation_ms']['mean'] / 1000:.1f} s;"
        f" {agents['cached_tokens'] / agents['input_tokens']:.1%} of its prompts were cached;"
        f" median first token {agents['ttft_ms']['p50']:,.0f} ms;"
        f" bulk {bulk['input_tokens_per_s'] or 0:.0f} prompt tokens/s"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("other", type=Path, help="another checkout of this project")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="a round for each")
    parser.add_argument("--opening", type=int, default=400, help="tokens in an agent's first turn")
    parser.add_argument("--turn", type=int, default=64, help="tokens that each later one adds")
    options = parser.parse_args()
    cache = AGENTS * (options.opening + (TURNS - 1) * options.turn + REPLY) + SPARE
    trees = {"other": options.other, "this": Path(__file__).parents[1]}
    for seed in options.seeds:
        seconds = {}
        for name in list(trees)[:: -1 if seed % 2 else 1]:
            with contextlib.ExitStack() as stack:  # a new server, so that its cache is empty
                folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
                env = os.environ | {"PYTHONPATH": str(trees[name].resolve() / "src")}
                server = launched(options.model, folder, f"--kv-cache-tokens={cache}", env=env)
                streams = bench(stack.enter_context(server)[0], folder, seed, options)
            seconds[name] = streams["agents"]["conversation_ms"]["mean"]
            print(f"seed {seed}, {name}: {describe(streams)}", flush=True)
        print(f"seed {seed}: {seconds['other'] / seconds['this']:.2f} times as fast", flush=True)


if __name__ == "__main__":
    main()
