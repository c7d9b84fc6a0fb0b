import asyncio
import gc
import json
import threading

import pytest
from aiohttp import web

from depthbatch.bench.mock import Behaviour, Mock
from tests.support import run_command


@pytest.fixture(autouse=True)
def no_thaw(monkeypatch):
    """A run would thaw all that the tests import, and the next spend half a second on it."""
    monkeypatch.setattr(gc, "unfreeze", lambda: None)


@pytest.fixture
def serve():
    """Starts an aiohttp application on a thread of its own, and gives its URL."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    runners = []

    async def start(app):
        runners.append(web.AppRunner(app, handler_cancellation=True, shutdown_timeout=0.1))
        await runners[-1].setup()
        await web.TCPSite(runners[-1], "127.0.0.1", 0, backlog=1024).start()
        return f"http://127.0.0.1:{runners[-1].addresses[0][1]}"

    yield lambda app: asyncio.run_coroutine_threadsafe(start(app), loop).result()
    for runner in runners:
        asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def mock(serve):
    return lambda **behaviour: serve(Mock(Behaviour(**behaviour)).app)


@pytest.fixture
def bench(tmp_path):
    """Runs the command on words and further arguments. The result also holds the JSON `report`."""

    def run(words, *arguments, exit_code=0):
        path = tmp_path / "report.json"
        path.unlink(missing_ok=True)
        arguments = "--json", path, *words.split(), *arguments
        result = run_command("bench", *arguments, exit_code=exit_code)
        result.report = json.loads(path.read_text()) if path.exists() else None
        return result

    return run
