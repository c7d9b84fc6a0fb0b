"""Each family gives the tokens and logprobs that Transformers gives, in float32."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from depthbatch import LLM, SamplingParams
from tests.models.tiny import (
    ANY_SIZE,
    CASES,
    LLAMA3_ROPE,
    WINDOWS,
    assert_matches,
    disturbed,
    random_prompts,
    tiny_config,
    tiny_model,
)
from tests.support import HI, SMOLLM2, edited_copy

PROMPTS = random_prompts(1, 17, 150)


def load(folder, **options):
    return LLM(folder, dtype="float32", max_num_batched_tokens=64, **options)


@pytest.mark.parametrize("case", CASES)
def test_tiny_random_models(tmp_path, case):
    model = tiny_model(case)
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    for kernels in ("native", "reference"):
        assert_matches(load(tmp_path, kernels=kernels), model, PROMPTS, 16)


@pytest.mark.parametrize("case", ["mixtral", "qwen3_moe", "granitemoe", "qwen3_5_moe"])
def test_experts_as_transformers_holds_them_in_memory(tmp_path, case):
    """By default it saves them as their publishers did."""
    model = tiny_model(case)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert any("gate_up_proj" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_matches(load(tmp_path), model, PROMPTS[1:2], 4)


@pytest.mark.parametrize(
    ("case", "older"),
    [
        (
            "llama3-rope",
            {
                "rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 64},
                "rope_theta": 500,
            },
        ),
        (
            "gemma3",
            {
                "rope_scaling": {"rope_type": "linear", "factor": 4},
                "rope_theta": 1e4,
                "rope_local_base_freq": 1e4,
                "sliding_window_pattern": 2,
                "layer_types": ...,
            },
        ),
        (
            "gemma4-experts",
            {
                "per_layer_config": ...,
                "global_head_dim": 72,
                "num_global_key_value_heads": 1,
                "rope_parameters": ...,
                "layer_types": WINDOWS,
            },
        ),
    ],
)
def test_configs_as_publishers_spell_them(tmp_path, case, older):
    model = tiny_model(case)
    model.save_pretrained(tmp_path)
    config = json.loads((tmp_path / "config.json").read_text()) | {"rope_parameters": ...} | older
    (tmp_path / "config.json").write_text(
        json.dumps({k: v for k, v in config.items() if v is not ...})
    )
    assert_matches(load(tmp_path), model, PROMPTS, 4)


SMALL = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}
QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}


@pytest.mark.parametrize("original", [True, False])
@pytest.mark.parametrize(
    ("model_type", "case", "tower"),
    [
        ("gemma3", "gemma3", SMALL),
        (
            "gemma4",
            "gemma4-sharing",
            SMALL | {"num_key_value_heads": 2, "position_embedding_size": 8},
        ),
        ("mistral3", "ministral3", SMALL | {"model_type": "pixtral"}),
        ("mistral3", "mistral-window", SMALL | {"model_type": "pixtral"}),
        ("qwen3_5", "qwen3_5-switched", QWEN_TOWER),
        ("qwen3_5_moe", "qwen3_5_moe", QWEN_TOWER),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_text_model_beside_a_vision_tower(tmp_path, model_type, case, tower, original):
    config = transformers.AutoConfig.for_model(
        model_type, text_config=tiny_config(case).to_dict(), vision_config=dict(tower)
    )
    model = disturbed(transformers.AutoModelForImageTextToText.from_config(config, **ANY_SIZE))
    model.save_pretrained(tmp_path, save_original_format=original)
    assert_matches(load(tmp_path), model, PROMPTS[1:2], 4)


def test_what_a_publisher_stores_and_never_reads_is_passed_over(tmp_path):
    model = tiny_model("gemma4-sharing")
    model.save_pretrained(tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    tensors |= {
        "model.layers.5.self_attn.k_proj.weight": torch.ones(2),
        "mtp.fc.weight": torch.ones(2),
    }
    tensors |= {"model.audio_tower.steps": torch.ones(2, dtype=torch.int64)}
    save_file({name: x.clone() for name, x in tensors.items()}, tmp_path / "model.safetensors")
    assert_matches(load(tmp_path), model, PROMPTS[1:2], 4)


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_looked_for(tmp_path):
    tiny_config("mixtral").save_pretrained(tmp_path / "tiny")
    huge = edited_copy(tmp_path / "tiny", tmp_path / "huge", intermediate_size=1 << 32)
    with pytest.raises(ValueError, match=r"take 17,694,720 MiB in bfloat16, and [\d,]+ MiB"):
        LLM(huge)


def test_smollm2():
    model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOLLM2)
    llm = LLM(SMOLLM2, dtype="float32")
    chat = tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    [result] = llm.chat(HI, SamplingParams(max_tokens=1), progress=False)
    assert result.prompt_token_ids == chat
    long = " ".join(f"Day {day} had {day * 7 % 11} visitors." for day in range(40))
    assert_matches(llm, model, [chat, "def fibonacci(n):", "Le café 你好", long], 32)
