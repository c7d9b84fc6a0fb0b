"""How long a server takes to be ready on a CPU, and the memory that it holds beyond its weights.

    python benchmarks/start.py HuggingFaceTB/SmolLM2-135M-Instruct [--peer "llama-server -m FILE"]
    python benchmarks/start.py HuggingFaceTB/SmolLM2-1.7B-Instruct --first

Starts alternate with `python -c "import torch, numba"`, and with the peer, which gets a `--port`.
`--first` gives the peak of memory in a start that finds no packed weights instead.
"""

import argparse
import contextlib
import os
import shlex
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil

CHAT = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 16}


def megabytes(process):
    """Pss, of it and its children."""
    total = 0
    for each in (process, *process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += each.memory_full_info().pss
    return total / 1e6


def start(command, environment, watch=False):
    """Seconds until it is ready, and its memory: at the peak if `watch`, or else after a chat."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client:
        began, peak = time.perf_counter(), 0.0
        with psutil.Popen([*command, "--port", str(port)], env=environment, **quiet) as process:
            while not is_ready(client):
                if process.poll() is not None:
                    sys.exit(f"{shlex.join(command)} failed")
                peak = max(peak, megabytes(process)) if watch else 0
                time.sleep(0.01)
            seconds = time.perf_counter() - began
            client.post("/v1/chat/completions", json=CHAT).raise_for_status()
            peak = max(peak, megabytes(process))
            process.terminate()
    return seconds, peak


def is_ready(client):
    try:
        return client.get("/health").is_success
    except httpx.TransportError:
        return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("--peer")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--first", action="store_true")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        downloads = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
        own = os.environ | {
            "HF_HOME": downloads,
            "XDG_CACHE_HOME": folder,
            "XDG_STATE_HOME": folder,
        }
        ours = [sys.executable, "-m", "depthbatch", "serve", arguments.model, "--device=cpu"]
        seconds, peak = start(ours, own, watch=True)
        weights = sum(file.stat().st_size for file in Path(folder).rglob("*.packed")) / 1e6
        print(f"First start: {seconds:.1f} s, a peak of {peak:,.0f} MB, weights of {weights:,.0f}")
        rounds = []
        for _ in range(0 if arguments.first else arguments.rounds):
            began = time.perf_counter()
            subprocess.check_call([sys.executable, "-c", "import torch, numba"])
            rounds.append({"the imports": (time.perf_counter() - began, 0), "us": start(ours, own)})
            if arguments.peer:
                rounds[-1]["the peer"] = start(shlex.split(arguments.peer), None)
    for name in rounds[0] if rounds else ():
        seconds, memory = map(statistics.median, zip(*(each[name] for each in rounds), strict=True))
        ratio = statistics.median(each["us"][0] / each[name][0] for each in rounds)
        beyond = f", and {memory - weights:.0f} MB beyond the weights" if memory else ""
        print(f"{name}: {seconds:.2f} s{beyond}. We take {ratio:.2f} times as long.")


if __name__ == "__main__":
    main()
