"""`--speculation` off, on and auto, closely enough interleaved to resolve a few percent.

Three engines share one copy of the weights and get the same requests. They take turns of 50 ms,
and each has a clock that runs only in its own turns.
"""

import argparse
import json
import time
from pathlib import Path

from depthbatch import LLM, SamplingParams
from depthbatch.core.options import EngineOptions
from depthbatch.core.requests import make_request
from depthbatch.engine.build import build_engine
from depthbatch.engine.engine import Engine
from depthbatch.engine.runner.host import HostRunner
from depthbatch.engine.scheduler.scheduler import Scheduler
from depthbatch.weights.opening import open_checkpoint

MODES = "off", "on", "auto"
TURN_SECONDS = 0.05


class Contestant:
    def __init__(self, loaded, requests, streams):
        self.seconds, self._resumed = 0.0, time.monotonic()
        scheduler = Scheduler(loaded.layout, loaded.options, self.clock, loaded.info.workloads)
        self.engine = Engine(scheduler, HostRunner(loaded.layout, loaded.stages, self.clock))
        self._left, self._room = list(requests), streams

    def clock(self):
        return self.seconds + time.monotonic() - self._resumed

    @property
    def done(self):
        return not (self._left or self.engine.busy)

    def take_turn(self):
        self._resumed, end = time.monotonic(), self.seconds + TURN_SECONDS
        while not self.done and self.clock() < end:
            while self._left and self._room:
                self.engine.submit(self._left.pop(0))
                self._room -= 1
            self._room += len(self.engine.step().finished)
        self.seconds = self.clock()


def prompts_of(model, path, count):
    """Token ids. A line has a `prompt`, or MT-Bench's `turns`."""
    lines = [json.loads(line) for line in path.read_text().splitlines()[:count]]
    texts = [line.get("prompt") or line["turns"][0] for line in lines]
    llm, params = LLM(model), SamplingParams(max_tokens=1)
    chats = [[{"role": "user", "content": text}] for text in texts]
    results = llm.chat(chats, params) if "Instruct" in model else llm.generate(texts, params)
    return [result.prompt_token_ids for result in results]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path, help="JSON lines")
    parser.add_argument("--tokens", type=int, default=96)
    parser.add_argument("--requests", type=int, nargs=3, default=[8, 16, 32])
    parser.add_argument("--temperature", type=float, default=0)
    given = parser.parse_args()
    prompts = prompts_of(given.model, given.prompts, max(given.requests))
    checkpoint, loaded = open_checkpoint(given.model, EngineOptions()), {}
    for mode in MODES:
        options = EngineOptions(speculation=mode, prefix_caching=False, kv_cache_tokens=16384)
        loaded[mode] = build_engine(checkpoint, options, loaded["off"].model if loaded else None)
    for streams, count in zip((1, 4, 16), given.requests, strict=True):
        requests = [
            make_request(
                index,
                prompts[index % len(prompts)],
                SamplingParams(max_tokens=given.tokens, temperature=given.temperature, seed=index),
                loaded["off"].info,
            )
            for index in range(count)
        ]
        runs = {mode: Contestant(loaded[mode], requests, streams) for mode in MODES}
        while left := [run for run in runs.values() if not run.done]:
            for run in left:
                run.take_turn()
        off, on, auto = (runs[mode].seconds for mode in MODES)
        print(
            f"{streams} streams, against off's {off:.1f} s: on {off / on:.3f}x, auto"
            f" {off / auto:.3f}x, which is {min(off, on) / auto:.3f} of the better"
        )


if __name__ == "__main__":
    main()
