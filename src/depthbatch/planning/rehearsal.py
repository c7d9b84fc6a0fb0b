"""Fits the probe's costs to a real server, whose other work the probe cannot see.

Three short loads each show one thing best: long prompts how much slower the stages run beside all
the rest, a lone stream the cost of a step, and many streams that of sending a token.
"""

import itertools
import math
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from depthbatch.bench.command import make_targets
from depthbatch.bench.scenario import Stream
from depthbatch.bench.schedule import Record, Schedule
from depthbatch.bench.targets import Target, TargetSpec
from depthbatch.bench.traffic import Traffic
from depthbatch.core.arrays import Floats
from depthbatch.core.errors import EngineError
from depthbatch.core.workloads import BUILT_IN, INTERACTIVE
from depthbatch.planning.config import config_lines
from depthbatch.planning.costs import CORE, HEAD, Costs
from depthbatch.planning.machine import Machine
from depthbatch.planning.simulation import Simulation

_ROUNDS = 4  # that loads are sized for; a slow model gets two
_STREAMS, _SHORT_PROMPT, _LONG_PROMPT, _LONGEST_ANSWER = 16, 4, 256, 128
_FITS = 3
_LEAST_SLOWDOWN = 0.1
_USUAL_STEP_SECONDS = 0.0005
_TIMEOUT_SECONDS = 3600
# It ends when its input closes, so it cannot outlive us, however we end.
_SERVE = """
import os, runpy, threading
threading.Thread(target=lambda: os.read(0, 1) or os._exit(0), daemon=True).start()
runpy.run_module("depthbatch", run_name="__main__")
"""


def plain(machine: Machine) -> Machine:
    """With no exits, drafts or special workloads, so that a load's work is known."""
    no_exits: dict[str, Any] = dict.fromkeys(("exit_criterion", "exit_threshold", "min_depth"))
    options = replace(machine.options, policy="depth", speculation="off", **no_exits)
    defaults = replace(machine.info.defaults, **no_exits)
    return replace(
        machine,
        options=replace(options, replay_depths=None, replay_acceptance=None),
        info=replace(
            machine.info, defaults=defaults, workloads=BUILT_IN, default_workload=INTERACTIVE
        ),
    )


@contextmanager
def serving(model: str, machine: Machine) -> Iterator[Target]:
    """A server of our own on a free local port, with a key that only we know."""
    key = secrets.token_hex()
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "config.toml")
        config.write_text("\n".join(config_lines(machine, [])), encoding="utf-8")
        flags = "--port=0", f"--config={config}", f"--state-dir={folder}"
        with subprocess.Popen(
            [sys.executable, "-P", "-c", _SERVE, "serve", *flags, "--", model],
            stdin=subprocess.PIPE,
            stderr=subprocess.PIPE,
            encoding="utf-8",
            errors="replace",
            env=os.environ | {"DEPTHBATCH_API_KEY": key},
        ) as server:
            line = ""
            for line in server.stderr or ():
                if ready := re.search(r"Ready at (\S+)", line):
                    break
            else:
                raise EngineError(f"the server that was to be timed did not start: {line.strip()}")
            spec = TargetSpec("server", "url", ready[1], {"api_key": key}, {})
            [target] = make_targets([spec], _TIMEOUT_SECONDS)
            target.open()
            send(target, [_load(2, 2, 2)])  # to warm up
            yield target


def send(target: Target, traffic: list[Traffic]) -> list[Record]:
    schedule = Schedule(traffic, secrets.randbits(32), {}, target.prepare)
    target.run(schedule, lambda: None)
    for record in schedule.records:
        if record.status != "ok":
            raise EngineError(f"the server that was being timed failed: {record.error}")
    return schedule.records


def rehearse(machine: Machine, target: Target, seconds: float) -> Costs:
    """`machine` is plain, with the probe's costs, and is what `target` runs."""
    loads = _loads(machine, seconds / _ROUNDS / 3)
    rounds: list[list[list[Record]]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 2 or time.perf_counter() < end:
        rounds.append([send(target, [load]) for load in loads])
    real = np.mean([[_duration(records) for records in each] for each in rounds], axis=0)
    transit = float(np.median([_transit(lone) for _, [lone], *_ in rounds]))
    bare, prices = machine.costs._replace(transit=transit), np.array([1.0, 0, 0])
    # Prompts are paced by what steps cost, so the work depends on the prices in its turn.
    for _ in range(_FITS):
        priced = replace(machine, costs=bare.served(*prices))
        work, idle = zip(*(_work(priced, prices, load) for load in loads), strict=True)
        prices = _solve(np.array(work) / real[:, None], 1 - np.array(idle) / real, prices)
    return bare.served(*prices.tolist())


def _duration(records: list[Record]) -> float:
    return max(record.ended for record in records)


def _transit(record: Record) -> float:
    """The part of its time that the engine did not see."""
    parts = "window", "queue", "prefill", "decode"
    seen = sum((record.timings or {})[f"{part}_ms"] for part in parts)
    return max(0.0, record.ended - record.scheduled - float(seen) / 1000)


def _load(requests: int, inputs: int, outputs: int) -> Traffic:
    settings: dict[str, Any] = {"input_tokens": str(inputs), "output_tokens": str(outputs)}
    return Traffic(Stream(burst=requests, send_as="ids", **settings), 0)


def _loads(machine: Machine, seconds: float) -> list[Traffic]:
    """Each lasts about `seconds`."""
    layout, by_rows = machine.layout, machine.costs.by_rows
    depth, half = machine.info.defaults.depth or 1, layout.max_length // 2
    token_seconds = by_rows.sum(axis=0) + (depth - 1) * by_rows[CORE] + depth * _USUAL_STEP_SECONDS

    def streams(count: int) -> Traffic:
        outputs = np.clip(seconds / token_seconds[count], 4, _LONGEST_ANSWER)
        return _load(count, min(_SHORT_PROMPT, half), min(int(outputs), half))

    rows = max(16, int(seconds * layout.rows / (token_seconds[-1] - by_rows[HEAD, -1])))
    prompts = math.ceil(rows / min(_LONG_PROMPT, half))
    reading = _load(min(prompts, _STREAMS), rows // prompts, 1)
    return [reading, streams(1), streams(min(_STREAMS, layout.seats, layout.rows))]


def _work(machine: Machine, prices: Floats, load: Traffic) -> tuple[list[float], float]:
    """How much a load has of each thing that is priced, and its seconds with nothing to run."""
    simulation = Simulation(machine, [load])
    records, busy = simulation.run(), simulation.busy_seconds
    counts = simulation.steps, sum(record.tokens for record in records)
    return [(busy - prices[1:] @ counts) / prices[0], *counts], _duration(records) - busy


def _solve(work: Floats, seconds: Floats, start: Floats) -> Floats:
    """The prices of least squared error that are never negative, found one at a time."""
    prices, least = start.copy(), [_LEAST_SLOWDOWN, 0, 0]
    for _, i in itertools.product(range(500), range(len(prices))):
        change = (seconds - work @ prices) @ work[:, i] / (work[:, i] @ work[:, i])
        prices[i] = max(least[i], prices[i] + change)
    return prices
