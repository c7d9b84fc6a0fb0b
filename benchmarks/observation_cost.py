"""Throughput and CPU time with and without timings, causes, the log, metrics and the page.

    python benchmarks/observation_cost.py MODEL [flags of bench]

One server takes both kinds of round, since two copies of a model can differ by more than this
costs. For requests of the workload "bare", both of its processes swap all of that for stubs.
Meanwhile the page's data is fetched every second, and the metrics every five.

CPU time is less noisy than throughput. The engine's is counted outside the model's kernels.
"""

import itertools
import json
import math
import os
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

from serving import launched

KINDS = "bare", "watched"
FOLDER = "OBSERVATION_COST_FOLDER"  # where each process leaves its CPU seconds, by kind


def switch_on(owner, workload_of, stubs, role, cpu_clock):
    """Make each call of `owner.submit` put in the real parts or the stubs, by its workload."""
    real, submit = {place: getattr(*place) for place in stubs}, owner.submit
    spent, kind, since = dict.fromkeys(KINDS, 0.0), None, 0.0

    def count(next_kind):
        nonlocal kind, since
        now = cpu_clock()
        if kind in spent:
            spent[kind] += now - since
        kind, since = next_kind, now

    def switching(self, request, *more, **keywords):
        if workload_of(request) != kind:
            count(workload_of(request))
            for place, part in (stubs if kind == "bare" else real).items():
                setattr(*place, part)
            Path(os.environ[FOLDER], role).write_text(json.dumps(spent))
        return submit(self, request, *more, **keywords)

    owner.submit = switching


def nothing(*_):
    return None


def front():
    from depthbatch.server.dispatcher import Dispatcher
    from depthbatch.server.monitoring import attach

    stubs = {
        (attach.Observer, "on_step"): nothing,
        (attach.Observer, "on_end"): nothing,
        (attach.Metrics, "text"): lambda _: b"",
        (attach, "page_data"): nothing,
    }
    switch_on(Dispatcher, lambda exchange: exchange.workload, stubs, "front", time.process_time)
    popen = subprocess.Popen

    def start_engine(command, **settings):
        return popen([sys.executable, __file__, "engine", command[-1]], **settings)

    subprocess.Popen = start_engine
    runpy.run_module("depthbatch", run_name="__main__")


def engine():
    from depthbatch.engine.runner.host import HostRunner
    from depthbatch.engine.scheduler import scheduler

    run, in_runner = HostRunner.run, 0.0

    def timed_run(self, plan):
        nonlocal in_runner
        in_runner -= time.thread_time()
        report = run(self, plan)
        in_runner += time.thread_time()
        return report

    def cpu_clock():
        return time.thread_time() - in_runner

    HostRunner.run = timed_run
    stubs = {
        (scheduler, "step_shares"): nothing,
        (scheduler.Stopwatch, "count"): lambda self, _, __, now, *___: setattr(self, "now", now),
        (scheduler.Scheduler, "take_trace"): nothing,
    }
    switch_on(scheduler.Scheduler, lambda request: request.workload, stubs, "engine", cpu_clock)
    runpy.run_module("depthbatch.engine.worker", run_name="__main__")


def measure(folder, model, *flags):
    os.environ[FOLDER] = str(folder)
    config, report = folder / "config.toml", folder / "report.json"
    config.write_text('speculation = "off"\n[workloads.bare]\n[workloads.watched]')
    with launched(model, folder, f"--config={config}", program=(__file__, "front")) as (url, _):
        complete(url, max_tokens=16)  # of neither kind, so that neither pays for a cold start
        variants = [f"--variant=body.workload={name}" for name in KINDS]
        bench = ["bench", f"--url={url}", f"--json={report}", *variants, *flags]
        with subprocess.Popen([sys.executable, "-m", "depthbatch", *bench]) as load:
            paths = itertools.cycle([["dashboard/data", "metrics"], *[["dashboard/data"]] * 4])
            while load.poll() is None:
                for path in next(paths):
                    urllib.request.urlopen(f"{url}/{path}").read()
                time.sleep(1)
        complete(url, max_tokens=1)  # closes the last round's count
    summarize(folder, json.loads(report.read_text())["runs"])


def complete(url, **fields):
    body = json.dumps({"prompt": "def"} | fields).encode()
    urllib.request.urlopen(f"{url}/v1/completions", body).read()


def summarize(folder, runs):
    rounds = {}
    for run in runs:
        rate = run["all"]["output_tokens_per_s"]
        rounds.setdefault(run["round"], {})["watched" in run["target"]] = rate
    logs = sorted(math.log(rates[True] / rates[False]) for rates in rounds.values())
    margin = 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    print(
        f"\nThroughput, watched over bare: {math.exp(statistics.fmean(logs)):.3f} ± {margin:.3f}"
        f" (2 standard errors); {len(logs)} rounds, from {math.exp(logs[0]):.3f}"
        f" to {math.exp(logs[-1]):.3f}"
    )
    seconds = sum(run["all"]["duration_s"] for run in runs if "watched" in run["target"])
    for role in ("engine", "front"):
        bare, watched = json.loads((folder / role).read_text()).values()
        print(
            f"CPU of the {role}: {bare:.3f} s bare, {watched:.3f} s watched. The difference is"
            f" {(watched - bare) / seconds:.2%} of one core over the {seconds:.1f} s watched."
        )


if __name__ == "__main__":
    if role := {"front": front, "engine": engine}.get(sys.argv[1]):
        del sys.argv[1]
        role()
    else:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), *sys.argv[1:])
