"""Experts, recurrent layers and windows: the same bits however they run, and a cache that works."""

import dataclasses

import pytest

from depthbatch import LLM, SamplingParams
from tests.models.tiny import random_prompts, tiny_model
from tests.support import answer, run

pytestmark = pytest.mark.usefixtures("simulated_time")

GREEDY = SamplingParams(max_tokens=70, logprobs=2, ignore_eos=True, temperature=0)
PROMPTS = [*random_prompts(3, 70, 190), [5, 6, 7, 8] * 9]
PARAMS = [GREEDY, dataclasses.replace(GREEDY, temperature=1.0, seed=7), GREEDY]
# It says only two tokens, so that lookups find drafts, of which some are right.
PARAMS += [dataclasses.replace(PARAMS[1], logit_bias={5: 50, 6: 50})]


@pytest.fixture(
    scope="module", params=["qwen3_5_moe", "gemma4-sharing", "gpt_oss", "mistral-window"]
)
def folder(request, tmp_path_factory):
    tiny_model(request.param).save_pretrained(path := tmp_path_factory.mktemp(request.param))
    return path


def load(folder, **options):
    llm = LLM(folder, dtype="bfloat16", **{"speculation": "off"} | options)
    llm._loaded.stages.backend.cache.data[:, :2000] = 0xFF  # NaN, in any slot that is not written
    return llm


def test_the_same_bits_batched_chunked_preempted_cached_and_drafted(folder):
    cold = load(folder, prefix_caching=False, threads=1)
    alone = [answer(run(cold, *pair)[0]) for pair in zip(PROMPTS, PARAMS, strict=True)]
    results = []
    for options in [
        {},
        {"max_num_batched_tokens": 7},
        {"kv_cache_tokens": 270, "max_num_batched_tokens": 32},
        {"speculation": "on"},
    ]:
        llm = load(folder, **options)
        for _ in range(2):
            results += run(llm, PROMPTS, PARAMS)
            assert list(map(answer, results[-len(PROMPTS) :])) == alone, options
            llm._loaded.engine.scheduler.check_integrity()
    assert any(result.timings.preemptions for result in results)
    assert any(result.cached_tokens for result in results)
    assert any(0 < result.timings.drafts.kept < result.timings.drafts.made for result in results)


@pytest.mark.parametrize("reply", [1, 20, 150])
def test_a_second_turn_computes_few_known_tokens_again(folder, reply):
    llm, cold = load(folder), load(folder, prefix_caching=False)
    [first] = run(llm, PROMPTS[2], dataclasses.replace(GREEDY, max_tokens=reply))
    # Some templates give the reply back as it was, and some drop its reasoning.
    for known in (PROMPTS[2] + first.outputs[0].token_ids, PROMPTS[2][:-4]):
        [second] = run(llm, [*known, 3, 4, 5], GREEDY)
        assert len(known) - second.cached_tokens <= 64
        assert answer(second) == answer(run(cold, [*known, 3, 4, 5], GREEDY)[0])


def test_a_long_system_prompt_is_kept_once_two_requests_have_parted(folder):
    llm, params = load(folder), dataclasses.replace(GREEDY, max_tokens=2)
    cached = [
        run(llm, PROMPTS[2] + own, params)[0].cached_tokens for own in random_prompts(90, 91, 92)
    ]
    assert cached[0] == 0 and len(PROMPTS[2]) - cached[2] < 16


def test_windowed_layers_hold_only_their_window(tmp_path):
    tiny_model("mistral-window").save_pretrained(tmp_path)
    [prompt], params = random_prompts(400), dataclasses.replace(GREEDY, max_tokens=100)
    small = load(tmp_path, kv_cache_tokens=170, max_num_batched_tokens=16)
    [result] = run(small, prompt, params)
    assert answer(result) == answer(run(load(tmp_path), prompt, params)[0])
    assert result.timings.preemptions == 0
