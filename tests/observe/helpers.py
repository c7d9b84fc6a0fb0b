"""Made-up records, and short ways to a real server and to the command."""

import contextlib
import itertools
import json
import random
import socket
import time
import uuid

from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from depthbatch.cli.main import app
from depthbatch.core.timings import Timings
from depthbatch.observe.record import Record
from tests.server.running import wait_for

KEY = "sesame"
MODEL = '<img src=x onerror="alert(1)">\\mini'
_seeds = itertools.count()


def record(id="a", time=1_700_000_000, mean_depth=4, causes=None, **fields):
    causes = causes or {"own_reply": 10}
    total = sum(causes.values())
    usual = {
        "workload": "interactive",
        "status": "ok",
        "choices": 1,
        "prompt_tokens": 100,
        "completion_tokens": 101,
        "depth": 4,
        "timings": Timings(decode_ms=total, total_ms=total, mean_depth=mean_depth),
    }
    return Record(id=id, time=time, total_ms=total, causes=causes, **usual | fields)


def explain(*arguments):
    return CliRunner().invoke(app, ["explain", *map(str, arguments)], catch_exceptions=False)


def bearer(key):
    return {"authorization": f"Bearer {key}"}


def fresh_prompt(length):
    """One that the prefix cache does not hold."""
    return random.Random(next(_seeds)).choices(range(10, 4000), k=length)


def body(**fields):
    return {"prompt": [5], "max_tokens": 1, "ignore_eos": True} | fields


def complete(server, id=None, key=KEY, **fields):
    """Returns the request's id, whatever became of it."""
    headers = bearer(key) | ({"x-request-id": id} if id else {})
    return server.post("completions", body(**fields), headers=headers).headers["x-request-id"]


def explanation(server, name, **query):
    def ask():
        reply = server.http.get(f"/v1/requests/{name}", params=query)
        return reply.status_code != 404 and reply.json()

    return wait_for(ask, seconds=60)


@contextlib.contextmanager
def held(server, route="completions", withheld=0, **fields):
    """A request that is sent but for its last bytes, and not read. Gives its id and socket."""
    id, data = uuid.uuid4().hex, json.dumps(body(**fields)).encode() + b" " * withheld
    head = (
        f"POST /v1/{route} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {KEY}\r\n"
        f"X-Request-Id: {id}\r\nConnection: close\r\nContent-Length: {len(data)}\r\n\r\n"
    )
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(head.encode() + data[: len(data) - withheld])
        yield id, connection


def sent_late(server):
    """The id of a request that has missed its target, since its client was slow to send it."""
    with held(server, withheld=1, workload="late", max_tokens=4) as (id, connection):
        wait_for(lambda: "being read" in server.http.get(f"/v1/requests/{id}").text, 30)
        time.sleep(0.6)
        connection.sendall(b" ")
        wait_for(lambda: "record" in server.http.get(f"/v1/requests/{id}").json(), 30)
    return id


def samples(server):
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return [sample for family in families for sample in family.samples]


def value(samples, name, **labels):
    [found] = [s.value for s in samples if s.name == name and labels.items() <= s.labels.items()]
    return found
