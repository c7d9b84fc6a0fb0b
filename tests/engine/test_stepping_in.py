"""A step may stop between any two sublayers, and no bit changes."""

import pytest

from depthbatch import LLM, SamplingParams
from tests.models.tiny import random_prompts, tiny_model
from tests.support import MINI_PROMPTS, OURO_MINI, answer, run

PARAMS = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=2)


def assert_stopping_changes_nothing(model, prompts, params, **options):
    expected = run(LLM(model, policy="continuous", **options), prompts, params)
    llm = LLM(model, max_num_seqs=3, max_num_batched_tokens=48, speculation="off", **options)
    scheduler, looks = llm._loaded.engine.scheduler, []

    def now_and_then():
        looks.append(len(looks) % 5 in (0, 3))
        return looks[-1]

    scheduler._is_worth_stopping, scheduler.wants_to_step_in = lambda batch: True, now_and_then
    assert list(map(answer, run(llm, prompts, params))) == list(map(answer, expected))
    assert sum(looks) > 10


@pytest.mark.parametrize(
    "case", ["gemma4-sharing", "qwen3_5_moe", "gpt_oss", "dory", "inkling", "granite"]
)
def test_each_kind_of_layer(case, tmp_path):
    tiny_model(case).save_pretrained(tmp_path)
    assert_stopping_changes_nothing(tmp_path, random_prompts(3, 70, 20, 100, 9), PARAMS)


def test_exits_and_rounded_weights():
    params = SamplingParams(max_tokens=12, seed=1, logprobs=1, exit_threshold=0.4)
    assert_stopping_changes_nothing(OURO_MINI, MINI_PROMPTS[:5], params, quantization="int4")
