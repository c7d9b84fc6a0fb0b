"""A server for a benchmark to measure."""

import contextlib
import re
import subprocess
import sys
import time

import psutil


@contextlib.contextmanager
def launched(model, folder, *flags, program=("-m", "depthbatch"), env=None):
    """Gives a ready server's address and its front's process. Its state and log are in `folder`."""
    log = folder / "log"
    command = [
        sys.executable,
        *program,
        "serve",
        model,
        "--port=0",
        f"--state-dir={folder}",
        *flags,
    ]
    with (
        log.open("w") as file,
        psutil.Popen(command, stdin=subprocess.DEVNULL, stderr=file, env=env) as process,
    ):
        try:
            while not (ready := re.search(r"Ready at (\S+)/v1", log.read_text())):
                if process.poll() is not None:
                    sys.exit(log.read_text())
                time.sleep(0.02)
            yield ready[1], process
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()


@contextlib.contextmanager
def serving(model, folder, *flags):
    """Gives a client and the front's process, which is killed with SIGKILL at the end."""
    import openai  # slow, and most benchmarks need none

    with launched(model, folder, *flags) as (url, process):
        yield openai.OpenAI(base_url=f"{url}/v1", api_key="none"), process
        process.kill()
