"""Dory and Inkling, whose requests each run at a fixed depth of their own."""

import functools
import re

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from depthbatch import LLM, SamplingParams
from depthbatch.core.errors import ConfigError, RequestError
from tests.models.tiny import (
    ANY_SIZE,
    INKLING,
    assert_matches,
    disturbed,
    random_prompts,
    tiny_config,
    tiny_model,
)
from tests.support import answer, edited_copy, run

pytestmark = pytest.mark.usefixtures("simulated_time")

OPTIONS = {"dtype": "float32", "kv_cache_tokens": 2048}
KINDS = ["dory", "last_loop", "inkling"]


def model_of(kind, loops=2):
    if kind == "inkling":
        return tiny_model(kind, loop_config=INKLING["loop_config"] | {"num_passes": loops})
    mode = "per_loop" if kind == "dory" else kind
    return tiny_model("dory", n_recurrent_loops=loops, recurrent_kv_cache_mode=mode)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    @functools.cache
    def save(kind):
        model_of(kind).save_pretrained(folder := tmp_path_factory.mktemp(kind))
        return folder

    return save


def greedy(count, **settings):
    return SamplingParams(max_tokens=count, temperature=0, logprobs=1, ignore_eos=True, **settings)


@pytest.mark.parametrize("kind", KINDS)
def test_a_depth_gives_what_transformers_generates_with_that_many_loops(saved, kind):
    llm = LLM(saved(kind), max_num_batched_tokens=40, **OPTIONS)
    for depth, prompt in zip((1, 2, 4), random_prompts(30, 2, 150), strict=True):
        [output] = run(llm, [prompt], greedy(8, depth=depth))[0].outputs
        theirs = model_of(kind, depth).generate(
            torch.tensor([prompt]), do_sample=False, max_new_tokens=8, eos_token_id=None,
            use_cache=True, output_logits=True, return_dict_in_generate=True,
        )  # fmt: skip
        best = torch.cat(theirs.logits).log_softmax(-1).max(-1)
        assert output.token_ids == best.indices.tolist()
        # With the last loop fed back, Transformers itself is 6e-3 from its float64 result.
        noise = 2e-2 if kind == "last_loop" else 1e-3
        np.testing.assert_allclose([e.logprob for e in output.logprobs], best.values, atol=noise)


@pytest.mark.parametrize("kind", KINDS)
def test_no_bit_depends_on_the_mix_of_depths(saved, kind):
    prompts = random_prompts(3, 20, 20, 50, 20, 40)
    params = [greedy(90, depth=depth) for depth in (1, 2, 4, 3, 1, 4)]
    alone = LLM(saved(kind), max_num_seqs=1, prefix_caching=False, speculation="off", **OPTIONS)
    expected, preemptions = list(map(answer, run(alone, prompts, params))), 0
    for options in ({"speculation": "on"}, {"max_num_batched_tokens": 7, "kv_cache_tokens": 141}):
        mixed = LLM(saved(kind), **OPTIONS | options)
        for _ in range(2):  # the second time, from the prefix cache
            results = run(mixed, prompts, params)
            assert list(map(answer, results)) == expected
            preemptions += sum(result.timings.preemptions for result in results)
    assert preemptions


@pytest.mark.parametrize("kind", KINDS)
def test_a_coda_with_a_cache_keeps_a_prefix_to_its_own_depth(saved, kind):
    llm, [prompt] = LLM(saved(kind), **OPTIONS), random_prompts(70)
    hits = [run(llm, [prompt], greedy(2, depth=depth))[0].cached_tokens for depth in (4, 2, 2, 4)]
    assert hits == [0, 0] + [48 if kind == "inkling" else 64] * 2


def test_without_one_a_shallower_request_takes_a_deeper_ones_prefix(tmp_path):
    tiny_model("dory-switched").save_pretrained(tmp_path)
    llm, cold = LLM(tmp_path, **OPTIONS), LLM(tmp_path, prefix_caching=False, **OPTIONS)
    for depth, hit in ((2, 0), (1, 64), (4, 0), (3, 64)):
        warm, expected = (
            run(x, random_prompts(70), greedy(6, depth=depth))[0] for x in (llm, cold)
        )
        assert (warm.cached_tokens, answer(warm)) == (hit, answer(expected))


def test_a_reply_that_keeps_the_last_loop_is_never_taken_for_a_prompt(saved):
    llm, [prompt] = LLM(saved("last_loop"), **OPTIONS), random_prompts(20)
    longer = prompt + run(llm, [prompt], greedy(40))[0].outputs[0].token_ids
    [again] = run(llm, [longer], greedy(4))
    [cold] = run(LLM(saved("last_loop"), **OPTIONS), [longer], greedy(4))
    assert (again.cached_tokens, answer(again)) == (16, answer(cold))


def test_dorys_publisher_numbers_attention_and_mlps_in_turns(saved, tmp_path):
    names = {"self_attn": (0, "mixer"), "lambda_1": (0, "attn_alpha")}
    names |= {"mlp": (1, "mixer"), "lambda_2": (1, "mlp_alpha")}

    def published(match):
        offset, name = names[match[2]]
        return f"layers.{2 * int(match[1]) + offset}.{name}"

    path = edited_copy(saved("dory"), tmp_path) / "model.safetensors"
    tensors = load_file(path).items()
    save_file({re.sub(r"layers\.(\d+)\.(\w+)", published, k): v for k, v in tensors}, path)
    assert_matches(LLM(tmp_path, dtype="float32"), model_of("dory"), random_prompts(30), 4)


@pytest.mark.parametrize("as_published", [True, False])
def test_inkling_beside_its_vision_tower(tmp_path, as_published):
    vision = {"text_hidden_size": 48, "hidden_size": 16, "num_hidden_layers": 1}
    config = transformers.Inkling2LoopConfig(
        text_config=tiny_config("inkling-switched").to_dict(),
        vision_config=vision | {"num_attention_heads": 2, "intermediate_size": 8},
    )
    model = disturbed(transformers.AutoModelForImageTextToText.from_config(config, **ANY_SIZE))
    model.save_pretrained(tmp_path, save_original_format=as_published)
    assert_matches(LLM(tmp_path, dtype="float32"), model, random_prompts(30), 4)


@pytest.mark.parametrize("kind", ["dory", "inkling"])
def test_what_the_publisher_does_not_define_is_refused_by_name(saved, kind):
    with pytest.raises(ConfigError, match="exit_threshold"):
        LLM(saved(kind), exit_threshold=0.5)
    with pytest.raises(ConfigError, match="exit_criterion"):
        LLM(saved(kind), exit_criterion="cosine")
    llm = LLM(saved(kind), max_depth=3)
    for field in ({"exit_threshold": 0.5}, {"exit_criterion": "gate-cdf"}):
        with pytest.raises(RequestError, match=next(iter(field))):
            run(llm, random_prompts(3), greedy(1, **field))
    with pytest.raises(RequestError, match="depth must be an integer from 1 to 3"):
        run(llm, random_prompts(3), greedy(1, depth=4))


@pytest.mark.parametrize(
    "changes",
    [
        {"ngpt_enable_final_norm": True},
        {"input_transform": "concat"},
        {"n_input_layers": 3},
        {"n_recurrent_layers": 7},
        {"layer_types": ["full_attention", "full_attention", "mlp", "mlp"] * 3},
        {"hybrid_layer_pattern": "S-*-" * 3, "layer_types": None},
    ],
)
def test_another_wiring_of_dory_is_refused_by_name(saved, changes, tmp_path):
    with pytest.raises(ConfigError, match=next(iter(changes))):
        LLM(edited_copy(saved("dory"), tmp_path, **changes))


def test_dorys_gate_scale_multiplies_the_square_of_the_stored_one(saved, tmp_path):
    edited_copy(saved("dory"), tmp_path, attention_output_gate_logit_scale_init=4 * 48**0.5)
    tensors = load_file(path := tmp_path / "model.safetensors").items()
    save_file({name: x / 2 if name.endswith("s_gate") else x for name, x in tensors}, path)
    assert_matches(LLM(tmp_path, dtype="float32"), model_of("dory"), random_prompts(30), 4)
