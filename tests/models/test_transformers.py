"""Ordinary decoders give the tokens and logprobs that Transformers gives, in float32."""

import numpy as np
import pytest
import torch
import transformers

from depthbatch import LLM, SamplingParams
from tests.support import HI, SMOLLM2, edited_copy, run

TINY = {
    "vocab_size": 211,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CASES = {
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}}),
    "llama-linear-rope-and-biases": (
        "llama",
        {
            "rope_parameters": {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4},
            "attention_bias": True,
        },
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral-window": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "qwen3": ("qwen3", {"head_dim": 24}),
}


def tiny_model(model_type, settings):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **TINY, **settings)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # or norms are 1 and biases 0
            parameter.normal_(1 if "norm" in name else 0, 0.2)
    return model


def assert_matches(llm, model, prompts, count):
    params = SamplingParams(max_tokens=count, temperature=0, ignore_eos=True, logprobs=0)
    for result in run(llm, prompts, params):
        [output] = result.outputs
        with torch.no_grad():
            logits = model(torch.tensor([result.prompt_token_ids + output.token_ids])).logits
        best = logits[0, -count - 1 : -1].log_softmax(-1).max(-1)
        assert output.token_ids == best.indices.tolist()
        np.testing.assert_allclose([e.logprob for e in output.logprobs], best.values, atol=1e-3)


def random_prompts():
    return [np.random.default_rng(n).integers(0, 211, n).tolist() for n in (1, 17, 150)]


@pytest.mark.parametrize("kernels", ["native", "reference"])
@pytest.mark.parametrize("case", CASES)
def test_tiny_random_models(tmp_path, case, kernels):
    model = tiny_model(*CASES[case])
    model.save_pretrained(tmp_path, max_shard_size="100KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    llm = LLM(tmp_path, dtype="float32", kernels=kernels, max_num_batched_tokens=64)
    assert_matches(llm, model, random_prompts(), 16)


def test_rope_scaling_as_older_configs_spell_it(tmp_path):
    model = tiny_model(*CASES["llama3-rope"])
    model.save_pretrained(tmp_path / "new")
    old = {"rope_parameters": None, "rope_scaling": LLAMA3_ROPE, "rope_theta": 500}
    llm = LLM(edited_copy(tmp_path / "new", tmp_path / "old", **old), dtype="float32")
    assert_matches(llm, model, random_prompts(), 16)


def test_smollm2():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    llm = LLM(SMOLLM2, dtype="float32")
    chat = tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    [result] = llm.chat(HI, SamplingParams(max_tokens=1), progress=False)
    assert result.prompt_token_ids == chat
    long = " ".join(f"Day {day} had {day * 7 % 11} visitors." for day in range(40))
    assert_matches(llm, model, [chat, "def fibonacci(n):", "Le café 你好", long], 32)
