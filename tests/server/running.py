"""A real `depthbatch serve` on a free port."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import openai
import psutil

# A request without a seed gets seed 0, or a test could fail once in many runs on an unlucky draw.
# Seed -1 still draws afresh.
_SEEDING = """
from depthbatch.core import requests
requests._seed = lambda seed, choice, real=requests._seed: real(seed or 0, choice)"""


def wait_for(condition, seconds=180):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
    return result


def command(model, *flags):
    """`make test-clients` runs in an environment that has no server, and names one that has."""
    return [
        os.environ.get("SERVER_PYTHON", sys.executable),
        "-m",
        "depthbatch",
        "serve",
        str(model),
        *flags,
    ]


class Server:
    def __init__(self, process, port, log):
        self.process, self.port, self.log = process, port, log
        self.engine = psutil.Process(process.pid).children()[0]
        url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=url, timeout=120, trust_env=False)
        self.openai = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)

    def load(self):
        return self.http.get("/health").json()

    def wait_until_idle(self):
        keys = "running", "waiting", "cache_used_bytes"
        wait_for(lambda: not any(map(self.load().get, keys)), seconds=20)

    def post(self, route, body, **options):
        # Written by hand, since httpx refuses NaN and half a surrogate pair.
        return self.http.post(f"/v1/{route}", content=json.dumps(body), **options)

    def send_and_hold(self, route, body):
        """Send a request, and return its socket unread."""
        data = json.dumps(body).encode()
        head = f"POST /v1/{route} HTTP/1.1\r\nHost: x\r\nContent-Length: {len(data)}\r\n\r\n"
        connection = socket.create_connection(("127.0.0.1", self.port))
        connection.sendall(head.encode() + data)
        return connection


@contextlib.contextmanager
def serving(model, *flags, patch=""):
    """`patch` is Python that runs first in the front's process."""
    arguments = command(model, "--port", "0", *flags)
    arguments[1:3] = "-c", f"{_SEEDING}\n{patch}\nimport depthbatch.__main__"
    with tempfile.NamedTemporaryFile() as log:
        process = subprocess.Popen(arguments, stderr=log)

        def port():
            text = Path(log.name).read_text()
            assert process.poll() is None, text
            return re.search(r"Ready at .*:(\d+)/v1", text)

        try:
            yield Server(process, int(wait_for(port)[1]), Path(log.name))
            assert "Traceback" not in (text := Path(log.name).read_text()), text
        finally:
            process.kill()
            process.wait()
