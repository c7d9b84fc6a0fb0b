"""`python -m depthbatch`."""

from depthbatch.cli.main import app

app(prog_name="depthbatch")
