"""Requests at 1, 2 and 4 loops on 16 streams, at Dory-4B's shape, each case by `depthbatch bench`.

Usage: mixed_depths.py FOLDER ROUNDS. The folder keeps the random weights and each round's results,
so a later run adds to them.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.request import Request, urlopen

import numpy as np
from random_dory import multiply_adds, random_dory
from serving import launched

DEPTHS, STREAMS, REQUESTS, TOKENS = (1, 2, 4), 16, 48, 16
FLAGS = "--speculation=off", "--kv-cache-tokens=4096", "--served-model-name=dory"


def bench(url, requests, tokens, streams, depths=DEPTHS):
    """A closed loop, whose requests take the depths in turn. Each has a prompt of one token."""
    with tempfile.TemporaryDirectory() as folder:
        dataset, report = Path(folder, "requests.jsonl"), Path(folder, "report.json")
        body = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True}
        body["return_token_ids"] = True  # with no tokenizer, a chunk has no text to show a token by
        bodies = (body | {"prompt": [n], "depth": depths[n % len(depths)]} for n in range(requests))
        dataset.write_text("\n".join(json.dumps({"body": each}) for each in bodies))
        flags = f"--url={url}", f"--dataset={dataset}", f"--concurrency={streams}", "--warmup=0"
        command = [sys.executable, "-m", "depthbatch", "bench", *flags, f"--json={report}"]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        [run] = json.loads(report.read_text())["runs"]
    if run["all"]["output_tokens"] != requests * tokens:
        sys.exit(f"not every request was served: {run['all']['errors']}")
    return run


@contextlib.contextmanager
def router(urls):
    """One address for servers of one depth each, so that the same clients can use them."""

    class Relay(BaseHTTPRequestHandler):
        def do_GET(self):
            self._relay(urls[DEPTHS[0]])

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            self._relay(urls[json.loads(body)["depth"]], body)

        def _relay(self, url, body=None):
            with urlopen(Request(url + self.path, body, {"Content-Type": "application/json"})) as r:
                self.send_response_only(r.status)
                self.send_header("Content-Type", r.headers["Content-Type"])
                self.end_headers()
                while data := r.read1():
                    self.wfile.write(data)

    ThreadingHTTPServer.request_queue_size = STREAMS
    with ThreadingHTTPServer(("127.0.0.1", 0), Relay) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def run_rounds(folder, rounds):
    model = random_dory(folder)
    with contextlib.ExitStack() as stack:

        def serve(*flags):
            state = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            return stack.enter_context(launched(model, state, *FLAGS, *flags))[0]

        ours, continuous = serve(), serve("--policy=continuous")
        three = stack.enter_context(router({d: serve(f"--max-depth={d}") for d in DEPTHS}))
        for url in ours, continuous, three:
            bench(url, len(DEPTHS), 2, len(DEPTHS))  # to warm up
        cases = {
            "lone": (ours, len(DEPTHS), TOKENS, 1),
            # These stay in step, so each wave of requests takes as long as the first.
            "all at 4": (ours, 2 * STREAMS, TOKENS, STREAMS, [4]),
            "mix": (ours, REQUESTS, TOKENS, STREAMS),
            "continuous": (continuous, REQUESTS, TOKENS, STREAMS),
            "three servers": (three, REQUESTS, TOKENS, STREAMS),
        }
        for _ in range(rounds):
            turn = len([*folder.glob("round-*.json")])
            runs = {name: bench(*cases[name]) for name in [*cases][:: -1 if turn % 2 else 1]}
            (folder / f"round-{turn}.json").write_text(json.dumps(runs))


def spread(values, form):
    return f"{np.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"


def arithmetic_when_full(run):
    """Multiply-adds a second until the first client has nothing more to send."""
    requests = run["requests"]
    last_sent = max(request["sent_s"] for request in requests)
    end = min(r["ended_s"] for r in requests if r["ended_s"] > last_sent)
    done = 0
    for r in requests:  # a token that is under way counts in part
        times = [r["sent_s"], *r["chunks_s"]]
        done += np.interp(end, times, range(len(times))) * multiply_adds(r["timings"]["mean_depth"])
    return done / end


def report(rounds):
    rates = {
        name: np.array([runs[name]["all"]["output_tokens_per_s"] for runs in rounds])
        for name in rounds[0]
    }
    bound = multiply_adds(4) / np.mean([multiply_adds(depth) for depth in DEPTHS])
    print(
        f"{len(rounds)} rounds. Arithmetic allows the mix {bound:.2f} times the rate of all at 4."
    )
    print(f"The mix has {spread(rates['mix'] / rates['all at 4'] / bound, '.1%')} of that.")
    full = [arithmetic_when_full(r["mix"]) / arithmetic_when_full(r["all at 4"]) for r in rounds]
    print(f"Before its drain, it does arithmetic at {spread(full, '.1%')} of their rate.")
    for name, own in rates.items():
        ratio = spread(rates["mix"] / own, ".2f")
        print(f"{name}: {spread(own, '.1f')} tokens a second; the mix has {ratio} times that")
        requests = [request for runs in rounds for request in runs[name]["requests"]]
        for depth in DEPTHS:
            if own := [r["chunks_s"] for r in requests if r["timings"]["mean_depth"] == depth]:
                gaps = 1000 * np.concatenate([np.diff(times) for times in own])
                p50, p99 = np.percentile(gaps, [50, 99], method="inverted_cdf")
                print(f"    gaps at depth {depth}: median {p50:,.0f} ms, p99 {p99:,.0f} ms")


if __name__ == "__main__":
    folder, count = Path(sys.argv[1]), int(sys.argv[2])
    folder.mkdir(parents=True, exist_ok=True)
    if count:
        run_rounds(folder, count)
    report([json.loads(path.read_text()) for path in sorted(folder.glob("round-*.json"))])
