"""Fits the probe's costs to a real server, whose other work the probe cannot see.

Three short loads each show one thing best: a lone stream the cost of a step, many streams that of
sending a token, and prompts how much slower the stages run beside all the rest.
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
            send(target, [_load(1, 1, 1)])  # to warm up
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
    rounds: list[list[float]] = []
    end = time.perf_counter() + seconds
    while len(rounds) < 2 or time.perf_counter() < end:
        rounds.append([max(r.ended for r in send(target, [load])) for load in loads])
    work = np.array([_work(machine, load) for load in loads])
    return machine.costs.served(*_solve(work, np.mean(rounds, axis=0)))


def _load(requests: int, inputs: int, outputs: int) -> Traffic:
    lengths: dict[str, Any] = {"input_tokens": str(inputs), "output_tokens": str(outputs)}
    return Traffic(Stream(burst=requests, send_as="ids", **lengths), 0)


def _loads(machine: Machine, seconds: float) -> list[Traffic]:
    """Prompts, a lone stream and many streams, each of which lasts about `seconds`."""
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


def _work(machine: Machine, load: Traffic) -> tuple[float, int, int]:
    """A load's seconds in the stages, its steps and its tokens."""
    simulation = Simulation(machine, [load])
    tokens = sum(record.tokens for record in simulation.run())
    return simulation.busy_seconds, simulation.steps, tokens


def _solve(work: Floats, seconds: Floats) -> list[float]:
    """A price for each kind of work, never negative. Load `i` settles price `i`."""
    prices = np.array([1.0, 0, 0])
    for _, i in itertools.product(range(100), range(len(prices))):
        prices[i] = max(0, prices[i] + (seconds[i] - work[i] @ prices) / work[i, i])
    return [float(price) for price in prices]
