"""Makes the engine decode given tokens, with its real cache and its real exits."""

import dataclasses
import itertools
import time
from typing import Any, NamedTuple

import numpy as np

from depthbatch.calibration.passages import Passage
from depthbatch.core.arrays import Floats, Ints
from depthbatch.core.errors import EngineError
from depthbatch.core.params import SamplingParams
from depthbatch.core.protocol import Output, Request
from depthbatch.core.requests import make_request
from depthbatch.engine.build import LoadedEngine


class Scores(NamedTuple):
    """For each scored token of a passage."""

    losses: Floats  # in nats
    depths: Ints
    best_tokens: Ints  # what greedy decoding would have chosen in its place


class Scorer:
    """For an engine that has no prefix cache and no speculation."""

    def __init__(self, loaded: LoadedEngine, concurrency: int) -> None:
        self._loaded, self._concurrency = loaded, concurrency
        self._ids = itertools.count()

    def check(self, fields: dict[str, Any]) -> None:
        """Raises `RequestError` for a setting that the model cannot follow."""
        self._request(Passage((0,), (0,)), fields)

    def _request(self, passage: Passage, fields: dict[str, Any]) -> Request:
        params = SamplingParams(
            **fields,
            max_tokens=len(passage.scored),
            temperature=0,
            repetition_penalty=1,
            ignore_eos=True,
            logprobs=1,
        )
        request = make_request(next(self._ids), passage.prompt, params, self._loaded.info)
        return dataclasses.replace(request, forced=passage.scored)

    def score(self, passages: list[Passage], fields: dict[str, Any]) -> tuple[list[Scores], float]:
        """Each passage's scores under a request's `fields`, and the seconds that they all took."""
        requests = [self._request(passage, fields) for passage in passages]
        engine, waiting = self._loaded.engine, iter(requests)
        outputs: list[Output] = []
        began, free = time.perf_counter(), self._concurrency
        while True:
            for request in itertools.islice(waiting, free):
                engine.submit(request)
            if not engine.busy:
                break
            outputs.append(engine.step())
            free = len(outputs[-1].finished)
        seconds = time.perf_counter() - began

        for finished in (each for output in outputs for each in output.finished):
            if finished.reason != "length":
                raise EngineError(f"a passage ended with {finished.reason!r} at {fields}")
        columns = [
            (o.request_ids, -o.samples.logprobs, o.depths, o.samples.top_tokens[:, 0])
            for o in outputs
        ]
        ids, *scores = map(np.concatenate, zip(*columns, strict=True))
        return [Scores(*(part[ids == r.id] for part in scores)) for r in requests], seconds
