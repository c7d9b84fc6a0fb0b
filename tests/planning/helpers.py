"""A made-up machine, whose costs are known."""

from dataclasses import replace

import numpy as np

from depthbatch.bench.scenario import Stream
from depthbatch.bench.traffic import Traffic
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.options import EngineOptions
from depthbatch.core.params import SamplingParams
from depthbatch.core.protocol import ModelInfo
from depthbatch.core.workloads import BUILT_IN
from depthbatch.engine.steps import Layout
from depthbatch.planning.costs import Costs
from depthbatch.planning.demand import Demand
from depthbatch.planning.machine import Machine
from depthbatch.planning.requests import RequestMaker
from depthbatch.planning.search import Study
from tests.scheduler.fakes import groups
from tests.support import OURO_MINI

CORE_SECONDS, ROW_SECONDS, HEAD_SECONDS = 0.010, 0.001, 0.002


def machine(loops=1, outer=0, cache=100_000, context_cost=1e-6, workloads=BUILT_IN, **options):
    options = EngineOptions(**{"max_num_seqs": 8, "max_num_batched_tokens": 32} | options)
    seats, rows = options.max_num_seqs, options.max_num_batched_tokens
    layout = Layout(
        seats, rows, min(cache, 1024), loops, groups([None] * outer), cache * (loops + outer)
    )
    layout = replace(layout, sublayer_bounds=(0.0, 0.1, 0.35, 0.5, 0.8, 1.0))
    counts = np.arange(rows + 1)
    core = CORE_SECONDS + ROW_SECONDS * np.maximum(0, counts - 4)
    by_rows = np.array([outer * core / 2, core, outer * core / 3, HEAD_SECONDS + 0 * core])
    slopes = context_cost * np.array([outer / 2, 1, outer / 3, 0])
    costs = Costs(by_rows * (counts > 0), slopes, slopes, 0.0)
    defaults = SamplingParams(depth=loops)
    info = ModelInfo(4096, layout.max_length, None, loops, ("gate-cdf",), False, (), (), defaults)
    info = ModelInfo(**vars(info) | {"workloads": workloads})
    return Machine(Checkpoint(OURO_MINI), options, info, layout, costs)


def traffic(**settings):
    return Traffic(Stream(**settings), 0)


def study(machine, *streams, sample=200):
    demand = Demand(list(streams))
    demand.find_groups(RequestMaker(machine.checkpoint, machine.info), machine.info)
    return Study(machine, demand, demand.arrivals()[:sample], 0.9)
