"""The host's share of a decode step on a CPU: all the time in which no kernel runs.

    python benchmarks/host_step.py HuggingFaceTB/SmolLM2-135M-Instruct [--streams 16]

It runs the engine's process as the server does, so the share covers the runner, the scheduler and
the messages to the front, with caches that the weights have just emptied. To compare with another
commit, put that commit's `src` on PYTHONPATH, and alternate the two.
"""

import argparse
import contextlib
import socket
import subprocess
import time
from collections import Counter

import numpy as np
from tokenizers import Tokenizer

from depthbatch.backends.cpu.threads import ThreadPool
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.messages import Orders, Start, frame
from depthbatch.core.options import EngineOptions
from depthbatch.core.protocol import Request
from depthbatch.core.workloads import BUILT_IN
from depthbatch.engine import worker

PROMPT = "Here is a long story about a lighthouse keeper and her dog. Once upon a time,"
WARM_UP = 0.2  # of the calls; it covers the prompts, and the scheduler's first fits of its costs


class EnoughError(Exception):
    pass


def time_kernels(most_calls):
    """Returns a list that gets the program, start and end of each call of the kernels."""
    calls, init, clock = [], ThreadPool.__init__, time.perf_counter

    def timed_init(pool, *arguments):
        init(pool, *arguments)
        work = pool._work

        def timed(shared, threads, thread, program):
            began = clock()
            work(shared, threads, thread, program)
            calls.append((program, began, clock()))
            if len(calls) == most_calls:
                raise EnoughError

        pool._work = timed

    ThreadPool.__init__ = timed_init
    return calls


def measure(arguments):
    checkpoint = Checkpoint.open(arguments.model)
    prompt = np.array(
        Tokenizer.from_file(str(checkpoint.folder / "tokenizer.json")).encode(PROMPT).ids
    )
    options = EngineOptions(
        device="cpu", threads=arguments.threads, speculation=arguments.speculation
    )
    # A token takes four calls at most if it loops once, and drafts can make 8 tokens in a step.
    calls, most_tokens = time_kernels(4 * arguments.steps), 8 * arguments.steps
    requests = [Request(seed, prompt, most_tokens, 1, seed) for seed in range(arguments.streams)]
    front, engine = socket.socketpair()
    front.sendall(frame(Start(checkpoint, options, BUILT_IN)))
    front.sendall(frame(Orders(requests, [], time.monotonic())))
    reader = subprocess.Popen(["cat"], stdin=front, stdout=subprocess.DEVNULL)
    with reader, engine, contextlib.suppress(EnoughError):
        worker._serve(engine)
    return calls[int(WARM_UP * len(calls)) :]


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="one that does not loop")
    parser.add_argument("--streams", type=int, default=1)
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--threads", type=int)
    parser.add_argument("--speculation", choices=["auto", "on", "off"], default="auto")
    programs, began, ended = np.array(measure(parser.parse_args())).T
    steps = max(Counter(programs).values())
    whole, host = ended[-1] - ended[0], (began[1:] - ended[:-1]).sum()
    print(
        f"{steps} steps of {whole / steps * 1e3:.2f} ms:"
        f" the host takes {host / steps * 1e6:.0f} µs, or {host / whole:.1%}"
    )


if __name__ == "__main__":
    main()
