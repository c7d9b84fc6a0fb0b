"""A GGUF file's metadata, as the config.json and generation_config.json that it came from."""

import math
import re
from collections.abc import Callable
from typing import Any, NoReturn

from depthbatch.core.errors import ConfigError
from depthbatch.weights.gguf.blocks import weight_of
from depthbatch.weights.gguf.header import Header

Values = dict[str, Any]

MODEL_TYPES = {
    "llama": "llama",
    "mistral3": "ministral3",
    "qwen2": "qwen2",
    "qwen3": "qwen3",
    "qwen3moe": "qwen3_moe",
    "qwen35": "qwen3_5_text",
    "qwen35moe": "qwen3_5_moe_text",
    "granite": "granite",
    "granitemoe": "granitemoe",
    "gpt-oss": "gpt_oss",
    "phi3": "phi3",
    "smollm3": "smollm3",
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "nanbeige": "nanbeige",
    "dory": "dory",
}
ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"

_COMMON = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.causal": "is_causal",
}
_EXPERTS = {
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_YARN = {
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_truncate": "truncate",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
}
_DORY = {
    "input_layer_count": "n_input_layers",
    "recurrent_layer_count": "n_recurrent_layers",
    "output_layer_count": "n_output_layers",
    "recurrent_kv_cache_mode": "recurrent_kv_cache_mode",
    "init_std": "initializer_range",
    "alpha_init": "ngpt_alpha_init",
    "gate_init": "attention_output_gate_logit_scale_init",
}
_SAMPLING = {
    "temp": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "penalty_repeat": "repetition_penalty",
}
# Tensors' shapes are checked instead, or they concern images or other tasks.
_NO_EFFECT = (
    "vocab_size", "attention.value_length", "attention.value_length_swa", "rope.dimension_sections",
    "rope.dimension_count_swa", "pooling_type", "tensor_data_layout", "use_parallel_residual",
)  # fmt: skip
_NO_EFFECT_AT_ONE = (
    "rope.scaling.attn_factor", "rope.scaling.yarn_ext_factor", "expert_group_count",
    "expert_group_used_count", "expert_gating_func", "expert_weights_scale",
)  # fmt: skip
_TOWERS = "vision.", "audio.", "mm."  # some converters keep them in the model's file
_SIZE = re.compile(r"(?<!context)_(length|count|size|rank|kernel)")
_FULL, _SLIDING = "full_attention", "sliding_attention"
_PATTERN = "attention.sliding_window_pattern"
_GEMMA3_27B_LAYERS = 62
_SLACK = 64  # a size that no tensor has, such as an unused MLP's, may pass all that do


class _Keys:
    """The keys under the architecture's name. Each must be taken, or it is refused."""

    def __init__(self, header: Header, architecture: str) -> None:
        self.header, self._prefix = header, f"{architecture}."
        own = {
            key.removeprefix(self._prefix): value
            for key, value in header.metadata.items()
            if key.startswith(self._prefix)
        }
        self.left = {
            k: v for k, v in own.items() if k not in _NO_EFFECT and not k.startswith(_TOWERS)
        }
        # A model builds lists and tables of these sizes before it asks for any tensor.
        most = max(len(header.tensors), *(max(entry.shape) for entry in header.tensors.values()))
        for key, value in self.left.items():
            sizes = value if isinstance(value, list) else [value]
            if _SIZE.search(key) and any(
                type(size) is int and size > _SLACK * most for size in sizes
            ):
                raise ConfigError(f"{self._prefix}{key} is more than {header.path} can hold")

    def take(self, key: str, default: Any = None) -> Any:
        return self.left.pop(key, default)

    def count(self, key: str, default: int | None = None) -> int:
        if type(value := self.take(key, default)) is not int or value < 0:
            raise ConfigError(f"{self._prefix}{key} is {value!r} in {self.header.path}")
        return value

    def renamed(self, names: dict[str, str]) -> Values:
        return {ours: self.take(key) for key, ours in names.items() if key in self.left}

    def each_layer(self, key: str, if_set: Any, if_not: Any) -> list[Any] | None:
        flags = self.take(key)
        return [if_set if flag else if_not for flag in flags] if flags else None

    def has(self, tensor: str) -> bool:
        return tensor in self.header.tensors

    def numbers(self, tensor: str) -> list[float]:
        return list(weight_of(tensor, self.header.tensors[tensor]).floats().reshape(-1).tolist())

    def refuse(self, key: str) -> NoReturn:
        value = self.header.metadata[self._prefix + key]
        raise ConfigError(
            f"{self.header.path} sets {self._prefix}{key} to {value!r}, which is not implemented"
        )


def model_config(header: Header) -> Values:
    architecture = header.metadata.get("general.architecture")
    if str(architecture) not in MODEL_TYPES:
        raise ConfigError(
            f"{header.path} has the architecture {architecture!r}, which is not implemented;"
            f" these are: {', '.join(sorted(MODEL_TYPES))}"
        )
    if (embedding := header.tensors.get("token_embd.weight")) is None:
        raise ConfigError(f"{header.path} is no whole model: it has no token_embd.weight")
    if rotated := [key for key in header.metadata if ".hadamard." in key]:
        raise ConfigError(f"{header.path} sets {rotated[0]}, which is not implemented")
    keys = _Keys(header, str(architecture))
    try:
        config = _common(keys) | {"model_type": MODEL_TYPES[str(architecture)]}
        config["vocab_size"] = embedding.shape[0]
        config |= _FAMILIES.get(config["model_type"], lambda *_: {})(keys, config)
    except (TypeError, ValueError, LookupError, ArithmeticError) as error:
        raise ConfigError(f"the metadata of {header.path} is not valid: {error!r}") from None
    for key, value in keys.left.items():
        # Zero leaves a feature off, or a number at its default. This one switch is usually on.
        is_usual = value == 1 if key == "expert_weights_norm" else not value
        if not is_usual and not (value == 1 and key in _NO_EFFECT_AT_ONE):
            keys.refuse(key)
    return config


def generation_config(header: Header) -> Values:
    prefix = "general.sampling."
    for key in ("xtc_probability", "mirostat"):
        if header.metadata.get(prefix + key):
            raise ConfigError(f"{header.path} sets {prefix}{key}, which is not implemented")
    banned = {"suppress_tokens": header.metadata.get("tokenizer.ggml.suppress_tokens")}
    return banned | {ours: header.metadata.get(prefix + key) for key, ours in _SAMPLING.items()}


def _common(keys: _Keys) -> Values:
    config: Values = keys.renamed(_COMMON | _EXPERTS) | {
        # The last layers may be heads that guess several tokens.
        "num_hidden_layers": keys.count("block_count") - keys.count("nextn_predict_layers", 0),
        "tie_word_embeddings": not keys.has("output.weight"),
        "attention_bias": keys.has("blk.0.attn_output.bias") or keys.has("blk.3.attn_output.bias"),
        "mlp_bias": keys.has("blk.0.ffn_down.bias"),
        "sliding_window": None,
    }
    config.setdefault("num_key_value_heads", config["num_attention_heads"])
    config.setdefault("head_dim", config["hidden_size"] // config["num_attention_heads"])
    size = config["head_dim"]
    # Half a pair more, so that rounding down gives the count back.
    if (turned := keys.count("rope.dimension_count", size)) != size:
        config["partial_rotary_factor"] = (turned + 0.5) / size
    return config | {"rope_parameters": _rope(keys)}


def _rope(keys: _Keys) -> Values:
    is_scaled = keys.left.get("rope.scaling.factor") not in (None, 0, 1)
    kind = keys.take("rope.scaling.type", "linear" if is_scaled else "none")
    rope = {
        "rope_type": "default" if kind == "none" else kind,
        "rope_theta": keys.take("rope.freq_base", 10_000),
        "factor": keys.take("rope.scaling.factor"),
        "original_max_position_embeddings": keys.take("rope.scaling.original_context_length"),
    }
    if not keys.take("rope.scaling.finetuned", True) and "embedding_scale" in keys.left:
        keys.refuse("rope.scaling.finetuned")  # to Granite it means that nothing turns
    divisors, short, long = ROPE_TENSORS
    if keys.has(divisors):
        if kind not in ("none", "linear") or keys.has(long):
            raise ConfigError(
                f"{keys.header.path} has {divisors} and {kind} scaling: not implemented"
            )
        factor = rope["factor"] if kind == "linear" and is_scaled else 1
        return rope | {
            "rope_type": "divided",
            "divisors": [factor * x for x in keys.numbers(divisors)],
        }
    if kind == "yarn":
        return rope | keys.renamed(_YARN) | {"mscale": 1}
    if keys.has(long):
        factors = {"short_factor": keys.numbers(short), "long_factor": keys.numbers(long)}
        scale = keys.take("rope.scaling.attn_factor", 1)
        return rope | factors | {"rope_type": "longrope", "attention_factor": scale}
    return rope


def _llama(keys: _Keys, config: Values) -> Values:
    return {"model_type": "mixtral"} if config.get("num_local_experts") else {}


def _ministral3(keys: _Keys, config: Values) -> Values:
    rope = config["rope_parameters"]
    if not (growth := keys.take("attention.temperature_scale")):
        return {"model_type": "mistral"}
    return {"rope_parameters": rope | {"llama_4_scaling_beta": growth}}


def _qwen3_moe(keys: _Keys, config: Values) -> Values:
    return {"norm_topk_prob": keys.take("expert_weights_norm", True)}


def _qwen3_5(keys: _Keys, config: Values) -> Values:
    heads, kinds = keys.count("ssm.time_step_rank"), ("linear_attention", _FULL)
    recurrent = keys.each_layer("attention.recurrent_layers", *kinds)
    return {
        "linear_num_key_heads": keys.count("ssm.group_count"),
        "linear_num_value_heads": heads,
        "linear_key_head_dim": keys.count("ssm.state_size"),
        "linear_value_head_dim": keys.count("ssm.inner_size") // heads,
        "linear_conv_kernel_dim": keys.count("ssm.conv_kernel"),
        "full_attention_interval": keys.take("full_attention_interval"),
        "layer_types": recurrent and recurrent[: config["num_hidden_layers"]],
        "partial_rotary_factor": config.get("partial_rotary_factor", 1),
        "num_experts": config.get("num_local_experts"),
        "shared_expert_intermediate_size": keys.take("expert_shared_feed_forward_length"),
    }


def _granite(keys: _Keys, config: Values) -> Values:
    usual = {"attention_multiplier": 1 / math.sqrt(config["head_dim"])}
    return usual | keys.renamed(
        {
            "attention.scale": "attention_multiplier",
            "embedding_scale": "embedding_multiplier",
            "residual_scale": "residual_multiplier",
            "logit_scale": "logits_scaling",
        }
    )


def _windowed(keys: _Keys, config: Values) -> Values:
    return {"sliding_window": keys.take("attention.sliding_window") or None}


def _gpt_oss(keys: _Keys, config: Values) -> Values:
    """Older files leave out `truncate`."""
    rope = {"truncate": False} | config["rope_parameters"]
    return _windowed(keys, config) | {"rope_parameters": rope}


def _phi3(keys: _Keys, config: Values) -> Values:
    trained = config["rope_parameters"]["original_max_position_embeddings"]
    return _windowed(keys, config) | {"original_max_position_embeddings": trained}


def _smollm3(keys: _Keys, config: Values) -> Values:
    return {"no_rope_layers": keys.each_layer("attention.rope_pattern", 1, 0)}


def _gemma(keys: _Keys, config: Values) -> Values:
    local = {"rope_theta": keys.take("rope.freq_base_swa", 10_000)}
    return _windowed(keys, config) | {
        "rope_parameters": {_FULL: config["rope_parameters"], _SLIDING: local},
        "final_logit_softcapping": keys.take("final_logit_softcapping"),
    }


def _gemma3(keys: _Keys, config: Values) -> Values:
    """The file leaves out the scale of scores, which only the 27B model does not take by head."""
    is_27b = config["num_hidden_layers"] == _GEMMA3_27B_LAYERS
    size = config["hidden_size"] // config["num_attention_heads"] if is_27b else config["head_dim"]
    own = _gemma(keys, config) | {"query_pre_attn_scalar": size}
    if isinstance(keys.left.get(_PATTERN), list):
        return own | {"layer_types": keys.each_layer(_PATTERN, _SLIDING, _FULL)}
    return own | {"sliding_window_pattern": keys.take(_PATTERN) if own["sliding_window"] else 1}


def _gemma4(keys: _Keys, config: Values) -> Values:
    kinds = keys.each_layer(_PATTERN, _SLIDING, _FULL) or []
    heads, inner = (
        value if isinstance(value, list) else [value] * len(kinds)
        for value in (config["num_key_value_heads"], config["intermediate_size"])
    )
    sizes = {_FULL: config["head_dim"], _SLIDING: keys.count("attention.key_length_swa")}
    input_table = keys.header.tensors.get("per_layer_token_embd.weight")
    return _gemma(keys, config) | {
        "layer_types": kinds,
        "per_layer_config": {
            str(index): {"head_dim": sizes[kind], "num_key_value_heads": heads[index]}
            for index, kind in enumerate(kinds)
        },
        "num_key_value_heads": heads[0],
        "intermediate_size": inner[0],
        "use_double_wide_mlp": inner[-1] != inner[0],
        "attention_k_eq_v": not keys.has(f"blk.{kinds.index(_FULL)}.attn_v.weight"),
        "num_kv_shared_layers": keys.count("attention.shared_kv_layers", 0),
        "hidden_size_per_layer_input": keys.count("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": input_table and input_table.shape[0],
        "enable_moe_block": bool(config.get("num_local_experts")),
        "num_experts": config.get("num_local_experts"),
        "top_k_experts": config.get("num_experts_per_tok"),
    }


def _nanbeige(keys: _Keys, config: Values) -> Values:
    return keys.renamed({name: name for name in ("num_loops", "skip_loop_final_norm")})


def _dory(keys: _Keys, config: Values) -> Values:
    """A block is attention or an MLP. Its profile says which of two bases RoPE has there."""
    pattern = keys.take("layer_pattern")
    kinds = [{"S": _SLIDING, "*": _FULL, "-": "mlp"}[letter] for letter in pattern]
    profiles = zip(kinds, keys.take("rope.profile"), strict=True)
    if any(kind != "mlp" and profile != 1 + (kind == _SLIDING) for kind, profile in profiles):
        keys.refuse("rope.profile")
    local = {"rope_theta": keys.take("rope.freq_base_2")}
    if keys.take("rope.freq_base_swa", local["rope_theta"]) != local["rope_theta"]:
        keys.refuse("rope.freq_base_swa")
    own = {
        "layer_types": kinds,
        "n_recurrent_loops": keys.count("num_loops", keys.take("recurrent_loop_count")),
        "rope_parameters": {_FULL: config["rope_parameters"], _SLIDING: local},
    }
    return own | _windowed(keys, config) | keys.renamed(_DORY)


_FAMILIES: dict[str, Callable[[_Keys, Values], Values]] = {
    "llama": _llama,
    "ministral3": _ministral3,
    "qwen3_moe": _qwen3_moe,
    "qwen3_5_text": _qwen3_5,
    "qwen3_5_moe_text": _qwen3_5,
    "granite": _granite,
    "granitemoe": _granite,
    "gpt_oss": _gpt_oss,
    "phi3": _phi3,
    "smollm3": _smollm3,
    "gemma3_text": _gemma3,
    "gemma4_text": _gemma4,
    "nanbeige": _nanbeige,
    "dory": _dory,
}
