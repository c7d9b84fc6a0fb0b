"""The model's own replies, for prompts that came without one."""

import numpy as np

from depthbatch.calibration.passages import Passage
from depthbatch.core.errors import EngineError
from depthbatch.core.params import SamplingParams
from depthbatch.core.requests import make_request
from depthbatch.engine.build import LoadedEngine


def with_replies(
    loaded: LoadedEngine, passages: list[Passage], max_tokens: int, ends: list[int], seed: int
) -> list[Passage]:
    """Replies are drawn from full depth's own distribution, and end after any of `ends`.

    The loss that a setting adds on such text is its KL divergence from full depth. Greedy replies
    would reward a setting for being merely more sure of itself.
    """
    engine, info, random = loaded.engine, loaded.info, np.random.default_rng(seed)
    replies: dict[int, list[int]] = {}
    for index, passage in enumerate(passages):
        if not passage.scored:
            params = SamplingParams(
                max_tokens=min(max_tokens, info.context - len(passage.prompt)),
                seed=int(random.integers(1 << 62)),
                temperature=1,
                top_p=1,
                top_k=0,
                min_p=0,
                repetition_penalty=1,
            )
            engine.submit(make_request(index, passage.prompt, params, info, ends))
            replies[index] = []
    while engine.busy:
        output = engine.step()
        for index, token in zip(output.request_ids, output.samples.tokens.tolist(), strict=True):
            replies[index].append(token)
        if any(finished.reason == "error" for finished in output.finished):
            raise EngineError("the model failed to reply to a prompt, at full depth")
    return [
        Passage(passage.prompt, passage.scored or tuple(replies[index]))
        for index, passage in enumerate(passages)
    ]
