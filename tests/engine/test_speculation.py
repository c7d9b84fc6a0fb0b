"""Drafts save passes and never change an answer."""

import dataclasses

import pytest

from depthbatch import LLM, SamplingParams
from tests.support import GOLDEN, MINI_PROMPTS, OURO_MINI, SMOLLM2, answer, run

pytestmark = pytest.mark.usefixtures("simulated_time")

BASE = SamplingParams(max_tokens=32, temperature=0, ignore_eos=True, logprobs=2)
VARIANTS = [
    {},
    {"temperature": 0.8, "seed": 1, "top_p": 0.9},
    {"repetition_penalty": 1.3, "frequency_penalty": 0.5},
    {"stop": "\n\n", "ignore_eos": False, "min_tokens": 3},
    {"stop_token_ids": list(range(10, 30))},
    {"exit_threshold": 0.3, "temperature": 1, "seed": 2},
    {"depth": 2},
    {"depth": 1},
]
PARAMS = [dataclasses.replace(BASE, **variant) for variant in VARIANTS]


def core_passes(llm, prompts, params):
    meter = llm._loaded.stages.meters["core"]
    before = meter.passes
    results = [run(llm, [prompt], params)[0] for prompt in prompts]
    return meter.passes - before, results


@pytest.fixture(scope="module")
def plain():
    return LLM(OURO_MINI, speculation="off")


@pytest.mark.parametrize("cache", [None, 200])
def test_the_same_bits_alone_together_and_preempted(plain, cache):
    prompts = MINI_PROMPTS[: len(PARAMS)]
    expected = list(map(answer, run(plain, prompts, PARAMS)))
    llm = LLM(OURO_MINI, speculation="on", kv_cache_tokens=cache)
    together = run(llm, prompts, PARAMS)
    assert list(map(answer, together)) == expected
    assert [answer(run(llm, *pair)[0]) for pair in zip(prompts, PARAMS, strict=True)] == expected
    drafts = [result.timings.drafts for result in together]
    assert 0 < sum(each.kept for each in drafts) < sum(each.made for each in drafts)
    assert any(result.timings.preemptions for result in together) == bool(cache)


def test_a_real_model_needs_half_the_passes(plain):
    prompts, params = MINI_PROMPTS[:6], dataclasses.replace(BASE, max_tokens=64)
    drafted, _ = core_passes(LLM(OURO_MINI, speculation="on"), prompts, params)
    assert core_passes(plain, prompts, params)[0] >= 2 * drafted


@pytest.mark.parametrize("family", ["huginn", "nanbeige"])
def test_other_looped_families(family):
    prompts = [[5, 6, 7], list(range(3, 30))]
    off, on = (run(LLM(GOLDEN / family, speculation=s), prompts, BASE) for s in ("off", "on"))
    assert list(map(answer, on)) == list(map(answer, off))
    assert all(result.timings.drafts.made for result in on)


def test_replayed_acceptance_gives_the_passes_that_its_rates_imply():
    rates, params = [0.56, 0.86, 0.95], dataclasses.replace(BASE, max_tokens=400, logprobs=None)
    (off, plain), (on, drafted) = (
        core_passes(LLM(OURO_MINI, speculation=mode, replay_acceptance=rates), [[5]], params)
        for mode in ("off", "on")
    )
    assert answer(drafted[0]) == answer(plain[0])
    assert (off, on / 400) == (1600, pytest.approx(4 - sum(rates), abs=0.12))


def test_a_one_loop_model_drafts_from_its_prompt():
    text = "The committee will meet on Tuesday to review the budget for the new library wing."
    prompt = f"{text}\nRepeat: {text}\nRepeat: The committee"
    params = dataclasses.replace(BASE, max_tokens=14)
    (off, plain), (on, drafted) = (
        core_passes(LLM(SMOLLM2, speculation=mode), [prompt], params) for mode in ("off", "on")
    )
    assert answer(drafted[0]) == answer(plain[0])
    assert off - on == drafted[0].timings.drafts.kept > 8


@pytest.mark.parametrize("model", [SMOLLM2, OURO_MINI])
def test_drafts_follow_a_grammar(model):
    names = ["number_of_rooms_in_the_house", "distance_to_the_station", "year_of_construction"]
    schema = {"type": "object", "properties": {name: {"enum": [1, 22]} for name in names}}
    grammars = [
        {"json": schema | {"required": names, "additionalProperties": False}},
        {"regex": "(the cat sat on the (mat|hat), ){6}and slept"},
        {"grammar": 'start: (word "!"){9}\nword[max_tokens=2]: /[a-z ]+/'},  # it can't go back
    ]
    params = [
        SamplingParams(max_tokens=80, temperature=heat, seed=1, logprobs=1, structured_outputs=each)
        for each in grammars
        for heat in (0, 1)
    ]
    prompts = ["Describe it:"] * len(params)
    off, on = (run(LLM(model, speculation=mode), prompts, params) for mode in ("off", "on"))
    assert list(map(answer, on)) == list(map(answer, off))
    assert all(result.timings.drafts.kept > 9 for result in on[:4])
