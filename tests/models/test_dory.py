"""Dory at every depth, in both of its checkpoints' layouts."""

import re

import pytest
from safetensors.torch import load_file, save_file

from depthbatch import LLM, SamplingParams
from depthbatch.core.errors import ConfigError
from tests.models.tiny import assert_matches, random_prompts, tiny_model
from tests.support import answer, edited_copy, run

OPTIONS = {"dtype": "float32", "depth": 4, "kv_cache_tokens": 2048}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    tiny_model("dory").save_pretrained(folder := tmp_path_factory.mktemp("dory"))
    return folder


@pytest.mark.parametrize("depth", [1, 4])
def test_a_depth_gives_what_transformers_gives_with_that_many_loops(folder, depth):
    model = tiny_model("dory", n_recurrent_loops=depth)
    assert_matches(LLM(folder, **OPTIONS), model, random_prompts(2, 90), 8, depth=depth)


@pytest.mark.parametrize(
    "options", [{}, {"speculation": "on"}, {"max_num_batched_tokens": 7, "kv_cache_tokens": 130}]
)
def test_no_bit_depends_on_the_mix_of_depths(folder, options):
    prompts = random_prompts(3, 70, 70, 100, 70, 40)
    params = [
        SamplingParams(max_tokens=20, temperature=0, logprobs=1, ignore_eos=True, depth=depth)
        for depth in (1, 2, 4, 3, 1, 4)
    ]
    alone = LLM(folder, max_num_seqs=1, prefix_caching=False, speculation="off", **OPTIONS)
    expected, mixed = (
        list(map(answer, run(alone, prompts, params))),
        LLM(folder, **OPTIONS | options),
    )
    for _ in range(2):  # the second time, from the prefix cache
        assert list(map(answer, run(mixed, prompts, params))) == expected


def test_the_publishers_layout_numbers_attention_and_mlps_in_turns(folder, tmp_path):
    names = {"self_attn": (0, "mixer"), "lambda_1": (0, "attn_alpha")}
    names |= {"mlp": (1, "mixer"), "lambda_2": (1, "mlp_alpha")}

    def published(match):
        offset, name = names[match[2]]
        return f"layers.{2 * int(match[1]) + offset}.{name}"

    path = edited_copy(folder, tmp_path) / "model.safetensors"
    tensors = load_file(path).items()
    save_file({re.sub(r"layers\.(\d+)\.(\w+)", published, k): v for k, v in tensors}, path)
    assert_matches(LLM(tmp_path, dtype="float32"), tiny_model("dory"), random_prompts(30), 4)


def test_what_is_not_implemented_is_refused_by_name(folder, tmp_path):
    with pytest.raises(ConfigError, match="exit_threshold"):
        LLM(folder, exit_threshold=0.5)
    with pytest.raises(ConfigError, match="recurrent_kv_cache_mode"):
        LLM(edited_copy(folder, tmp_path, recurrent_kv_cache_mode="last_loop"))
