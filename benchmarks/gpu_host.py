"""Whether the host could keep a GPU busy, measured without one.

    python benchmarks/gpu_host.py [--rounds 5]

The scheduler, the device's runner and its stages are the real ones. The card is a stand-in that
computes nothing, and takes as long for a pass as an H200 would at its limit. Waits for it move the
clock on instead of sleeping. CUDA's own calls take no time here, so they are counted.
"""

import argparse
import json
import os
import statistics
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path
from typing import NamedTuple
from unittest import mock

os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported; no kernel runs

import numpy as np

from depthbatch.backends.conditions import IF_DONE, NEXT_IF_DONE, UNLESS_DONE
from depthbatch.backends.cuda import rows as words
from depthbatch.backends.cuda.device import Interpreter
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.options import EngineOptions
from depthbatch.core.params import SamplingParams
from depthbatch.core.requests import make_request
from depthbatch.core.workloads import INTERACTIVE, Workload
from depthbatch.engine import gpu
from depthbatch.engine.build import build_engine


class Model(NamedTuple):
    shape: str
    inputs: int
    outputs: int
    row_flops: float  # of one pass
    limits: dict[int, int]  # output tokens a second on an H200, prompts included, by streams


OURO = Model("ouro-1.4b", 64, 64, 2.47e9, {1: 265, 64: 10_200, 256: 19_300})
LLAMA = Model("llama-3.1-8b", 512, 128, 13.96e9, {1: 235, 128: 7_300})
FLOPS = 788e12  # of a large bfloat16 product on that card
# The host's work does not depend on widths.
NARROW = {"hidden_size": 16, "intermediate_size": 16, "vocab_size": 64}
NARROW |= {"num_attention_heads": 1, "num_key_value_heads": 1}


class Mark(NamedTuple):
    card: "SleepingCard"
    at: float

    def synchronize(self) -> None:
        wait = max(0.0, self.at - self.card.now())
        self.card.skipped += wait
        self.card.waited += wait

    def elapsed_time(self, later: "Mark") -> float:
        return 1000 * (later.at - self.at)


class SleepingCard(Interpreter):
    def __init__(self) -> None:
        self.skipped = self.waited = self.busy = self.free_at = 0.0
        self.step_seconds = self.row_seconds = 0.0
        self.calls: Counter[str] = Counter()
        self.programs, self.exits, self._random = None, False, np.random.default_rng(0)

    def now(self) -> float:
        return time.perf_counter() + self.skipped

    def write(self, target, source) -> None:
        self.calls["copies"] += 1
        super().write(target, source)

    def read(self, source):
        self.calls["copies"] += 1
        return super().read(source)

    def mark(self) -> Mark:
        self.calls["events"] += 1
        return Mark(self, max(self.free_at, self.now()))

    def capture(self, programs):
        return {shape: partial(self._launch, shape) for shape in programs}

    def _launch(self, shape) -> None:
        self.calls["graphs"] += 1
        if shape.stage != "core":
            return
        began, bounds = self.now(), self.programs.groups.bounds
        rows = self.programs.rows[: shape.rows].numpy()
        rows = rows[rows[:, words.SEAT.value] >= 0]
        seconds = max(self.step_seconds, len(rows) * self.row_seconds)
        if shape.group is not None:
            seconds *= bounds[shape.group + 1] - bounds[shape.group]
        if shape.group in (None, len(bounds) - 2):
            self._end_loop(rows)
        self.free_at, self.busy = max(self.free_at, began) + seconds, self.busy + seconds
        self.skipped -= self.now() - began  # this was the card's work

    def _end_loop(self, rows: np.ndarray) -> None:
        """Set the flags that the host reads. With exits, each depth is as likely as another."""
        done = self.programs.tables.done.numpy()
        hidden, condition, loop, depth, position = (
            rows[:, word.value]
            for word in (words.HIDDEN, words.CONDITION, words.LOOP, words.DEPTH, words.POSITION)
        )
        was_done = done[hidden] != 0
        real = condition != np.where(was_done, UNLESS_DONE, IF_DONE)
        left = depth - np.where(was_done & (condition == NEXT_IF_DONE), 0, loop)
        exits = (self._random.random(len(rows)) * left < 1) & (position >= OURO.inputs) & self.exits
        done[hidden[real]] = (exits | (left == 1))[real]


def load(model: Model, exits: bool, card: SleepingCard):
    config = json.loads((Path(__file__).parent / "shapes" / f"{model.shape}.json").read_text())
    options = EngineOptions(
        device="cuda", random_weights=True, prefix_caching=False, speculation="off",
        max_model_len=1024, kv_cache_tokens=100_000, replay_depths=[1, 2, 3, 4] if exits else None,
    )  # fmt: skip
    with (
        tempfile.TemporaryDirectory() as folder,
        mock.patch.object(gpu, "open_device", lambda: card),
    ):
        Path(folder, "config.json").write_text(json.dumps(config | NARROW))
        workloads = {INTERACTIVE: Workload(window_ms=0)}
        loaded = build_engine(Checkpoint.open(folder), options, None, workloads)
    card.programs, card.exits = loaded.stages.programs, exits
    with mock.patch("time.monotonic", card.now):
        loaded.reset()
    return loaded


def burst(loaded, card: SleepingCard, model: Model, streams: int) -> dict[str, float]:
    """All are sent at once. Steps are timed from the last first token to the first end."""
    # What the limit leaves for decoding, if prompts run at the full rate of products.
    card.row_seconds, loops = model.row_flops / FLOPS, loaded.layout.loops
    prompts = streams * model.inputs * loops * card.row_seconds
    whole = streams * model.outputs / model.limits[streams]
    card.step_seconds = (whole - prompts) / ((model.outputs - 1) * loops)

    params = SamplingParams(temperature=0, max_tokens=model.outputs, ignore_eos=True)
    requests = [make_request(i, [1] * model.inputs, params, loaded.info) for i in range(streams)]
    engine, began, busy = loaded.engine, card.now(), card.busy
    for request in requests:
        engine.submit(request)
    unstarted, ended, steps, calls = set(range(streams)), False, [], Counter()
    while engine.busy:
        card.calls.clear()
        before = card.now() - card.waited
        output = engine.step()
        host = card.now() - card.waited - before
        ended |= bool(output.finished)
        if unstarted:
            unstarted.difference_update(output.request_ids.tolist())
        elif not ended:
            steps.append(host)
            calls += card.calls
    return {
        "card_us": 1e6 * card.step_seconds,
        "host_us": 1e6 * statistics.mean(steps),
        "idle": 1 - (card.busy - busy) / (card.now() - began),
    } | {kind: count / len(steps) for kind, count in calls.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=5)
    cases = {}
    for model, exits in ((OURO, False), (OURO, True), (LLAMA, False)):
        card = SleepingCard()
        loaded = load(model, exits, card)
        for streams in model.limits:
            name = f"{model.shape}{', exits' * exits}, {streams} streams"
            cases[name] = partial(burst, loaded, card, model, streams)
    count = parser.parse_args().rounds
    rounds = [[run() for run in cases.values()] for _ in range(count + 1)][1:]  # one to warm up
    for name, runs in zip(cases, zip(*rounds, strict=True), strict=True):
        median = {key: statistics.median(run[key] for run in runs) for key in runs[0]}
        print(
            "{name}: the host takes {host_us:.0f} µs of the card's {card_us:.0f}, or {share:.2f};"
            " the card idles {idle:.1%} of the burst; {graphs:.1f} graphs, {copies:.1f} copies"
            " and {events:.1f} events a step".format(
                name=name, share=median["host_us"] / median["card_us"], **median
            )
        )


if __name__ == "__main__":
    main()
