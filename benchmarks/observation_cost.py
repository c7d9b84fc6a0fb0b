"""Throughput with and without timings, causes, the log, metrics and the page, by `bench`.

    python benchmarks/observation_cost.py MODEL [flags of bench]

One server takes both kinds of round, since two copies of a model can differ by more than this
costs. For requests of the workload "bare", both of its processes swap all of that for stubs.
Meanwhile the page's data is fetched every second, and the metrics every five.
"""

import itertools
import json
import math
import re
import runpy
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path


def switch_on(owner, name, workload_of, stubs):
    """Make each call of `owner.name` put in the real parts or the stubs, by its workload."""
    real, submit = {place: getattr(*place) for place in stubs}, getattr(owner, name)

    def switching(self, request, *more, **keywords):
        for place, part in (stubs if workload_of(request) == "bare" else real).items():
            setattr(*place, part)
        return submit(self, request, *more, **keywords)

    setattr(owner, name, switching)


def nothing(*_):
    return None


def front():
    from depthbatch.server.hub import Hub
    from depthbatch.server.observe import attach

    stubs = {
        (attach.Observer, "on_step"): nothing,
        (attach.Observer, "on_end"): nothing,
        (attach.Metrics, "text"): nothing,
        (attach, "board"): nothing,
    }
    switch_on(Hub, "submit", lambda visit: visit.workload, stubs)
    popen = subprocess.Popen

    def start_engine(command, **settings):
        return popen([sys.executable, __file__, "engine", command[-1]], **settings)

    subprocess.Popen = start_engine
    runpy.run_module("depthbatch", run_name="__main__")


def engine():
    from depthbatch.scheduler import scheduler

    stubs = {
        (scheduler, "stream_shares"): nothing,
        (scheduler, "blame_span"): nothing,
        (scheduler, "blame_left_out"): nothing,
        (scheduler.Stopwatch, "count_step"): lambda self, _, now, *__: setattr(self, "now", now),
        (scheduler.Scheduler, "take_trace"): nothing,
    }
    switch_on(scheduler.Scheduler, "submit", lambda request: request.workload, stubs)
    runpy.run_module("depthbatch.engine.worker", run_name="__main__")


def measure(folder, model, *flags):
    config, report = folder / "config.toml", folder / "report.json"
    config.write_text('state_dir = "."\nspeculation = "off"\n[workloads.bare]\n[workloads.watched]')
    serve = [sys.executable, __file__, "front", "serve", model, "--port=0", f"--config={config}"]
    with subprocess.Popen(serve, stderr=subprocess.PIPE, text=True) as server:
        try:
            url = next(filter(None, (re.search(r"Ready at (.*)/v1", s) for s in server.stderr)))[1]
            variants = [f"--variant=body.workload={name}" for name in ("bare", "watched")]
            bench = ["bench", f"--url={url}", f"--json={report}", *variants, *flags]
            with subprocess.Popen([sys.executable, "-m", "depthbatch", *bench]) as load:
                paths = itertools.cycle([["dashboard/data", "metrics"], *[["dashboard/data"]] * 4])
                while load.poll() is None:
                    for path in next(paths):
                        urllib.request.urlopen(f"{url}/{path}").read()
                    time.sleep(1)
        finally:
            server.terminate()
    rounds = {}
    for run in json.loads(report.read_text())["runs"]:
        rate = run["all"]["output_tokens_per_s"]
        rounds.setdefault(run["round"], {})["watched" in run["target"]] = rate
    logs = [math.log(rates[True] / rates[False]) for rates in rounds.values()]
    margin = 2 * statistics.stdev(logs) / math.sqrt(len(logs))
    ratio = math.exp(statistics.fmean(logs))
    print(
        f"\nwatched over bare, {len(logs)} rounds: {ratio:.3f} ± {margin:.3f} (2 standard errors)"
    )


if __name__ == "__main__":
    if role := {"front": front, "engine": engine}.get(sys.argv[1]):
        del sys.argv[1]
        role()
    else:
        with tempfile.TemporaryDirectory() as folder:
            measure(Path(folder), *sys.argv[1:])
