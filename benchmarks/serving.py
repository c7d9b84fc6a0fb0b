"""A server for a benchmark to measure."""

import contextlib
import re
import subprocess
import sys
import time

import openai
import psutil


@contextlib.contextmanager
def serving(model, folder, *flags):
    """Gives a client and the front's process, which is killed with SIGKILL at the end."""
    log = folder / "log"
    command = [sys.executable, "-m", "depthbatch", "serve", str(model), "--port", "0"]
    command += ["--state-dir", str(folder), *flags]
    with log.open("w") as file, subprocess.Popen(command, stderr=file) as process:
        try:
            while not (ready := re.search(r"Ready at (\S+)", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.1)
            yield openai.OpenAI(base_url=ready[1], api_key="none"), psutil.Process(process.pid)
        finally:
            process.kill()
