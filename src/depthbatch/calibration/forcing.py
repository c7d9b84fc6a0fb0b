"""Makes the engine decode given tokens, with its real cache and its real exits."""

import dataclasses
import itertools
import time
from typing import Any, NamedTuple, cast

import numpy as np

from depthbatch.arrays import Floats, Ints
from depthbatch.calibration.passages import Passage
from depthbatch.engine.build import LoadedEngine
from depthbatch.engine.requests import make_request
from depthbatch.errors import EngineError
from depthbatch.kernels.sampling import Samples
from depthbatch.params import SamplingParams
from depthbatch.protocol import Output, Request
from depthbatch.runner.flight import Flight, Stages

_DECISIVE_BIAS = 1e9


class Scores(NamedTuple):
    """For each scored token of a passage."""

    losses: Floats  # in nats
    depths: Ints
    best_tokens: Ints  # what greedy decoding would have chosen in its place


class _ForcedStages:
    """Biases each draw to the passage's token. Logprobs are the model's own, from before that."""

    def __init__(self, stages: Stages) -> None:
        self.texts: dict[int, tuple[int, ...]] = {}  # by request
        self._seated: dict[int, tuple[int, ...]] = {}
        self._stages = stages

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stages, name)

    def seat(self, seat: int, request: Request) -> None:
        self._seated[seat] = self.texts[request.id]
        self._stages.seat(seat, request)

    def sample(self, rows: Flight) -> Samples:
        places = zip(rows.seats.tolist(), rows.positions.tolist(), strict=True)
        table = self._stages.sampling
        table.bias_tokens[rows.seats, 0] = [self._seated[seat][at + 1] for seat, at in places]
        table.bias_values[rows.seats, 0] = _DECISIVE_BIAS
        return self._stages.sample(rows)


class Scorer:
    """Takes over an engine that has no prefix cache and no speculation."""

    def __init__(self, loaded: LoadedEngine, concurrency: int) -> None:
        self._stages = _ForcedStages(cast(Stages, loaded.stages))
        self._loaded = dataclasses.replace(loaded, stages=cast(Any, self._stages))
        self._concurrency = concurrency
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
            logit_bias={0: 0},  # the entry that each draw overwrites
        )
        return make_request(next(self._ids), passage.prompt, params, self._loaded.info)

    def score(self, passages: list[Passage], fields: dict[str, Any]) -> tuple[list[Scores], float]:
        """Each passage's scores under a request's `fields`, and the seconds that they all took."""
        requests = [self._request(passage, fields) for passage in passages]
        self._stages.texts = {
            request.id: passage.prompt + passage.scored
            for request, passage in zip(requests, passages, strict=True)
        }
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
