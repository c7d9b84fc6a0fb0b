"""Chat alone, chat beside bulk, and bulk alone, in turns, each by `depthbatch bench`.

Usage: chat_beside_bulk.py URL ROUNDS CASE [CASE ...], where a case is one of those below.
"""

import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np

CHAT = """
[streams.chat]
rate = 0.7
requests = 34
input_tokens = "p50=40,p99=200,max=200"
output_tokens = 24
start = {start}
"""
BULK = """
[streams.bulk]
concurrency = {open}
input_tokens = 500
output_tokens = 16
"""
BESIDE = CHAT.format(start=2) + BULK + "until_others_end = true\n"
CASES = {
    "chat": CHAT.format(start=0),
    "beside": BESIDE.format(open=40) + 'workload = "background"',
    "one-class": BESIDE.format(open=40),
    "held-back": BESIDE.format(open=16),  # for a server whose queue is first come, first served
    "bulk": BULK.format(open=20) + "requests = 20",  # in the first class, so with no limit on steps
}


def bench(url, case, seed):
    with tempfile.TemporaryDirectory() as folder:
        scenario, report = Path(folder, "scenario.toml"), Path(folder, "report.json")
        scenario.write_text("version = 1\n" + CASES[case])
        flags = "--url", url, "--scenario", scenario, "--json", report, "--seed", str(seed)
        if case == "held-back":  # or a chat that starves would keep the run going
            flags += "--timeout", "60"
        command = [sys.executable, "-m", "depthbatch", "bench", *flags]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        [run] = json.loads(report.read_text())["runs"]
    return run["requests"]


def busy_seconds(requests):
    """The time in which any of them was open."""
    total = reached = 0.0
    for start, end in sorted((r["scheduled_s"], r["ended_s"]) for r in requests):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total


def describe(runs):
    chats = [[r for r in run if r["stream"] == "chat"] for run in runs]
    parts = []
    if everyone := [r for run in chats for r in run]:
        served = [r for r in everyone if r["status"] == "ok"]
        first = [r["ttft_ms"] for r in served]
        gaps = np.concatenate([np.diff(r["chunks_s"]) for r in served]) * 1000
        parts.append(f"{len(served)} of {len(everyone)} chats")
        for name, values in (("TTFT", first), ("gap", gaps)):
            p50, p99 = np.percentile(values, [50, 99], method="inverted_cdf")
            parts.append(f"{name} {p50:,.0f} / {p99:,.0f} ms")
    bulk = [r for run in runs for r in run if r["stream"] == "bulk" and r["status"] == "ok"]
    if tokens := sum(r["input_tokens"] + r["output_tokens"] for r in bulk):
        seconds = sum(max(r["ended_s"] for r in run) for run in runs)
        parts.append(f"bulk {tokens / seconds:.0f} tokens/s")
    if everyone:
        parts.append(f"a chat was open for {sum(map(busy_seconds, chats)):.1f} s")
    parts.append(f"in {sum(max(r['ended_s'] for r in run) for run in runs):.1f} s")
    return "; ".join(parts)


def main(url, rounds, *cases):
    runs = defaultdict(list)
    for turn in range(int(rounds)):
        for case in cases[:: -1 if turn % 2 else 1]:
            runs[case].append(bench(url, case, turn))
            print(f"round {turn + 1}, {case}: {describe(runs[case][-1:])}", flush=True)
    for case in cases:
        print(f"{case}: {describe(runs[case])}")


if __name__ == "__main__":
    main(*sys.argv[1:])
