"""What the two processes say to each other: pickles behind their length, on a private socket."""

import pickle
import struct
from dataclasses import dataclass

from depthbatch.checkpoint import Checkpoint
from depthbatch.options import EngineOptions
from depthbatch.protocol import ModelInfo, Output, Request

LENGTH = struct.Struct("<Q")


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint
    options: EngineOptions


@dataclass(frozen=True)
class Ready:
    info: ModelInfo
    summary: str


@dataclass(frozen=True)
class Orders:
    submit: list[Request]
    abort: list[int]


@dataclass(frozen=True)
class Load:
    running: int = 0
    waiting: int = 0
    cache_used_bytes: int = 0  # held by running requests
    cache_resident_bytes: int = 0  # ever written, so with prefixes kept for reuse


@dataclass(frozen=True)
class Step:
    output: Output
    load: Load
