"""Runs the GPU's tests and benchmarks, and keeps every result in one JSON file as it comes.

    python benchmarks/gpu.py gpu.json                 all parts that the file lacks, for 9 minutes
    python benchmarks/gpu.py gpu.json llama tests     these parts, again

It needs nothing installed but PyTorch's CUDA image and pytest. Each part is a process of its own,
so that a fault costs only that part. `gpu_parts.py` has the measurements.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VERSION = 1
PARTS = ("machine", "tests", "ouro", "llama", "exits", "drafts", "memory", "int8")
PARTS += ("experts", "fp8", "int4", "chat")
PART_SECONDS = 240  # while others wait, so that a part that hangs leaves them time


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("file", type=Path)
    parser.add_argument("parts", nargs="*", help=", ".join(PARTS))
    parser.add_argument("--minutes", type=float, default=9, help="stop after this long")
    parser.add_argument(
        "--smoke",
        action="store_true",
        help="try the script in Triton's interpreter",
    )
    given = parser.parse_intermixed_args()
    if unknown := set(given.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    fresh = {"version": VERSION, "smoke": given.smoke, "weights": "random", "parts": {}}
    try:
        results = json.loads(given.file.read_text()) if given.file.exists() else fresh
        if (results["version"], results["smoke"]) != (VERSION, given.smoke):
            raise ValueError
    except (ValueError, KeyError, TypeError):
        parser.error(f"{given.file} holds something other than results of this kind")

    def save() -> None:
        draft = given.file.with_name(given.file.name + ".part")
        draft.write_text(json.dumps(results, indent=1) + "\n")
        draft.replace(given.file)

    parts, deadline = results["parts"], time.monotonic() + 60 * given.minutes
    names = given.parts or [name for name in PARTS if parts.get(name, {}).get("state") != "done"]
    for name in names:
        parts[name] = {"state": "not run", "results": []}
    save()
    for name in names:
        if (now := time.monotonic()) < deadline:
            own = deadline if name == names[-1] else min(deadline, now + PART_SECONDS)
            run_part(name, parts[name], given.smoke, own, save)
    for name in names:
        print(f"== {name}: {parts[name]['state']}")
        for result in parts[name]["results"]:
            print(json.dumps({key: result[key] for key in result if key != "details"}))
    return int(any(parts[name]["state"] != "done" for name in names))


def run_part(name: str, part: dict, smoke: bool, deadline: float, save) -> None:
    began, log = time.monotonic(), []
    paths = [str(ROOT / "src"), *filter(None, [os.environ.get("PYTHONPATH")])]
    environment = {"PYTHONPATH": os.pathsep.join(paths), "TRITON_INTERPRET": str(int(smoke))}
    process = subprocess.Popen(
        [sys.executable, "-u", str(ROOT / "benchmarks" / "gpu_parts.py"), name],
        cwd=ROOT,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,  # so that pytest's workers end with it
    )
    timer = threading.Timer(deadline - began, os.killpg, (process.pid, signal.SIGKILL))
    part["state"] = "cut short"
    timer.start()
    try:
        for line in process.stdout:
            if line.startswith("RESULT "):
                part["results"].append(json.loads(line.removeprefix("RESULT ")))
                save()
            else:
                print(line, end="", flush=True)
                log.append(line.rstrip())
        if (code := process.wait()) == 0 or time.monotonic() < deadline:
            part["state"] = "failed" if code else "done"
    finally:
        timer.cancel()
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        part |= {"seconds": round(time.monotonic() - began, 1), "log": log[-200:]}
        save()


if __name__ == "__main__":
    sys.exit(main())
