"""Looped models give their publishers' answers, however the requests are batched."""

import json

import numpy as np
import pytest

from depthbatch import LLM, SamplingParams
from tests.support import GOLDEN, answer, run

pytestmark = [
    pytest.mark.parametrize("family", ["ouro", "huginn", "nanbeige"]),
    pytest.mark.usefixtures("simulated_time"),
]


def load(family, **options):
    return LLM(GOLDEN / family, dtype="float32", **options)


def golden_runs(family):
    """Prompts, parameters and expected results of every run in the file."""
    golden = json.loads((GOLDEN / family / "expected.json").read_text())
    common = {"max_tokens": 24, "temperature": 0, "ignore_eos": True, "logprobs": 0}
    if golden["initial_state"]:
        common["initial_state"] = "zeros"
    modes = {"full": {}, "reduced": {"depth": golden["reduced_depth"]}}
    if rule := golden["exit_rule"]:
        modes["adaptive"] = {
            "exit_criterion": rule["criterion"],
            "exit_threshold": rule["threshold"],
            "min_depth": rule["min_depth"],
        }
    runs = [
        (
            case["prompt"],
            SamplingParams(**common, **settings),
            {"depths": [settings.get("depth", golden["full_depth"])] * 24} | case[mode],
        )
        for case in golden["cases"]
        for mode, settings in modes.items()
    ]
    return [list(column) for column in zip(*runs, strict=True)]


def assert_golden(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        [output] = result.outputs
        assert (output.token_ids, output.depths) == (wanted["tokens"], wanted["depths"])
        logprobs = [entry.logprob for entry in output.logprobs]
        np.testing.assert_allclose(logprobs, wanted["logprobs"], atol=5e-4, rtol=0)
        assert result.timings.mean_depth == pytest.approx(np.mean(output.depths), abs=1e-3)


def test_reference_back_end(family):
    prompts, params, expected = golden_runs(family)
    assert_golden(run(load(family, kernels="reference"), prompts, params), expected)


@pytest.mark.parametrize("policy", ["depth", "continuous"])
def test_alone_mixed_warm_and_preempted(family, policy):
    prompts, params, expected = golden_runs(family)
    lone = load(family, policy=policy, prefix_caching=False)
    alone = [run(lone, [prompt], p)[0] for prompt, p in zip(prompts, params, strict=True)]
    assert_golden(alone, expected)

    roomy = load(family, policy=policy, max_num_batched_tokens=50)
    mixed, warm = run(roomy, prompts, params), run(roomy, prompts, params)
    pressed = run(load(family, policy=policy, kv_cache_tokens=100), prompts, params)
    for results in (mixed, warm, pressed):
        assert list(map(answer, results)) == list(map(answer, alone))
    assert max(result.timings.batch_size.max for result in mixed) >= 12
    assert max(result.cached_tokens for result in warm) == 64
    assert any(result.timings.preemptions for result in pressed)


def test_a_second_turn_is_the_same_warm_or_cold(family):
    prompts, params, _ = golden_runs(family)
    warm, cold = load(family), load(family, prefix_caching=False)
    first = run(warm, prompts, params)
    turns = [[*r.prompt_token_ids, *r.outputs[0].token_ids, 5, 6] for r in first]
    second = run(warm, turns, params)
    assert list(map(answer, second)) == list(map(answer, run(cold, turns, params)))
    assert any(r.cached_tokens > len(prompt) for r, prompt in zip(second, prompts, strict=True))


def test_chat_template(family):
    chat = json.loads((GOLDEN / family / "expected.json").read_text())["chat"]
    [result] = load(family).chat(chat["messages"], SamplingParams(max_tokens=1), progress=False)
    assert result.prompt_token_ids == chat["tokens"]
