"""Loads the model, and describes it to the simulation: its stages' costs, and its exits."""

import itertools
from dataclasses import replace

import numpy as np

from depthbatch.bench.inprocess import load_engine
from depthbatch.bench.traffic import Traffic
from depthbatch.core.arrays import Ints
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.config import Settings
from depthbatch.core.params import SamplingParams
from depthbatch.core.protocol import ExitRule, Request
from depthbatch.engine.build import LoadedEngine
from depthbatch.planning.machine import Machine
from depthbatch.planning.probe import Probe
from depthbatch.planning.requests import RequestMaker

_GREEDY = SamplingParams(temperature=0)
_LOOKED_AT = 200  # requests of each stream
_EXIT_REQUESTS, _EXIT_PROMPT, _EXIT_TOKENS = 8, 48, 32


def measure_model(
    checkpoint: Checkpoint, settings: Settings, traffic: list[Traffic], seconds: float
) -> Machine:
    options = replace(settings.engine, policy="depth", speculation="off")
    loaded = load_engine(checkpoint, options, settings.file)
    maker = RequestMaker(checkpoint, loaded.info)
    patterns = [maker.pattern(body) for each in traffic for body in each.bodies({})]
    made = (
        maker(request)
        for each in traffic
        for request in itertools.islice(each.requests(0, {}), _LOOKED_AT)
    )
    requests = [request for request in made if isinstance(request, Request)]
    exits: dict[tuple[int, ExitRule], Ints] = {}
    for pattern in () if loaded.options.replay_depths else patterns:
        for rule in _rules(pattern):
            if (pattern.depth, rule) not in exits:
                exits[pattern.depth, rule] = _depths(loaded, requests, pattern, rule)
    contexts = [len(request.prompt) + request.max_tokens // 2 for request in requests]
    costs = Probe(loaded, round(np.mean(contexts or [0]))).measure(seconds)
    # The simulation has no recurrent states, so any cached prefix counts as a hit.
    layout = replace(loaded.layout, states=0, short_context=None)
    return Machine(checkpoint, settings.engine, loaded.info, layout, costs, exits, loaded.summary)


def _depths(
    loaded: LoadedEngine, requests: list[Request], pattern: Request, rule: ExitRule
) -> Ints:
    """Of tokens that the real model makes from the ends of some prompts."""
    engine, context = loaded.engine, loaded.info.context
    for index, request in enumerate(requests[:_EXIT_REQUESTS]):
        prompt = request.prompt[-min(_EXIT_PROMPT, context // 2) :]
        tokens = min(_EXIT_TOKENS, context - len(prompt))
        plain = Request(index, prompt, tokens, pattern.depth, seed=index, exit_rule=rule)
        engine.submit(replace(plain, random_state=pattern.random_state, sampling=_GREEDY))
    depths, started = [], set()
    while engine.busy:
        output = engine.step()
        for request_id, depth in zip(output.request_ids, output.depths, strict=True):
            depths += [depth] * (request_id in started)  # the first is the prompt's
            started.add(request_id)
    return np.array(depths or [pattern.depth], np.int64)


def _rules(request: Request) -> list[ExitRule]:
    if request.overload:
        normal, floor = request.overload
        thresholds = np.linspace(normal.threshold, floor, 4).tolist()
        return [normal._replace(threshold=threshold) for threshold in thresholds]
    return [request.exit_rule] if request.exit_rule else []
