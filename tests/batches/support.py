"""Input files, and a stand-in for the engine whose every line can be held or failed."""

import asyncio
import contextlib
import json

from depthbatch.server.batches.bodies import NewBatch
from depthbatch.server.batches.feeder import Feeder
from depthbatch.server.batches.jobs import describe
from depthbatch.server.batches.manager import Manager
from depthbatch.server.batches.results import Answer

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
ENDED = {"completed", "failed", "expired", "cancelled"}


def request(custom_id, url=COMPLETIONS, **body):
    return {"custom_id": custom_id, "method": "POST", "url": url, "body": body}


def numbered(count, **body):
    return [request(f"n{i}", prompt=f"def f{i}(x):", **body) for i in range(count)]


def jsonl(requests):
    return "".join(json.dumps(line) + "\n" for line in requests).encode()


def parse(data):
    return [json.loads(line) for line in data.splitlines()]


def ids(lines):
    return [line["custom_id"] for line in lines]


async def until(condition):
    async with asyncio.timeout(30):
        while not (result := await condition()):
            await asyncio.sleep(0.002)
    return result


class Echo:
    """Answers with the request's body. It holds every line after its first `allowed`."""

    seats = 4

    def __init__(self, allowed=1 << 30):
        self.allowed, self.started, self.running = allowed, [], []
        self.status = lambda order: 200

    async def wait_until_up(self):
        pass

    async def run(self, owner, order):
        turn = len(self.started)
        self.started.append(order.custom_id)
        self.running.append(entry := (owner, order.custom_id))
        try:
            await asyncio.sleep(0)
            while turn >= self.allowed:
                await asyncio.sleep(0.002)
            usage = b'"usage":{"prompt_tokens":3,"completion_tokens":2}'
            return Answer("req-1", self.status(order), b'{"got":%b,%b}' % (order.body, usage))
        finally:
            self.running.remove(entry)


class Desk:
    """What the routes do, with no HTTP."""

    def __init__(self, manager):
        self.manager, self.call = manager, manager.disk.call
        self.files, self.jobs = manager.files, manager.jobs

    async def upload(self, data, owner="", seconds=None):
        with contextlib.closing(self.files.draft()) as draft:
            draft.write(data)
            draft.sync()
            return (await self.call(self.files.upload, draft, owner, "in.jsonl", seconds))["id"]

    async def submit(self, data, owner="", **fields):
        file = await self.upload(data, owner)
        new = NewBatch(input_file_id=file, endpoint=COMPLETIONS, completion_window="24h", **fields)
        return (await self.manager.create(owner, "mini", new))["id"]

    async def get(self, id, owner=""):
        return describe(await self.call(self.jobs.get, owner, id))

    async def wait(self, id, condition=lambda job: job["status"] in ENDED, owner=""):
        async def reached():
            return condition(job := await self.get(id, owner)) and job

        return await until(reached)

    async def results(self, job, owner=""):
        """The lines of its output file, and those of its error file."""
        both = []
        for id in job["output_file_id"], job["error_file_id"]:
            both.append([])
            if id:
                file, size = await self.call(self.files.download, owner, id)
                with file:
                    data = file.read()
                assert len(data) == size
                both[-1] = parse(data)
        return both


@contextlib.asynccontextmanager
async def desk(folder, engine, seats=4):
    engine.seats = seats
    async with Manager.running(folder, Feeder(engine)) as manager:
        yield Desk(manager)
