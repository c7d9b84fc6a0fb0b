"""Puts an encoder's engine together from a checkpoint and options."""

import functools
import math
import time
from dataclasses import dataclass
from typing import cast

import numpy as np

from depthbatch.backends.interface import Backend, HostBackend
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.encoding import EncodeRequest, EncoderInfo
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import LOOP_OPTIONS, EngineOptions
from depthbatch.core.workloads import Workloads
from depthbatch.engine.encoder.engine import EncoderEngine
from depthbatch.engine.encoder.runner import Compile, EncoderRunner
from depthbatch.engine.loading import load_weights
from depthbatch.models.encoders.encoder import Encoder

_WARM_TOKENS = 32


@dataclass(frozen=True)
class LoadedEncoder:
    info: EncoderInfo
    options: EngineOptions
    runner: EncoderRunner
    backend: Backend
    summary: str
    mapped_bytes: int

    def new_engine(self, workloads: Workloads) -> EncoderEngine:
        options = self.options
        return EncoderEngine(self.runner, options.policy, options.max_num_batched_tokens, workloads)


def build_encoder(
    checkpoint: Checkpoint, options: EngineOptions, beside: Backend | None = None
) -> LoadedEncoder:
    for name in LOOP_OPTIONS:
        if getattr(options, name) is not None:
            raise ConfigError(f"{name} is set, but an embedder or a reranker has no loops")
    model = Encoder(checkpoint, options)
    weights = load_weights(model, checkpoint, model.config, options, beside, model.modules.folders)
    compile: Compile
    if options.device == "cuda":
        from depthbatch.engine import gpu

        compile = functools.partial(gpu.eager_stage, weights.backend)
    else:
        compile = cast(HostBackend, weights.backend).compile
    runner = EncoderRunner(model, compile, options.max_num_batched_tokens)
    summary = f"{weights.summary}, to {model.info.task}; context {model.info.context:,}"
    loaded = LoadedEncoder(
        model.info, options, runner, weights.backend, summary, weights.mapped_bytes
    )
    _warm_up(loaded)
    return loaded


def _warm_up(loaded: LoadedEncoder) -> None:
    """So that the first request waits for no compiler or disk, and a sublayer's cost is known."""
    engine, length = loaded.new_engine({}), min(_WARM_TOKENS, loaded.info.context)
    tokens = np.zeros(length, np.int32)
    for id in range(2):
        now = time.monotonic()
        queue = engine.submit(EncodeRequest(id, 0, tokens, np.array([length]), tokens), now, now)
        engine.run(queue, now, math.inf)
