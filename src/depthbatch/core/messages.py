"""What the two processes say to each other: pickles behind their length, on a private socket."""

import pickle
import struct
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.encoding import EncodeRequest, EncoderInfo
from depthbatch.core.options import EngineOptions
from depthbatch.core.protocol import ModelInfo, Output, Request, StepTrace, WorkloadLoad
from depthbatch.core.sampling import Samples
from depthbatch.core.workloads import Workloads

LENGTH = struct.Struct("<Q")


def frame(message: object) -> bytes:
    data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return LENGTH.pack(len(data)) + data


class ModelLoad(NamedTuple):
    busy_seconds: float
    workloads: dict[str, WorkloadLoad]

    @property
    def running(self) -> int:
        return sum(each.running for each in self.workloads.values())

    @property
    def waiting(self) -> int:
        return sum(each.waiting for each in self.workloads.values())


@dataclass(frozen=True)
class Load:
    """Of all models together. An encoder's request counts as one sequence."""

    running: int = 0
    waiting: int = 0
    cache_used_bytes: int = 0  # held by running requests
    cache_resident_bytes: int = 0  # ever written, so with prefixes kept for reuse
    cache_bytes: int = 0
    cache_tokens: int = 0
    busy_seconds: float = 0.0  # in steps, since this engine started
    workloads: dict[str, WorkloadLoad] = field(default_factory=dict)
    models: tuple[ModelLoad, ...] = ()  # each one's part, if there are several

    def of_model(self, index: int) -> ModelLoad:
        return self.models[index] if self.models else ModelLoad(self.busy_seconds, self.workloads)


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint
    options: EngineOptions
    workloads: Workloads
    extra_models: tuple[tuple[Checkpoint, EngineOptions], ...] = ()

    @property
    def models(self) -> list[tuple[Checkpoint, EngineOptions]]:
        return [(self.checkpoint, self.options), *self.extra_models]


@dataclass(frozen=True)
class Ready:
    infos: tuple[ModelInfo | EncoderInfo, ...]  # in the order of `Start.models`
    summaries: tuple[str, ...]
    load: Load
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Orders:
    submit: list[Request | EncodeRequest]
    abort: list[int]
    sent: float  # both processes read the same monotonic clock
    workloads: Workloads | None = None
    called_tools: tuple[int, ...] = ()  # requests that have ended in a call, and so will be back


@dataclass(frozen=True)
class Step:
    """Sent after each step, and at least once a second while any request waits."""

    output: Output
    load: Load
    trace: StepTrace | None

    def __reduce__(self) -> tuple[Any, ...]:
        """As plain values, since pickling each array and class is a sixth of the host's work."""
        output, load, trace = self.output, self.load, self.trace
        arrays = output.request_ids, output.depths, *output.samples, *(trace[2:] if trace else ())
        raw = [(array.tobytes(), array.dtype.char, array.shape) for array in arrays]
        counts = vars(load) | {
            "workloads": {name: each[:] for name, each in load.workloads.items()}
        }
        return _step, (raw, output.finished, output.prompt_scores, counts, trace and trace[:2])


def _step(raw: Any, finished: Any, scores: Any, counts: Any, times: Any) -> Step:
    ids, depths, *rest = (np.ndarray(shape, kind, data) for data, kind, shape in raw)
    samples, traced = rest[: len(Samples._fields)], rest[len(Samples._fields) :]
    workloads = {name: WorkloadLoad(*each) for name, each in counts.pop("workloads").items()}
    output = Output(ids, Samples(*samples), depths, finished, scores)
    return Step(output, Load(**counts, workloads=workloads), times and StepTrace(*times, *traced))
