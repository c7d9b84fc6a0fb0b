"""Tiny random checkpoints of each family, with odd sizes and each config switch both ways."""

import copy

import numpy as np
import torch
import transformers

from depthbatch import SamplingParams
from tests.support import run

VOCABULARY = 211
TINY = {
    "vocab_size": VOCABULARY,
    "hidden_size": 48,
    "intermediate_size": 100,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
ANY_SIZE = {"experts_implementation": "eager"}
TRAINED = {"original_max_position_embeddings": 64, "rope_theta": 500.0}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
YARN = TRAINED | {"rope_type": "yarn", "factor": 8.0}
LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2, "intermediate_size": 38}
QWEN_EXPERTS = {"num_experts": 7, "num_experts_per_tok": 3, "moe_intermediate_size": 22}
GRANITE = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.11,
    "logits_scaling": 2.5,
}
DELTA = {
    "num_hidden_layers": 4,
    "head_dim": 24,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 14,
}
WINDOWS = ["sliding_attention", "full_attention"] * 3
GEMMA = {"num_hidden_layers": 6, "head_dim": 20, "sliding_window": 21, "layer_types": WINDOWS}
DORY = GEMMA | {"initializer_range": 0.15, "ngpt_alpha_init": 0.4}
INKLING = {
    "unpadded_vocab_size": VOCABULARY,
    "vocab_size": VOCABULARY + 13,
    "intermediate_size": 32,
    "num_hidden_layers": 8,
    "n_layers_per_attn_res_block": 2,
    "loop_config": {"core_start": 2, "core_end": 6, "num_passes": 3, "gate_rank": 8},
    "layer_types": ["hybrid_sliding", "hybrid"] * 4,
    "head_dim": 16,
    "swa_head_dim": 12,
    "swa_num_attention_heads": 6,
    "swa_num_key_value_heads": 2,
    "sliding_window_size": 12,
    "d_rel": 3,
    "rel_extent": 70,
    "log_scaling_n_floor": 9,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "route_scale": 1.5,
    "qk_l2_clip_threshold": 2.0,
    "rel_l2_clip_threshold": 0.5,
    "mlp_gate_softcap": 1.5,
    "mlp_up_softcap": 2.0,
    "final_logit_softcapping": 5.0,
}
GEMMA4 = GEMMA | {"global_head_dim": 72, "hidden_size_per_layer_input": 0}


def longrope(pairs, **more):
    short, long = np.linspace([1, 1], [2, 9], pairs).T.tolist()
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": short, "long_factor": long}
    return {"original_max_position_embeddings": 25, "rope_parameters": rope | more}


CASES = {
    "llama3-rope": ("llama", {"rope_parameters": LLAMA3_ROPE | TRAINED}),
    "llama-biases": (
        "llama",
        {"rope_parameters": LINEAR_ROPE, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("mistral", {"sliding_window": None, "head_dim": 32}),
    "mistral-window": ("mistral", {"sliding_window": 20}),
    "qwen2": ("qwen2", {"tie_word_embeddings": True}),
    "qwen2-window": (
        "qwen2",
        {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1},
    ),
    "qwen3-yarn": ("qwen3", {"head_dim": 24, "rope_parameters": YARN}),
    "qwen3_moe": ("qwen3_moe", QWEN_EXPERTS | {"norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3_moe-switched": (
        "qwen3_moe",
        QWEN_EXPERTS
        | {
            "decoder_sparse_step": 2,
            "use_sliding_window": True,
            "sliding_window": 9,
            "attention_bias": True,
        },
    ),
    "mixtral": ("mixtral", EXPERTS),
    "mixtral-window": ("mixtral", EXPERTS | {"sliding_window": 20, "num_experts_per_tok": 5}),
    "granite": ("granite", GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granitemoe": ("granitemoe", GRANITE | EXPERTS | {"tie_word_embeddings": True}),
    "gpt_oss": ("gpt_oss", EXPERTS | {"head_dim": 16, "sliding_window": 19}),
    "gpt_oss-switched": (
        "gpt_oss",
        EXPERTS
        | {
            "attention_bias": False,
            "swiglu_limit": 0.8,
            "swiglu_alpha": 1.2,
            "rope_parameters": YARN | {"attention_factor": 1.1},
        },
    ),
    "phi3": ("phi3", {"sliding_window": 20}),
    "phi3-longrope": ("phi3", longrope(3, partial_rotary_factor=0.5)),
    "smollm3": ("smollm3", {"no_rope_layer_interval": 2}),
    "smollm3-window": (
        "smollm3",
        {
            "no_rope_layers": [0, 1, 1],
            "use_sliding_window": True,
            "sliding_window": 20,
            "tie_word_embeddings": False,
        },
    ),
    "ministral3": (
        "ministral3",
        {
            "head_dim": 20,
            "rope_parameters": YARN
            | {"mscale": 1.0, "mscale_all_dim": 0.6, "llama_4_scaling_beta": 0.4},
        },
    ),
    "qwen3_5": ("qwen3_5_text", DELTA | {"tie_word_embeddings": True}),
    "qwen3_5-switched": (
        "qwen3_5_text",
        DELTA
        | {
            "full_attention_interval": 2,
            "attention_bias": True,
            "linear_conv_kernel_dim": 2,
            "rope_parameters": YARN | {"partial_rotary_factor": 0.5},
        },
    ),
    "qwen3_5_moe": (
        "qwen3_5_moe_text",
        DELTA | QWEN_EXPERTS | {"shared_expert_intermediate_size": 30},
    ),
    "dory": ("dory", DORY | {"n_input_layers": 2, "n_output_layers": 1}),
    "dory-switched": (
        "dory",
        DORY
        | {
            "n_input_layers": 0,
            "n_output_layers": 0,
            "n_recurrent_loops": 3,
            "layer_types": None,
            "attention_bias": True,
            "mlp_bias": True,
            "tie_word_embeddings": True,
            "ngpt_alpha_init": 0.2,
        },
    ),
    "inkling": ("inkling2_loop_text", INKLING),
    "inkling-switched": (
        "inkling2_loop_text",
        INKLING
        | {
            "num_hidden_layers": 3,
            "n_layers_per_attn_res_block": 1,
            "loop_config": {"core_start": 2, "core_end": 3, "num_passes": 2},
            "layer_types": ["hybrid", "hybrid", "hybrid_sliding"],
            "conv_kernel_size": 2,
            "rms_norm_eps": 0.1,
            "log_scaling_alpha": 0.5,
            "qk_l2_clip_threshold": 20.0,
        },
    ),
    "gemma3": ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 30, "rope_scaling": LINEAR_ROPE}),
    "gemma3-switched": (
        "gemma3_text",
        GEMMA
        | {
            "layer_types": None,
            "final_logit_softcapping": 3.0,
            "attention_bias": True,
            "tie_word_embeddings": False,
        },
    ),
    "gemma4-sharing": (
        "gemma4_text",
        GEMMA4
        | {
            "hidden_size_per_layer_input": 10,
            "vocab_size_per_layer_input": VOCABULARY,
            "num_kv_shared_layers": 3,
            "use_double_wide_mlp": True,
            "final_logit_softcapping": 5.0,
        },
    ),
    "gemma4-experts": (
        "gemma4_text",
        GEMMA4
        | QWEN_EXPERTS
        | {
            "enable_moe_block": True,
            "top_k_experts": 2,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "attention_bias": True,
        },
    ),
}


def disturbed(model):
    """Or norms and scales would be 1, and biases 0."""
    torch.manual_seed(0)
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point():
                is_scale = tensor.ndim == 1 and tensor.eq(1).all()
                tensor.normal_(1 if is_scale else 0, 1 if "sinks" in name else 0.2)
    return model.eval()


def tiny_config(case, **changes):
    model_type, settings = CASES[case]
    return transformers.AutoConfig.for_model(model_type, **copy.deepcopy(TINY | settings | changes))


def tiny_model(case, **changes):
    return disturbed(
        transformers.AutoModelForCausalLM.from_config(tiny_config(case, **changes), **ANY_SIZE)
    )


def random_prompts(*lengths):
    return [np.random.default_rng(n).integers(3, VOCABULARY, n).tolist() for n in lengths]


def assert_matches(llm, model, prompts, count, **settings):
    params = SamplingParams(
        max_tokens=count, temperature=0, ignore_eos=True, logprobs=0, **settings
    )
    switch = getattr(model.config, "original_max_position_embeddings", 0)
    for result in run(llm, prompts, params):
        [output] = result.outputs
        tokens = torch.tensor([result.prompt_token_ids + output.token_ids[:-1]])
        with torch.no_grad():
            logits = model(tokens).logits
            if switch:  # LongRoPE's angles depend on the length so far
                logits[:, :switch] = model(tokens[:, :switch]).logits
        best = logits[0, -count:].log_softmax(-1).max(-1)
        assert output.token_ids == best.indices.tolist()
        np.testing.assert_allclose([e.logprob for e in output.logprobs], best.values, atol=1e-3)
