import asyncio
import json
import threading

import pytest
import typer
from aiohttp import web
from typer.testing import CliRunner

from depthbatch.bench.mock import Behaviour, Mock
from depthbatch.cli.bench import bench as bench_command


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
    app = typer.Typer()
    app.command()(bench_command)

    def run(words, *arguments, exit_code=0):
        path = tmp_path / "report.json"
        path.unlink(missing_ok=True)
        arguments = ["--json", str(path), *words.split(), *map(str, arguments)]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == exit_code, result.output
        result.report = json.loads(path.read_text()) if path.exists() else None
        return result

    return run
