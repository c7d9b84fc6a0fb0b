"""Many requests, some of them unkind, to a real server whose engine is killed now and then.

    python benchmarks/soak.py [MODEL ...] [--requests 100000] [--streams 2000] [--seconds N]

A model is a name or folder, or a tiny random one: `looped`, `hybrid` or `experts`.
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
from served import TINY, Server, check, copy_tokenizer, failures, serving
from soak_requests import length_field, make_request, spoilers

from depthbatch.observe.logfiles import LogReader, log_folder

ROUNDS, ROUNDS_WITH_KILLS, CLIENTS = 20, 3, 64
MOST_GROWTH_MIB = 8  # from the first round after the kills to the last
SOAK_CONFIG = "kv_cache_tokens = 512\nmax_num_seqs = 32\n[workloads.background]\nwindow_ms = 0"
LONE_CONFIG = """
kv_cache_tokens = 512
max_num_seqs = 1
prefix_caching = false
speculation = "off"
workloads = {interactive.window_ms = 0, background.window_ms = 0}
"""
TINY_CASES = {"hybrid": "qwen3_5", "experts": "granitemoe"}
KINDS = {"whole": 42, "streamed": 32, "slow": 2, "leaves": 8, "bad": 16}
# Several megabytes in its first chunks, so that the sockets' buffers fill.
FLOOD = {"prompt": [7] * 100, "echo": True, "logprobs": 20, "n": 128, "max_tokens": 1}


def find_model(name: str, folder: Path) -> Path | str:
    if name not in TINY_CASES:
        return TINY if name == "looped" else name
    sys.path.append(str(Path(__file__).parents[1]))
    from tests.models.tiny import tiny_model  # slow, and needs the `dev` extra

    tiny_model(TINY_CASES[name], vocab_size=4096).save_pretrained(folder)
    copy_tokenizer(folder)
    return folder


@dataclass
class Soak:
    server: Server
    has_exits: bool
    outcomes: Counter[str] = field(default_factory=Counter)
    answers: dict[int, Any] = field(default_factory=dict)
    answered: Counter[tuple[str, bool]] = field(default_factory=Counter)  # by route and streaming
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
        rng, name = random.Random(f"kind {number}"), f"soak-{number}"
        route, body = make_request(number, self.has_exits)
        [kind] = rng.choices([*KINDS], [*KINDS.values()])
        if kind == "leaves":
            body |= {length_field(route): 40, "stream": rng.random() < 0.5}
            _, writer = await self.server.send(name, body, route)
            await asyncio.sleep(rng.choice([0, 0.01, 0.05]))
            writer.close()
            self.outcomes[kind] += 1
            return
        if kind == "bad":
            body |= rng.choice(spoilers(route, name))
        body["stream"] = kind in ("streamed", "slow")
        status, answer = await self.server.ask(name, body, route, pause=0.05 * (kind == "slow"))
        if status == 503 and self.may_fail:
            kind = "failed by a kill"
            await self.server.wait_until()
        elif status not in ((400, 404) if kind == "bad" else (200,)):
            self.surprises.append((number, status, answer))
        elif status == 200:
            self.answers[number] = answer
            self.answered[route, body["stream"]] += 1
        self.outcomes[kind] += 1


def footprint(server: Server) -> tuple[float, float, int, int]:
    """MiB in the front and the engine, then their open files but for the clients' connections."""
    front, engine = server.process, server.engine
    clients = sum(socket.status == psutil.CONN_ESTABLISHED for socket in front.net_connections())
    memory = [process.memory_info().rss / 2**20 for process in (front, engine)]
    return memory[0], memory[1], front.num_fds() - clients, engine.num_fds()


async def compare_with_lone_runs(folder: Path, model: Path | str, run: Soak) -> None:
    """On a new server that has one seat, no prefix cache and no drafts. Nothing is streamed."""
    left, differ = iter(run.answers.items()), []

    async def client(server: Server) -> None:
        for number, answer in left:
            route, body = make_request(number, run.has_exits)
            if (alone := await server.ask("alone", body, route)) != (200, answer):
                differ.append((number, route, answer, alone))

    async with serving(folder, LONE_CONFIG, model) as server:
        await asyncio.gather(*(client(server) for _ in range(4)))  # so that the seat is never idle
    same, count = len(run.answers) - len(differ), len(run.answers)
    check(0 < same == count, f"{same:,} of {count:,} answers equal their lone runs", differ[:3])


async def soak(folder: Path, model: Path | str, count: int, seconds: float) -> None:
    size, rows = count // ROUNDS, []
    async with serving(folder / "soak", SOAK_CONFIG, model) as server:
        run = Soak(server, has_exits=model == TINY)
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
        for (route, streamed), answers in sorted(run.answered.items()):
            print(f"{answers:8,} {'streamed' if streamed else 'whole'} answers from {route}")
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
    check_the_log(server.state, size * len(rows))
    await compare_with_lone_runs(folder / "alone", model, run)


def check_the_log(state: Path, count: int) -> None:
    ends, statuses, met = Counter[str](), Counter[str](), Counter[str]()
    for record in LogReader(log_folder(state)).between():
        if record.id.startswith("soak-"):
            ends[record.id] += 1
            statuses[record.status] += 1
            if record.status == "ok":
                met["batched"] += record.timings.batch_size.max > 1
                met["preempted"] += bool(record.timings.preemptions)
                met["with cache hits"] += bool(record.cached_tokens)
                met["with drafts"] += bool(record.timings.drafts.made)
    print(f"The request log has {dict(statuses)}. Of those that are ok: {dict(met)}")
    wrong = [number for number in range(count) if ends[f"soak-{number}"] != 1]
    check(not wrong, f"each of {count:,} requests ended exactly once", wrong)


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
        whole = sum(status == 200 and answer[0].tokens == 16 for status, answer in replies)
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
    parser.add_argument("models", nargs="*", default=["looped", *TINY_CASES])
    parser.add_argument("--requests", type=int, default=100_000, help="for each model, or 0")
    parser.add_argument("--streams", type=int, default=2000, help="0 leaves this part out")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop early after this")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        for index, name in enumerate(arguments.models if arguments.requests else ()):
            print(name)
            (own := Path(folder, str(index))).mkdir()
            model = find_model(name, own / "model")
            uvloop.run(soak(own, model, arguments.requests, arguments.seconds))
        if arguments.streams:
            uvloop.run(streams(Path(folder, "streams"), arguments.streams))
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
