"""Where the CPU back end's time goes, and how many threads could share it.

    python benchmarks/operations.py MODEL 1/8/32 16/128/64 1/512/1 --set quantization=int8

A case is streams/tokens in/tokens out. Each operation is timed alone, so none overlaps with the
next. With `--as-if N`, the work is cut into tasks as for N threads, and run on one. It then prints
the speed-up that those tasks allow: a bound, in which memory and barriers cost nothing.
"""

import argparse
import ctypes
import math
import time
from collections import Counter

import numba
import numpy as np

from depthbatch import LLM, SamplingParams
from depthbatch.backends.cpu import backend, program, threads

NAMES = {kind: name.lower() for name, kind in vars(program).items() if type(kind) is int}
count_tasks = numba.njit(lambda op: program.count_tasks(op))


class TimedPool(threads.ThreadPool):
    as_if, seconds, shared_seconds = None, Counter(), Counter()

    def __init__(self, count):
        super().__init__(1 if self.as_if else count)
        self._alone = np.zeros((2, program.CELL_BYTES), np.uint8)

    def run(self, op):
        address = self._alone.ctypes.data
        while kind := ctypes.c_int64.from_address(op).value:
            ctypes.memmove(address, op, program.CELL_BYTES)
            tasks = max(1, count_tasks(op)) if self.as_if else 1
            start = time.perf_counter()
            super().run(address)
            middle = time.perf_counter()
            super().run(address + program.CELL_BYTES)  # an empty program: the cost of the call
            seconds = max(0, 2 * middle - start - time.perf_counter())
            self.seconds[kind] += seconds
            self.shared_seconds[kind] += seconds * math.ceil(tasks / (self.as_if or 1)) / tasks
            op += program.CELL_BYTES


def run_case(llm, case):
    streams, length, tokens = map(int, case.split("/"))
    prompts = np.random.default_rng(0).integers(100, 1000, (streams, length)).tolist()
    params = SamplingParams(max_tokens=tokens, ignore_eos=True, temperature=0)
    TimedPool.seconds.clear()
    TimedPool.shared_seconds.clear()
    llm.generate(prompts, params, progress=False)


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("cases", nargs="+")
    parser.add_argument("--as-if", type=int)
    parser.add_argument("--set", action="append", default=[])
    arguments = parser.parse_args()
    backend.ThreadPool, TimedPool.as_if = TimedPool, arguments.as_if
    options = {"prefix_caching": False, "speculation": "off", "kv_cache_tokens": 8192}
    options |= dict(pair.split("=", 1) for pair in arguments.set)
    llm = LLM(arguments.model, threads=arguments.as_if, **options)
    run_case(llm, "2/8/2")
    for case in arguments.cases:
        run_case(llm, case)
        alone, shared = TimedPool.seconds.total(), TimedPool.shared_seconds
        parts = (f"{NAMES[k]} {each / shared.total():.1%}" for k, each in shared.most_common(7))
        print(f"{case}: {alone * 1000:.0f} ms; {', '.join(parts)}")
        if arguments.as_if:
            print(f"  at most {alone / shared.total():.1f} times one thread")


if __name__ == "__main__":
    main()
