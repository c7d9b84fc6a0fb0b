"""A GGUF file's tensors under their Hugging Face names, with the converter's changes undone."""

import logging
import re
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from depthbatch.core.arrays import Ints
from depthbatch.core.errors import ConfigError
from depthbatch.weights.gguf.blocks import is_widened, weight_of
from depthbatch.weights.gguf.config import ROPE_TENSORS, Values
from depthbatch.weights.gguf.header import Header
from depthbatch.weights.stored import StoredWeights
from depthbatch.weights.weight import Weight

_OUTSIDE_LAYERS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "output_scale.weight": "lm_head.logit_scale",
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
# A name with no suffix keeps its own `.weight` or `.bias`. `{}` is an expert's index.
_IN_LAYERS = {
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    "attn_sinks.weight": "self_attn.sinks",
    "ffn_gate_inp": "mlp.gate",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_exps": f"{{}}.{part}_proj" for part in ("gate", "up", "down")},
}
_GEMMA = {
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "layer_output_scale.weight": "layer_scalar",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
}
_QWEN3_5 = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in ("gate", "up", "down")},
}
_DORY = {
    "attn_gate": "mixer.g_proj",
    "attn_output": "mixer.o_proj",
    "attn_qk_scale.weight": "mixer.sqk",
    "attn_gate_scale.weight": "mixer.s_gate",
    **{f"attn_{part}": f"mixer.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mixer.{part}_proj" for part in ("gate", "up", "down")},
    **{f"ffn_{part}_scale.weight": f"mixer.suv_{part}" for part in ("gate", "up")},
}
_BY_ARCHITECTURE = {
    "dory": _DORY,
    "gemma3": _GEMMA,
    "gemma4": _GEMMA,
    "qwen35": _QWEN3_5,
    "qwen35moe": _QWEN3_5,
    "phi3": {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"},
    "granitemoe": {"ffn_gate_inp": "block_sparse_moe.router"},
    "gpt-oss": {"ffn_gate_inp": "mlp.router"},
}
_EXPERTS_UNDER = {"gemma4": "experts", "granitemoe": "block_sparse_moe.experts"}
_TURN_NEIGHBOURS = "llama", "mistral3", "granite", "granitemoe", "smollm3", "nanbeige"
_NORMS_PLUS_ONE = "gemma3", "qwen35", "qwen35moe"
_TOWERS = "v.", "a.", "mm."
_LAYER = re.compile(r"blk\.(\d{1,9})\.(.*)")


def read_gguf(header: Header, config: Values) -> StoredWeights:
    if widened := sorted({e.type for e in header.tensors.values() if is_widened(e.type)}):
        logging.getLogger("depthbatch").warning(
            "We have no kernels for %s, so those tensors are widened to 8 bits.", ", ".join(widened)
        )
    architecture = header.metadata["general.architecture"]
    guessing_heads = range(
        config["num_hidden_layers"], header.metadata[f"{architecture}.block_count"]
    )
    translate = _Translator(architecture, config)
    weights: dict[str, Weight] = {}
    for name, entry in header.tensors.items():
        layer = _LAYER.fullmatch(name)
        if name.startswith(_TOWERS) or (layer and int(layer[1]) in guessing_heads):
            continue
        weight = weight_of(name, entry)
        try:
            weights.update(translate(name, weight))
        except (ValueError, ZeroDivisionError):
            problem = f"has the shape {list(entry.shape)}, which its metadata does not explain"
            raise ConfigError(f"{name} in {header.path} {problem}") from None
    return StoredWeights(weights)


class _Translator:
    """A name that it doesn't know stays as it is, and is refused once the model has left it."""

    def __init__(self, architecture: str, config: Values) -> None:
        self._architecture, self._config = architecture, config
        self._names = _IN_LAYERS | _BY_ARCHITECTURE.get(architecture, {})

    def __call__(self, name: str, weight: Weight) -> Iterator[tuple[str, Weight]]:
        if not (layer := _LAYER.fullmatch(name)):
            if name not in ROPE_TENSORS:
                yield _renamed(name, _OUTSIDE_LAYERS) or name, self._restored(name, weight)
        elif (self._architecture, layer[2]) == ("dory", "residual_alpha.weight"):
            yield f"model.layers.{layer[1]}.{'mlp' if int(layer[1]) % 2 else 'attn'}_alpha", weight
        else:
            for own, part in self._in_layer(layer[2], weight):
                yield f"model.layers.{layer[1]}.{own}" if own else name, part

    def _in_layer(self, name: str, weight: Weight) -> Iterator[tuple[str | None, Weight]]:
        ours, config = _renamed(name, self._names), self._config
        if name == "ffn_gate_up_exps.weight":
            halves = _split(weight, 2 * config.get("num_local_experts", 0))
            yield from self._experts("{}.gate_proj.weight", halves[::2])
            yield from self._experts("{}.up_proj.weight", halves[1::2])
        elif ours and "{}" in ours:
            experts = _split(weight, config.get("num_local_experts", 0))
            if name.endswith(".bias"):
                experts = [Weight.of(bias.floats()[0]) for bias in experts]
            yield from self._experts(ours, experts)
        elif name == "ssm_beta_alpha.weight" and "ssm_beta" in self._names:
            for part, half in zip(("beta", "alpha"), _split(weight, 2), strict=True):
                yield from self._in_layer(f"ssm_{part}.weight", half)
        elif name == "attn_qkv_gate.weight" and "attn_gate" in self._names:
            first = weight.shape[0] - len(self._value_order(config["linear_value_head_dim"]))
            yield from self._in_layer("attn_qkv.weight", weight.span(0, first))
            yield from self._in_layer("attn_gate.weight", weight.span(first, weight.shape[0]))
        else:
            yield ours, self._restored(name, weight)

    def _experts(self, pattern: str, weights: list[Weight]) -> Iterator[tuple[str, Weight]]:
        under = _EXPERTS_UNDER.get(self._architecture, "mlp.experts")
        return ((f"{under}.{pattern.format(i)}", weight) for i, weight in enumerate(weights))

    def _restored(self, name: str, weight: Weight) -> Weight:
        stem = name.partition(".")[0]
        if stem in ("attn_q", "attn_k") and self._architecture in _TURN_NEIGHBOURS:
            # Each pair that RoPE turns is side by side there, and half a head apart here.
            pairs = np.arange(weight.shape[0]).reshape(-1, self._config["head_dim"] // 2, 2)
            return weight.rows(pairs.transpose(0, 2, 1).reshape(-1))
        if stem.endswith("norm") and stem != "ssm_norm" and self._architecture in _NORMS_PLUS_ONE:
            return weight.mapped("less one", lambda values: values - 1)
        if stem == "ffn_gate_inp_shexp" and len(weight.shape) == 1:
            return replace(Weight.of(weight.floats()[None]), origin=weight.origin)
        is_recurrent = self._names.get(stem, self._names.get(name, "")).startswith("linear_attn")
        return self._in_head_order(stem, weight) if is_recurrent and stem != "ssm_norm" else weight

    def _in_head_order(self, stem: str, weight: Weight) -> Weight:
        is_by_head = stem in ("ssm_a", "ssm_dt", "ssm_alpha", "ssm_beta")
        order = self._value_order(1 if is_by_head else self._config["linear_value_head_dim"])
        before = weight.shape[stem == "ssm_out"] - len(order)  # queries and keys
        if before < 0 or (before and stem not in ("attn_qkv", "ssm_conv1d")):
            raise ValueError
        if np.any(np.diff(order) < 0):
            if stem == "ssm_out":
                return weight.with_inputs_from(order.argsort())
            weight = weight.rows(np.append(np.arange(before), before + order))
        if stem == "ssm_conv1d":
            return replace(weight, shape=(weight.shape[0], 1, weight.shape[-1]))
        return weight.mapped("log", lambda rates: np.log(-rates)) if stem == "ssm_a" else weight

    def _value_order(self, size: int) -> Ints:
        """Value heads take turns among the key heads there. Here those of one are together."""
        keys, values = (self._config[f"linear_num_{kind}_heads"] for kind in ("key", "value"))
        return np.arange(values * size).reshape(-1, keys, size).swapaxes(0, 1).reshape(-1)


def _renamed(name: str, names: dict[str, str]) -> str | None:
    stem, _, suffix = name.rpartition(".")
    return names.get(name) or (f"{names[stem]}.{suffix}" if stem in names else None)


def _split(weight: Weight, count: int) -> list[Weight]:
    if weight.shape[0] % count:
        raise ValueError
    return weight.split(count)
