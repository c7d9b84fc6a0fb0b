"""Chat, bulk work and a long prompt, alone and together, in turns, by `depthbatch bench`."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import numpy as np
from serving import launched

CHAT = """
[streams.chat]
rate = {rate}
requests = {chats}
input_tokens = "p50=40,p99=200,max=200"
output_tokens = {reply}
start = {lead}
"""
BULK = "[streams.bulk]\ninput_tokens = 500\noutput_tokens = 16\n"
BESIDE = CHAT + BULK + "until_others_end = true\n"
BULK_ALONE = BULK + "concurrency = {bulk}\nrequests = {bulk}\n"
STREAM = (
    "[streams.chat]\nconcurrency = 1\nrequests = 1\ninput_tokens = 20\noutput_tokens = {stream}\n"
)
LONG = """
[streams.long]
concurrency = 1
requests = 1
input_tokens = {long}
output_tokens = 1
start = {lead}
"""
# As `background`, but nothing outranks it and no step is cut short.
LARGEST_STEPS = "version = 1\n[workloads.largest]\nwindow_ms = 200\nmax_step_ms = 1e6"
CASES = {
    "chat": CHAT,
    "beside": BESIDE + 'concurrency = 40\nworkload = "background"',
    "one-class": BESIDE + "concurrency = 40",
    "held-back": BESIDE + "concurrency = 16",  # for a server that is first come, first served
    "background": BULK_ALONE + 'workload = "background"',
    "bulk": BULK_ALONE + 'workload = "largest"',
    "stream": STREAM,
    "long": LONG,
    "stream-and-long": STREAM + LONG,
}


def bench(url, case, seed, sizes):
    with tempfile.TemporaryDirectory() as folder:
        scenario, report = Path(folder, "scenario.toml"), Path(folder, "report.json")
        scenario.write_text("version = 1\n" + CASES[case].format(**sizes))
        flags = "--url", url, "--scenario", scenario, "--json", report, "--seed", str(seed)
        if case == "held-back":  # or a chat that starves would keep the run going
            flags += "--timeout", "60"
        command = [sys.executable, "-m", "depthbatch", "bench", *flags]
        command += "--warmup", "0", "--send-as", "ids"
        if (ran := subprocess.run(command, capture_output=True, text=True)).returncode:
            sys.exit(ran.stdout + ran.stderr)
        [run] = json.loads(report.read_text())["runs"]
    return run["requests"]


def busy_seconds(requests):
    """The time in which any of them was open."""
    total = reached = 0.0
    for start, end in sorted((r["scheduled_s"], r["ended_s"]) for r in requests):
        total, reached = total + max(0.0, end - max(start, reached)), max(reached, end)
    return total


def quantiles(values, *shares):
    found = np.percentile(values, shares, method="inverted_cdf")
    return " / ".join(f"{value:,.1f}" for value in found)


def gaps_during(chats, first, last):
    times = [np.array(chat["chunks_s"]) for chat in chats]
    return np.concatenate([np.diff(t)[(t[1:] > first) & (t[:-1] < last)] for t in times]) * 1000


def describe(runs):
    chats, longs = (
        [[r for r in run if r["stream"] == name and r["status"] == "ok"] for run in runs]
        for name in ("chat", "long")
    )
    parts = []
    if first := [r["ttft_ms"] for run in chats for r in run]:
        sent = sum(r["stream"] == "chat" for run in runs for r in run)
        parts.append(f"{len(first)} of {sent} chats, TTFT p50/90/99 {quantiles(first, 50, 90, 99)}")
        spans = [(run[0]["scheduled_s"], run[0]["ended_s"]) if run else (0, 1e9) for run in longs]
        gaps = np.concatenate([gaps_during(c, *s) for c, s in zip(chats, spans, strict=True)])
        parts.append(f"{len(gaps)} gaps, p50/99/max {quantiles(gaps, 50, 99, 100)}")
        parts.append(f"a chat was open for {sum(map(busy_seconds, chats)):.1f} s")
    if first := [r["ttft_ms"] for run in longs for r in run]:
        parts.append(f"the long prompt's TTFT {np.median(first):,.0f}")
    seconds = sum(max(r["ended_s"] for r in run) for run in runs)
    bulk = [r for run in runs for r in run if r["stream"] == "bulk" and r["chunks_s"]]
    if tokens := sum(r["planned_input"] + r["output_tokens"] for r in bulk):
        parts.append(f"bulk {tokens / seconds:.0f} tokens/s")
    return "; ".join([*parts, f"in {seconds:.1f} s"])


def main():
    parser = argparse.ArgumentParser(description=__doc__ + " Times are in ms.")
    parser.add_argument("target", help="a model to serve, with any other flags, or HOST:PORT")
    parser.add_argument("cases", nargs="+", choices=CASES)
    numbers = {"rounds": 2, "chats": 34, "reply": 24, "bulk": 20, "stream": 150, "long": 2000}
    for name, usual in (numbers | {"rate": 0.7, "lead": 0.5}).items():
        parser.add_argument(f"--{name}", type=type(usual), default=usual)
    given, flags = parser.parse_known_args()
    runs = defaultdict(list)
    with contextlib.ExitStack() as stack:
        url = given.target
        if not url.rpartition(":")[2].isdigit():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            (folder / "config.toml").write_text(LARGEST_STEPS)
            flags += ["--config", folder / "config.toml"]
            url, _ = stack.enter_context(launched(url, folder, "--no-prefix-caching", *flags))
        bench(url, "stream-and-long", 0, {"stream": 20, "long": 300, "lead": 0})  # to warm it
        for turn in range(given.rounds):
            for case in given.cases[:: -1 if turn % 2 else 1]:
                runs[case].append(bench(url, case, turn, vars(given)))
    for case in given.cases:
        print(f"{case}: {describe(runs[case])}")


if __name__ == "__main__":
    main()
