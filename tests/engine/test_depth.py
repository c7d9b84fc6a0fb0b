"""Depth and exits as a user controls them, with a real gate where it matters."""

import dataclasses
import json

import numpy as np
import pytest

from depthbatch import LLM, SamplingParams
from depthbatch.core.errors import RequestError
from depthbatch.core.protocol import ExitRule, Request
from depthbatch.engine.runner.batch import RowBatch
from depthbatch.engine.runner.exits import ExitRules
from depthbatch.engine.steps import Layout
from depthbatch.models.config import Config
from depthbatch.models.families import model_for
from tests.support import GOLDEN, HI, MINI_PROMPTS, OURO_MINI, answer, edited_copy, run

pytestmark = pytest.mark.usefixtures("simulated_time")

PROMPTS = MINI_PROMPTS[:16]


def params(**settings):
    return SamplingParams(**{"max_tokens": 32, "temperature": 0, "ignore_eos": True} | settings)


def depths(llm, prompt=(5, 6, 7), **settings):
    return run(llm, prompt, params(**settings))[0].outputs[0].depths


@pytest.fixture(scope="module")
def mini():
    return LLM(OURO_MINI)


def test_the_default_is_full_depth_and_a_threshold_of_one_never_exits(mini):
    assert depths(mini, PROMPTS[0]) == depths(mini, PROMPTS[0], exit_threshold=1) == [4] * 32


def test_a_lower_threshold_exits_sooner(mini):
    means = [np.mean(depths(mini, PROMPTS[0], exit_threshold=x)) for x in (0.05, 0.5, 0.9)]
    assert means[0] < means[1] < means[2]
    assert depths(mini, PROMPTS[0], exit_threshold=0, min_depth=2) == [4] + [2] * 31


def test_policies_and_pressure_change_no_answer_with_a_real_gate(mini):
    mixed = [
        params(exit_threshold=(0.1, 0.5, None)[i % 3], depth=4 - i % 2, temperature=1, seed=i)
        for i in range(len(PROMPTS))
    ]
    mixed = [dataclasses.replace(each, logprobs=2) for each in mixed]
    alone = [answer(run(mini, *pair)[0]) for pair in zip(PROMPTS, mixed, strict=True)]
    for policy in ("depth", "continuous", "dynamic", "static", "none"):
        results = run(LLM(OURO_MINI, policy=policy, kv_cache_tokens=200), PROMPTS, mixed)
        assert list(map(answer, results)) == alone
        assert any(result.timings.preemptions for result in results) == (policy != "none")


def test_a_request_overrides_the_servers_settings():
    llm = LLM(GOLDEN / "ouro", depth=3, exit_threshold=0, min_depth=2)
    assert depths(llm) == [3] + [2] * 31
    assert depths(llm, exit_criterion="gate-cdf", min_depth=1) == [3] + [1] * 31
    assert depths(llm, depth=4, exit_threshold=1) == [4] * 32
    assert depths(llm, depth=1) == [1] * 32


@pytest.mark.parametrize(
    ("family", "settings", "message"),
    [
        ("ouro", {"depth": 0}, "from 1 to 4"),
        ("ouro", {"depth": 5}, "from 1 to 4"),
        ("ouro", {"depth": 2, "min_depth": 3}, "from 1 to 2"),
        ("ouro", {"exit_threshold": 1.5}, "from 0 to 1"),
        ("ouro", {"exit_criterion": "gate-cdf"}, "needs an exit_threshold"),
        ("ouro", {"exit_criterion": "latent-diff"}, "allowed: gate-cdf"),
        ("ouro", {"initial_state": "zeros"}, "no initial state"),
        ("nanbeige", {"exit_threshold": 0.5}, "no exit rule.*from 1 to 2"),
        ("huginn", {"exit_criterion": "kl"}, "'kl' needs the coda.*latent-diff, cosine"),
        ("huginn", {"initial_state": "ones"}, '"random" or "zeros"'),
    ],
    ids=str,
)
def test_refusals_say_what_is_allowed(family, settings, message):
    with pytest.raises(RequestError, match=message):
        depths(LLM(GOLDEN / family), **settings)


def test_huginn_loops_as_far_as_the_server_allows():
    assert depths(LLM(GOLDEN / "huginn", depth=12), max_tokens=2) == [12, 12]


def test_huginns_noise_is_repeatable_and_kept_apart_from_zeros_in_the_cache():
    prompt, llm = list(range(40)), LLM(GOLDEN / "huginn")
    [zeros] = run(llm, prompt, params(logprobs=0, initial_state="zeros"))
    [cold], [warm] = (run(llm, prompt, params(logprobs=0)) for _ in range(2))
    assert (cold.cached_tokens, warm.cached_tokens) == (0, 32)
    assert answer(cold) == answer(warm) != answer(zeros)


def test_huginns_noise_is_the_publishers_cut_normal():
    model = model_for(Config(json.loads((GOLDEN / "huginn/config.json").read_text())))
    noise = np.array([model.initial_state(position) for position in range(500)])
    assert noise.std() == pytest.approx(0.632 * 0.9866, rel=0.02)
    assert 1.8 < np.abs(noise).max() < 1.898


@pytest.mark.parametrize(("threshold", "exits"), [(0.29, False), (0.30, True)])
def test_cosine_rule(threshold, exits):
    rules, pair = ExitRules(Layout(2, 2, 8, 4, (), 8)), np.arange(2)
    for seat in pair:
        rules.seat(seat, Request(0, pair, 1, 4, 0, exit_rule=ExitRule("cosine", threshold, 1)))
    before, after = np.array([[2.0, 0], [0, 0]]), np.array([[3.0, 3], [1, 1]])
    decided = rules.decide(RowBatch.new(pair, pair, pair, pair), pair, before, after, None)
    assert decided.tolist() == [exits, False]  # 1 - cos 45° is 0.293; a zero state never exits


def test_nanbeige_counts_loops_from_its_loss_weights(tmp_path):
    llm = LLM(edited_copy(GOLDEN / "nanbeige", tmp_path, loop_loss_weights=[0.1, 0.2]))
    assert depths(llm, max_tokens=1) == [3]


def test_nanbeige_can_norm_after_the_last_loop_alone(tmp_path):
    models = (
        GOLDEN / "nanbeige",
        edited_copy(GOLDEN / "nanbeige", tmp_path, skip_loop_final_norm=True),
    )
    for depth, same in ((1, True), (2, False)):
        usual, skipping = (run(LLM(m), [3], params(depth=depth, logprobs=0))[0] for m in models)
        assert (answer(usual) == answer(skipping)) == same


@pytest.mark.parametrize("token", [0, 2])
def test_ouro_ends_a_chat_turn_on_both_tokens_whatever_it_declares(tmp_path, token):
    folder = edited_copy(GOLDEN / "ouro", tmp_path, eos_token_id=1)
    [result] = LLM(folder).chat(HI, SamplingParams(logit_bias={token: 100}), progress=False)
    assert (result.outputs[0].token_ids, result.outputs[0].finish_reason) == ([token], "stop")


def test_replayed_depths_are_even_and_the_same_under_both_policies():
    seen = [
        [r.outputs[0].depths[1:] for r in run(llm, PROMPTS, params(max_tokens=64))]
        for llm in (
            LLM(OURO_MINI, replay_depths=[1, 2, 3, 4], policy=policy)
            for policy in ("depth", "continuous")
        )
    ]
    assert seen[0] == seen[1]
    shares = np.bincount(np.ravel(seen[0])) / np.size(seen[0])
    np.testing.assert_allclose(shares, [0, 0.25, 0.25, 0.25, 0.25], atol=0.05)
