"""What the parts of a server are given, to add their routes and tasks to."""

from dataclasses import dataclass
from pathlib import Path

from fastapi import FastAPI

from depthbatch.options import ServerOptions
from depthbatch.server.access import Access
from depthbatch.server.hub import Hub
from depthbatch.server.service import Service


@dataclass(frozen=True)
class Site:
    app: FastAPI
    hub: Hub
    service: Service
    access: Access
    options: ServerOptions
    state_dir: Path
    model_name: str
