"""Many requests, some of them unkind, to a real server whose engine is killed now and then.

    python benchmarks/soak.py [--requests 100000] [--streams 2000] [--seconds N]

It measures no speed. The exit status is 1 if any check fails.
"""

import argparse
import asyncio
import contextlib
import math
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil
import uvloop
from served import Json, Server, check, failures, serving

from depthbatch.observe.logfiles import LogReader, log_folder

ROUNDS, ROUNDS_WITH_KILLS, CLIENTS, COMPARED = 20, 3, 64, 400
MOST_GROWTH_MIB = 8  # from the first round after the kills to the last
SOAK_CONFIG = "kv_cache_tokens = 128\nmax_num_seqs = 32\n[workloads.background]\nwindow_ms = 0"
KINDS = {"whole": 60, "streamed": 14, "slow": 2, "leaves": 8, "bad": 16}
SPOILERS: list[dict[str, Any]] = [
    {"temperature": float("nan")},
    {"logit_bias": {"99999": 1}},
    {"max_tokens": 10**6},
    {"stop": "\ud83d"},
    {"depth": 99},
]
# Several megabytes in its first chunks, so that the sockets' buffers fill.
FLOOD = {"prompt": [7] * 100, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}


def make_body(number: int) -> Json:
    """No two are alike."""
    rng = random.Random(number)
    body: Json = {"seed": number, "max_tokens": rng.choices([1, 2, 24], [60, 39, 1])[0]}
    if rng.random() < 0.03:
        body["messages"] = [{"role": "user", "content": str(number)}]
    else:
        opening = [3 + rng.randrange(4)] * 17 if rng.random() < 0.05 else []
        body["prompt"] = [*opening, 3 + number % 300, 3 + number // 300 % 300]
    extras: list[tuple[float, Json]] = [
        (0.5, {"exit_threshold": 0.4}),
        (0.2, {"workload": "background"}),
        (0.1, {"presence_penalty": 1.5, "stop": [str(number), "e"]}),
        (0.03, {"n": 2}),
        (0.002, {"response_format": {"type": "json_schema", "json_schema": _schema(number)}}),
    ]
    for share, extra in extras:
        body |= extra if rng.random() < share else {}
    return body | {"return_token_ids": True}


def _schema(number: int) -> Json:
    return {"schema": {"type": "integer", "minimum": number}}


@dataclass
class Soak:
    server: Server
    outcomes: Counter[str] = field(default_factory=Counter)
    answers: dict[int, Any] = field(default_factory=dict)
    surprises: list[object] = field(default_factory=list)
    may_fail: bool = False

    async def round(self, numbers: range, kill: bool) -> None:
        self.may_fail, left = False, iter(numbers)

        async def client() -> None:
            for number in left:
                if kill and number == numbers[len(numbers) // 2]:
                    self.may_fail = True
                    self.server.engine.kill()
                await self._one(number)

        await asyncio.gather(*(client() for _ in range(CLIENTS)))
        await self.server.wait_until(running=0, waiting=0, cache_used_bytes=0)

    async def _one(self, number: int) -> None:
        rng, body, name = random.Random(-number), make_body(number), f"soak-{number}"
        [kind] = rng.choices([*KINDS], [*KINDS.values()])
        if kind == "leaves":
            body |= {"max_tokens": 40, "stream": rng.random() < 0.5}
            _, writer = await self.server.send(name, body)
            await asyncio.sleep(rng.choice([0, 0.01, 0.05]))
            writer.close()
            self.outcomes[kind] += 1
            return
        if kind == "bad":
            body |= rng.choice([*SPOILERS, {"workload": name}, {"model": name}])
        body["stream"] = kind in ("streamed", "slow")
        status, answer = await self.server.ask(name, body, pause=0.05 * (kind == "slow"))
        if status == 503 and self.may_fail:
            kind = "failed by a kill"
            await self.server.wait_until()
        elif status not in ((400, 404) if kind == "bad" else (200,)):
            self.surprises.append((number, status, answer))
        elif status == 200:
            self.answers[number] = answer
        self.outcomes[kind] += 1


def footprint(server: Server) -> tuple[float, float, int, int]:
    """MiB in the front and the engine, then their open files but for the clients' connections."""
    front, engine = server.process, server.engine
    clients = sum(socket.status == psutil.CONN_ESTABLISHED for socket in front.net_connections())
    memory = [process.memory_info().rss / 2**20 for process in (front, engine)]
    return memory[0], memory[1], front.num_fds() - clients, engine.num_fds()


async def compare_with_lone_runs(server: Server, answers: dict[int, Any]) -> None:
    server.engine.kill()  # so that no prefix is left
    while (await server.ask("probe", make_body(0)))[0] != 503:
        pass
    await server.wait_until()
    numbers = random.Random(0).sample(sorted(answers), min(COMPARED, len(answers)))
    numbers += [n for n in answers if make_body(n)["max_tokens"] > 2][:100]  # the long ones
    differ = [n for n in numbers if await server.ask("alone", make_body(n)) != (200, answers[n])]
    check(not differ, f"{len(set(numbers))} sampled answers equal their lone runs", differ)


async def soak(folder: Path, count: int, seconds: float) -> None:
    size, rows = count // ROUNDS, []
    async with serving(folder, SOAK_CONFIG) as server:
        run = Soak(server)
        stalled = await server.send("stalled", FLOOD | {"stream": True})
        print("requests  front MiB  engine MiB  front files  engine files  seconds")
        began = time.monotonic()
        for index in range(ROUNDS):
            await run.round(range(index * size, (index + 1) * size), index < ROUNDS_WITH_KILLS)
            rows.append(footprint(server))
            line = "{:8,} {:10.1f} {:11.1f} {:12} {:13} {:8.0f}"
            print(line.format((index + 1) * size, *rows[-1], time.monotonic() - began), flush=True)
            if time.monotonic() - began > seconds and index > ROUNDS_WITH_KILLS:
                break
        print(dict(run.outcomes))
        with contextlib.suppress(ConnectionError):
            data = b""
            data = await stalled[0].read()
        stalled[1].close()
        print("The reader that stopped was", "kept" if b"[DONE]" in data else "dropped")
        check(not run.surprises, "each reply had the status that was due", run.surprises[:5])
        first, last = rows[ROUNDS_WITH_KILLS], rows[-1]
        growth = max(last[0] - first[0], last[1] - first[1])
        check(growth < MOST_GROWTH_MIB, f"memory grew by {growth:.1f} MiB at most after the kills")
        # Each of the front's spare processes for schemas has two pipes, and there may be eight.
        check(last[2] - first[2] <= 14 and last[3] <= first[3], "open files did not pile up")
        await compare_with_lone_runs(server, run.answers)

    ends, statuses, preempted, cached = Counter[str](), Counter[str](), 0, 0
    for record in LogReader(log_folder(server.state)).between():
        if record.id.startswith("soak-"):
            ends[record.id] += 1
            statuses[record.status] += 1
            preempted += bool(record.timings and record.timings.preemptions)
            cached += bool(record.cached_tokens)
    print(f"The request log has {dict(statuses)}; {preempted} preempted, {cached} with cache hits")
    wrong = [number for number in range(size * len(rows)) if ends[f"soak-{number}"] != 1]
    check(not wrong, f"each of {size * len(rows):,} requests ended exactly once", wrong)


async def streams(folder: Path, count: int) -> None:
    """The window holds them until all are open, and then all generate together."""
    config = f"max_num_seqs = {count}\nmax_num_batched_tokens = {count}\nmax_model_len = 64\n"
    async with serving(folder, f"{config}[workloads.crowd]\nwindow_ms = 600_000") as server:
        before = footprint(server)
        bodies = [
            {"prompt": [3 + n % 300], "seed": n, "max_tokens": 16, "ignore_eos": True}
            | {"return_token_ids": True}
            for n in range(count)
        ]
        crowd = {"workload": "crowd", "stream": True}
        replies = await asyncio.gather(*(server.ask("crowd", body | crowd) for body in bodies))
        grown = footprint(server)[0] - before[0]
        whole = sum(status == 200 and len(answer[0][1]) == 16 for status, answer in replies)
        check(whole == count, f"{whole:,} of {count:,} streams were whole")
        print(f"The front grew by {grown:.0f} MiB, or {1024 * grown / count:.0f} KiB a stream")
        sample = range(0, count, max(1, count // 50))
        differ = [n for n in sample if await server.ask("alone", bodies[n]) != replies[n]]
        check(not differ, f"{len(sample)} sampled streams equal their lone runs", differ)
        await server.wait_until(running=0, waiting=0, cache_used_bytes=0)
    records = LogReader(log_folder(server.state)).between()
    most = max(record.timings.batch_size.max for record in records if record.timings)
    check(most == count, f"{most:,} requests shared one step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=100_000, help="0 leaves this part out")
    parser.add_argument("--streams", type=int, default=2000, help="0 leaves this part out")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop early after this")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.requests:
            uvloop.run(soak(Path(folder, "soak"), arguments.requests, arguments.seconds))
        if arguments.streams:
            uvloop.run(streams(Path(folder, "streams"), arguments.streams))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
