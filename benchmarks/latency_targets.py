"""The share of a trace's requests that meet two latency targets, at several rates.

A server that is told the targets runs in turns with servers that have a fixed `max_step_ms`.
"""

import argparse
import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from serving import launched


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to `bench`.")
    parser.add_argument("model")
    parser.add_argument("--ttft-ms", type=int, default=3000)
    parser.add_argument("--gap-ms", type=int, default=100)
    parser.add_argument("--max-step-ms", type=int, nargs="+", default=[50, 65])
    parser.add_argument("--rival", help="another checkout's `src`, for the fixed settings")
    given, flags = parser.parse_known_args()
    targets = f"target_ttft_ms = {given.ttft_ms}\ntarget_gap_ms = {given.gap_ms}"
    rival = os.environ | {"PYTHONPATH": given.rival} if given.rival else None
    servers = {"targets": (targets, None)}
    servers |= {f"step-{ms}": (f"max_step_ms = {ms}", rival) for ms in given.max_step_ms}
    with contextlib.ExitStack() as stack:
        for name, (settings, env) in servers.items():
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            config = folder / "config.toml"
            config.write_text(f"version = 1\n[workloads.interactive]\n{settings}")
            serve = "--config", config, "--speculation=off", "--no-prefix-caching"
            url, _ = stack.enter_context(launched(given.model, folder, *serve, env=env))
            flags += "--url", f"{url} name={name}"
        flags += "--slo", f"ttft={given.ttft_ms}ms,gap={given.gap_ms}ms"
        subprocess.run([sys.executable, "-m", "depthbatch", "bench", *flags], check=True)


if __name__ == "__main__":
    main()
