"""All the models of one server, loaded onto one set of threads and one budget of memory."""

import contextlib
import dataclasses
from collections.abc import Iterator

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.core.messages import Load, ModelLoad, Start
from depthbatch.core.protocol import StepTrace, WorkloadLoad
from depthbatch.engine.build import LoadedEngine, build_engine
from depthbatch.engine.encoder.build import LoadedEncoder, build_encoder
from depthbatch.engine.engine import Engine
from depthbatch.engine.idle_latency import targets_out_of_reach
from depthbatch.engine.sharing import SharedEngine
from depthbatch.models.encoders.encoder import is_encoder


class ServedModels:
    def __init__(self, start: Start) -> None:
        models, generating = start.models, []
        for index, (checkpoint, options) in enumerate(models):
            with _naming(checkpoint, index):
                generating += [] if is_encoder(checkpoint, options) else [index]
        if len(generating) > 1:
            first, second = (_name(models[index][0]) for index in generating[:2])
            raise ConfigError(
                f"{first} and {second} both generate text, and a server runs only one that does."
                " For a decoder that embeds or reranks, set convert in its [models.NAME] table"
            )
        # Encoders first, since the cache takes a share of the memory that is left.
        encoders: dict[int, LoadedEncoder] = {}
        for index, (checkpoint, options) in enumerate(models):
            if index not in generating:
                with _naming(checkpoint, index):
                    beside = next((each.backend for each in encoders.values()), None)
                    encoders[index] = build_encoder(checkpoint, options, beside)
        self.generator: LoadedEngine | None = None
        loaded: dict[int, LoadedEncoder | LoadedEngine] = dict(encoders)
        for index in generating:
            with _naming(models[index][0], index):
                self.generator = loaded[index] = build_engine(
                    *models[index], workloads=start.workloads, encoders=[*encoders.values()]
                )
        self.infos = tuple(loaded[index].info for index in range(len(models)))
        self.summaries = tuple(loaded[index].summary for index in range(len(models)))
        self._encoders = {i: each.new_engine(start.workloads) for i, each in encoders.items()}
        # Before the engine is taken, since measuring replaces it.
        self.warnings = tuple(targets_out_of_reach(self.generator)) if self.generator else ()
        own = self.generator.engine if self.generator else None
        self.engine: Engine | SharedEngine = (
            own if own and not encoders else SharedEngine(own, self._encoders, start.workloads)
        )

    def take_trace(self) -> StepTrace | None:
        return self.generator.engine.scheduler.take_trace() if self.generator else None

    def load(self) -> Load:
        own = _generator_load(self.generator) if self.generator else Load()
        if not self._encoders:
            return own
        parts = tuple(
            self._encoders[index].load if index in self._encoders else own.of_model(index)
            for index in range(len(self.infos))
        )
        workloads: dict[str, WorkloadLoad] = {}
        for part in parts:
            for name, (running, waiting, _) in part.workloads.items():
                others = workloads.get(name, WorkloadLoad())
                workloads[name] = WorkloadLoad(others.running + running, others.waiting + waiting)
        whole = ModelLoad(sum(part.busy_seconds for part in parts), workloads)
        return dataclasses.replace(
            own,
            running=whole.running,
            waiting=whole.waiting,
            busy_seconds=whole.busy_seconds,
            workloads=workloads,
            models=parts if len(parts) > 1 else (),
        )


def _generator_load(loaded: LoadedEngine) -> Load:
    scheduler, layout, size = loaded.engine.scheduler, loaded.layout, loaded.unit_bytes.of
    slots, states = scheduler.cache.pool, scheduler.cache.states
    used, touched = (
        (layout.states - states.pool.available, states.pool.touched) if states else (0, 0)
    )
    return Load(
        running=scheduler.running,
        waiting=scheduler.waiting,
        cache_used_bytes=size(layout.slots - slots.available, used),
        cache_resident_bytes=size(slots.touched, touched),
        cache_bytes=size(layout.slots, layout.states),
        cache_tokens=layout.tokens,
        busy_seconds=scheduler.busy_seconds,
        workloads=scheduler.workload_loads(),
    )


def _name(checkpoint: Checkpoint) -> str:
    return str(checkpoint.hub_name or checkpoint.gguf or checkpoint.folder)


@contextlib.contextmanager
def _naming(checkpoint: Checkpoint, index: int) -> Iterator[None]:
    """An extra model's error says which one it is of."""
    try:
        yield
    except ConfigError as error:
        raise (ConfigError(f"{_name(checkpoint)}: {error}") if index else error) from None
