"""Batching never changes an answer: SmolLM2 as it is served, bit for bit."""

import dataclasses

import numpy as np
import pytest

from depthbatch import LLM, SamplingParams
from tests.support import APPLE, MINI_PROMPTS, OURO_MINI, SMOLLM2, answer, run

pytestmark = pytest.mark.usefixtures("simulated_time")

BASE = SamplingParams(max_tokens=20, logprobs=3, ignore_eos=True, temperature=0)
VARIANTS = [
    {},
    {"temperature": 1.0, "seed": 7},
    {"logit_bias": {APPLE: 100}, "max_tokens": 5},
    {"temperature": 0.8, "seed": -7, "top_p": 0.9, "top_k": 50, "max_tokens": 13},
    {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.7},
]
PARAMS = [dataclasses.replace(BASE, **variant) for variant in VARIANTS]


def words(count, seed):
    return np.random.default_rng(seed).integers(200, 3000, count).tolist()


PROMPTS = [words(count, count) for count in (70, 33, 5, 17, 48)]


@pytest.fixture(scope="module")
def cold():
    return LLM(SMOLLM2, prefix_caching=False, threads=1, speculation="off")


@pytest.fixture(scope="module")
def llm():
    return LLM(SMOLLM2)


@pytest.fixture(scope="module")
def alone(cold):
    return [answer(run(cold, *pair)[0]) for pair in zip(PROMPTS, PARAMS, strict=True)]


def test_among_thirty_others_and_from_the_prefix_cache(llm, alone):
    others = [words(1 + i % 9, i) for i in range(30)]
    their_params = [SamplingParams(max_tokens=2 + i % 12, ignore_eos=True) for i in range(30)]
    results = run(llm, others + PROMPTS, their_params + PARAMS)[30:]
    assert list(map(answer, results)) == alone
    assert max(result.timings.batch_size.max for result in results) > 30

    results = run(llm, PROMPTS, PARAMS)
    assert list(map(answer, results)) == alone
    assert [result.cached_tokens for result in results] == [64, 32, 0, 16, 32]


def test_chunked(alone):
    assert list(map(answer, run(LLM(SMOLLM2, max_num_batched_tokens=7), PROMPTS, PARAMS))) == alone


@pytest.mark.parametrize("prefix_caching", [True, False])
def test_preempted_with_nan_in_every_unused_slot(alone, prefix_caching):
    llm = LLM(SMOLLM2, kv_cache_tokens=125, prefix_caching=prefix_caching)
    llm._loaded.stages.backend.cache.data[:] = 0xFF
    for order in ([0, 1, 2, 3, 4], [1, 0, 4, 3, 2], [4, 0, 1, 2, 3]):
        results = run(llm, [PROMPTS[i] for i in order], [PARAMS[i] for i in order])
        assert list(map(answer, results)) == [alone[i] for i in order]
    assert any(result.timings.preemptions for result in run(llm, PROMPTS[:2], PARAMS[:2]))


def test_output_that_comes_back_as_prompt(llm, cold):
    [first] = run(llm, words(20, 99), PARAMS[1])
    turn = [*first.prompt_token_ids, *first.outputs[0].token_ids, 300]
    [second] = run(llm, turn, BASE)
    assert second.cached_tokens == 32
    assert answer(second) == answer(run(cold, turn, BASE)[0])


@pytest.mark.parametrize("period", [15, 16, 17])
def test_equal_blocks_after_different_beginnings(llm, cold, period):
    block, params = words(period, period), dataclasses.replace(BASE, max_tokens=2)
    for prompt in (block, block * 2, block * 3, words(period, 1) + block * 2):
        assert answer(run(llm, prompt, params)[0]) == answer(run(cold, prompt, params)[0])


def test_unseeded_requests_vary(llm):
    results = run(
        llm, ["Once"] * 3, SamplingParams(max_tokens=10, temperature=1.5, ignore_eos=True)
    )
    assert len({result.outputs[0].text for result in results}) == 3


def test_int8_stays_close_and_is_as_independent_of_its_batch():
    params = SamplingParams(max_tokens=12, logprobs=1, ignore_eos=True, temperature=0)
    prompts = MINI_PROMPTS[:12]
    lone = LLM(OURO_MINI, quantization="int8", max_num_seqs=1, speculation="off", threads=1)
    packed = LLM(OURO_MINI, quantization="int8", max_num_batched_tokens=29, speculation="on")
    assert list(map(answer, run(packed, prompts, params))) == list(
        map(answer, run(lone, prompts, params))
    )

    def scores(llm):
        results = llm.generate(prompts, dataclasses.replace(params, max_tokens=1), echo=True)
        return np.array([t.logprob for r in results for t in r.outputs[0].logprobs[1:-1]])

    assert 0 < np.abs(scores(lone) - scores(LLM(OURO_MINI))).mean() < 0.05
