"""A batch job at both limits, 50,000 lines and 200 MB: the server's memory, and chat beside it.

python benchmarks/batch_job.py memory|chat MODEL [FLAGS OF SERVE]
"""

import functools
import json
import random
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from serving import serving

LINES, LINE_BYTES, PREFIXES = 50_000, 4000, 500
ROUNDS, ROUND_SECONDS = 3, 4
ROUTE = "/v1/completions"
# The cache holds few of the prefixes, and is full early on.
FLAGS = "--kv-cache-tokens", "8192"


def write_input(path, **fields):
    rng = random.Random(0)
    with path.open("w") as file:
        for number in range(LINES):
            prefix = rng.randrange(PREFIXES)
            prompt = f"table_{prefix} = [1, 2, 3]\n" * 8 + f"def f{number}("
            body = {"prompt": prompt, "temperature": 0, "ignore_eos": True, **fields}
            line = {"custom_id": str(number), "method": "POST", "url": ROUTE, "body": body}
            body["user"] = ""  # padding, which is stored and parsed but not computed
            body["user"] = "x" * (LINE_BYTES - 1 - len(json.dumps(line)))
            print(json.dumps(line), file=file)


def submit(client, path):
    with path.open("rb") as data:
        file = client.files.create(file=data, purpose="batch")
    return client.batches.create(input_file_id=file.id, endpoint=ROUTE, completion_window="24h")


def wait(client, job, status):
    while (job := client.batches.retrieve(job.id)).status != status:
        assert job.status != "failed", job
        time.sleep(0.2)
    return job


def memory(start, path):
    """Nine tenths of the way through, the server gets kill -9."""
    write_input(path, max_tokens=2, depth=1)
    peaks = {}

    def note(stage):
        now = [process.memory_info().rss / 1e6 for process in (front, *front.children())]
        peaks[stage] = list(map(max, now, peaks.get(stage, now)))

    with start() as (client, front):
        client.post("/completions", body={"prompt": "Hi"}, cast_to=object)
        note("idle")
        with ThreadPoolExecutor() as pool:
            submitting = pool.submit(submit, client, path)
            while not submitting.done():
                note("uploading")
                time.sleep(0.05)
        job = submitting.result()
        while (done := job.request_counts.completed) < 0.9 * LINES:
            note(f"fifth {done * 5 // LINES + 1}" if job.status == "in_progress" else job.status)
            time.sleep(0.2)
            job = client.batches.retrieve(job.id)
    with start() as (client, front):
        while (job := client.batches.retrieve(job.id)).status != "completed":
            note("restarted")
            time.sleep(0.2)
        lines = client.files.content(job.output_file_id).content.splitlines()
        note("downloaded")
    assert [json.loads(line)["custom_id"] for line in lines] == list(map(str, range(LINES)))
    for stage, (server, engine) in peaks.items():
        print(f"{stage:12} front {server:4.0f} MB, engine {engine:4.0f} MB")
    cached = job.usage.input_tokens_details.cached_tokens / job.usage.input_tokens
    print(f"Killed after {done:,} results; {job.request_counts}; {cached:.0%} of prompts cached")


def chat_once(client):
    """Milliseconds to the first token and to the last."""
    messages = [{"role": "user", "content": f"{random.random():.4f}: sort a list of names."}]
    began, times = time.monotonic(), []
    for _ in client.chat.completions.create(
        model="", messages=messages, max_tokens=32, stream=True, extra_body={"ignore_eos": True}
    ):
        times.append(1000 * (time.monotonic() - began))
    time.sleep(random.uniform(0.05, 0.15))
    return times[0], times[-1]


def chat(start, path):
    write_input(path, max_tokens=32)
    samples = defaultdict(list)

    def sample(stage, work):
        with ThreadPoolExecutor() as pool:
            future = pool.submit(work)
            while not future.done():
                samples[stage].append(chat_once(client))
        return future.result()

    def one_round():
        sample("alone", lambda: time.sleep(ROUND_SECONDS))
        job = sample("uploading", lambda: submit(client, path))
        sample("validating", lambda: wait(client, job, "in_progress"))
        sample("running", lambda: time.sleep(ROUND_SECONDS))
        print(client.batches.cancel(job.id).request_counts.completed, "lines ran")
        wait(client, job, "cancelled")
        client.files.delete(job.input_file_id)
        time.sleep(4)  # while its room is given back

    with start() as (client, _):
        chat_once(client)
        for _ in range(ROUNDS):
            one_round()
    alone = [statistics.median(column) for column in zip(*samples["alone"], strict=True)]
    for stage, rows in samples.items():
        cells = [
            f"{name} p50 {(p50 := statistics.median(column)):.1f} ms ({p50 / base:.2f}×),"
            f" max {max(column):.0f}"
            for name, base, column in zip(
                ("first", "whole"), alone, zip(*rows, strict=True), strict=True
            )
        ]
        print(f"{stage:11} {len(rows):3} chats: {'; '.join(cells)}")


if __name__ == "__main__":
    mode, model, *flags = sys.argv[1:]
    with tempfile.TemporaryDirectory() as name:
        start = functools.partial(serving, model, Path(name), *FLAGS, *flags)
        {"memory": memory, "chat": chat}[mode](start, Path(name) / "in.jsonl")
