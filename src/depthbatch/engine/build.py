"""Puts an engine together from a checkpoint and options."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, cast

from depthbatch.backends.interface import HostBackend
from depthbatch.core import host
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.core.options import EngineOptions
from depthbatch.core.params import SamplingParams
from depthbatch.core.protocol import ModelInfo
from depthbatch.core.requests import check_workloads, make_request
from depthbatch.core.workloads import BUILT_IN, Workloads
from depthbatch.engine.cache.sizing import UnitBytes, size_cache
from depthbatch.engine.defaults import default_params, eos_tokens
from depthbatch.engine.encoder.build import LoadedEncoder
from depthbatch.engine.engine import Engine
from depthbatch.engine.loading import LoadedModel, load_model
from depthbatch.engine.runner.device.pipeline import DeviceRunner
from depthbatch.engine.runner.grammars import Grammars
from depthbatch.engine.runner.host import HostRunner
from depthbatch.engine.runner.stages import ModelStages
from depthbatch.engine.scheduler.scheduler import Scheduler
from depthbatch.engine.steps import Layout, Runner
from depthbatch.models.base import Model
from depthbatch.models.config import Config
from depthbatch.models.families import model_for, text_config

if TYPE_CHECKING:
    from depthbatch.engine.runner.device.stages import DeviceStages


@dataclass
class LoadedEngine:
    model: LoadedModel
    info: ModelInfo
    options: EngineOptions
    layout: Layout
    stages: "ModelStages | DeviceStages"
    summary: str
    unit_bytes: UnitBytes

    def __post_init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Start again with no requests and an empty cache, on the same weights."""
        # On a GPU this thread sleeps through a step, so its CPU time says nothing of the machine.
        cpu_clock = None if self.options.device == "cuda" else time.thread_time
        workloads = self.info.workloads
        scheduler = Scheduler(self.layout, self.options, time.monotonic, workloads, cpu_clock)
        runner: Runner
        if self.options.device == "cuda":
            stages = cast("DeviceStages", self.stages)
            runner = DeviceRunner(self.layout, stages, bool(self.options.replay_depths))
        else:
            runner = HostRunner(self.layout, cast(ModelStages, self.stages), time.monotonic)
        self.stages.grammars.clear()
        self.engine = Engine(scheduler, runner, self.stages.grammars)


def build_engine(
    checkpoint: Checkpoint,
    options: EngineOptions,
    loaded: LoadedModel | None = None,
    workloads: Workloads = BUILT_IN,
    encoders: Sequence[LoadedEncoder] = (),
) -> LoadedEngine:
    """Engines may share a `loaded` model if they agree on `LOAD_OPTIONS`, and take turns.

    It shares its threads with `encoders`, and its cache gets the memory that they leave.
    """
    config = Config(checkpoint.read_json(checkpoint.config_name))
    generation = Config(checkpoint.read_json("generation_config.json"), "generation_config.json")
    model = loaded.model if loaded else model_for(config)
    info = _describe(model, config, generation, options, _max_depth(model, options, workloads))
    info = dataclasses.replace(info, workloads=workloads)
    check_workloads(info)
    beside = encoders[0].backend if encoders else None
    loaded = loaded or load_model(model, checkpoint, text_config(config), options, beside)
    if options.replay_depths and (model.keeps_last_loop or model.cache.state_floats):
        raise ConfigError(
            "replay_depths is not implemented for this model, whose tokens can't exit"
        )
    drafts_forced = options.speculation != "off"
    grammars = Grammars(checkpoint, info.vocabulary, info.eos_tokens, drafts_forced)
    layout = Layout(
        seats=options.max_num_seqs,
        rows=options.max_num_batched_tokens,
        max_length=info.context,
        loops=info.max_depth,
        groups=model.cache.groups(),
        slots=0,
        keeps_last_loop=model.keeps_last_loop,
        short_context=model.short_context,
        expert_share=model.top_k / model.experts if model.experts else 1.0,
    )
    if options.device == "cuda":
        from depthbatch.engine import gpu

        free, share = gpu.free_memory(model, loaded.backend, layout, options, grammars), 1.0
    else:
        mapped_bytes = loaded.mapped_bytes + sum(each.mapped_bytes for each in encoders)
        free, share = max(0, host.free_memory() - mapped_bytes), options.cache_memory_share
    state_bytes = 4 * model.cache.state_floats * layout.loops
    sizes = UnitBytes(loaded.backend.slot_bytes(layout.groups), state_bytes)
    layout = size_cache(layout, sizes, options, free, share)
    if layout.max_length < info.context:
        cause = "the size of the cache (--kv-cache-tokens)"
        info = dataclasses.replace(info, context=layout.max_length, context_limited_by=cause)
    stages = _stages(loaded, layout, options, grammars)
    # Re-forming the batch within a token is what the depth policy is.
    if options.policy == "depth":
        layout = dataclasses.replace(layout, sublayer_bounds=stages.sublayer_bounds)
    states = f" and {layout.states:,} recurrent states" if layout.states else ""
    summary = (
        f"{loaded.summary}; context {info.context:,}; cache of {layout.tokens:,} tokens{states}"
        f" (up to {sizes.of(layout.slots, layout.states) / 2**20:,.0f} MiB)"
    )
    return LoadedEngine(loaded, info, options, layout, stages, summary, sizes)


def _max_depth(model: Model, options: EngineOptions, workloads: Workloads) -> int:
    if not model.usual_max_depth:
        if (options.max_depth or 0) > model.loops:
            raise ConfigError(f"max_depth must be at most {model.loops} for this model")
        return options.max_depth or model.loops
    named = [options.depth or 0, *(workload.deepest for workload in workloads.values())]
    return options.max_depth or max(model.loops, model.usual_max_depth, *named)


def _describe(
    model: Model, config: Config, generation: Config, options: EngineOptions, max_depth: int
) -> ModelInfo:
    """Check the options against the model, before the wait for its weights."""
    context = options.max_model_len or model.context
    if context > model.context:
        raise ConfigError(f"max_model_len is {context}, but the model's context is {model.context}")
    info = ModelInfo(
        vocabulary=model.vocabulary,
        context=context,
        context_limited_by="--max-model-len" if context < model.context else None,
        max_depth=max_depth,
        exit_criteria=model.exit_criteria,
        has_initial_state=model.has_initial_state,
        eos_tokens=eos_tokens(config, text_config(config), generation),
        turn_ends=model.turn_ends,
        defaults=default_params(generation, options, min(model.loops, max_depth)),
        clamps_max_tokens=options.clamp_max_tokens,
    )
    if max(options.replay_depths or [0]) > info.max_depth:
        raise ConfigError(f"replay_depths must be from 1 to {info.max_depth} for this model")
    try:
        rule = make_request(0, [0], SamplingParams(min_depth=options.min_depth), info).exit_rule
    except RequestError as error:
        raise ConfigError(str(error)) from None
    if rule:  # name the criterion, so that a request that names it too keeps the threshold
        defaults = dataclasses.replace(info.defaults, exit_criterion=rule.criterion)
        info = dataclasses.replace(info, defaults=defaults)
    return info


def _stages(
    loaded: LoadedModel, layout: Layout, options: EngineOptions, grammars: Grammars
) -> "ModelStages | DeviceStages":
    model, backend = loaded.model, loaded.backend
    if options.device != "cuda":
        return ModelStages(model, cast(HostBackend, backend), layout, options, grammars)
    from depthbatch.engine import gpu

    return gpu.stages(model, backend, layout, options, grammars)
