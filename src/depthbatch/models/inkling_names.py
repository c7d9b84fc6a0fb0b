"""Inkling's tensors as its publisher stores them, under the names that Transformers gives them."""

import re

import numpy as np

from depthbatch.weights.weight import Reader, Weight, concat

_ROOT = "model.llm."
# Applied in order, to the part of a name after the text model's prefix.
_RENAMES = [
    (r"^lm_head", "unembed"),
    (r"^embed_tokens\.embed_norm", "embed_norm"),
    (r"^embed_tokens", "embed"),
    (r"^final_input\.query", "attn_res.output_query"),
    (r"^layers\.(\d+)\.mlp_input\.query", r"attn_res.mlp_queries.\1"),
    (r"([qkv]_input)_layernorm", r"\1_norm"),
    (r"input_layernorm", "attn_norm"),
    (r"post_attention_layernorm", "mlp_norm"),
    (r"post_attention_convolution", "attn_sconv"),
    (r"post_mlp_convolution", "mlp_sconv"),
    (r"conv1d\.", ""),
    (r"static_weight", "static_w"),
    (r"weight_proj\.weight", "weight_proj"),
    (r"self_attn", "attn"),
    (r"([kv])_proj\.sconv", r"\1_sconv"),
    (r"([kv])_proj\.linear", r"w\1_dv"),
    (r"q_proj\.linear", "wq_du"),
    (r"q_proj\.norm", "q_l2_clip"),
    (r"o_proj\.linear", "wo_ud"),
    (r"o_proj\.gate_proj", "gate_attn"),
    (r"sink_proj", "attn_sink_proj"),
    (r"relative_position_bias\.linear", "wr_du"),
    (r"relative_position_bias\.norm", "rel_l2_clip"),
    (r"relative_position_bias", "rel_logits_proj"),
    (r"e_score_correction_bias", "bias"),
    (r"experts\.gate_up_proj", "experts.w13_weight"),
    (r"experts\.down_proj", "experts.w2_weight"),
    (r"q_message_gate", "attn_message_gate"),
    (r"down_proj\.weight", "down_weight"),
    (r"message_gate_proj\.weight", "gain_weight"),
    (r"forget_gate_proj\.weight", "forget_weight"),
    (r"(\w+)_message_gate", r"controllers.\1"),
]


class PublishedNames:
    def __init__(self, reader: Reader, table_rows: int) -> None:
        self._reader, self._table_rows = reader, table_rows

    @classmethod
    def over(cls, reader: Reader, table_rows: int) -> Reader:
        """The reader itself, if its checkpoint has Transformers' names."""
        return cls(reader, table_rows) if f"{_ROOT}embed.weight" in reader else reader

    def __contains__(self, name: str) -> bool:
        return _published(name) in self._reader

    def skip(self, prefix: str) -> None:
        self._reader.skip(_published(prefix))

    def take(self, name: str, *shape: int) -> Weight:
        if name.endswith("message_input.query"):
            return self._message_queries(shape[0], shape[2])
        if name == "lm_head.weight":  # stored with as many rows as the embedding
            return self._reader.take(_published(name), self._table_rows, shape[1]).span(0, shape[0])
        weight = self._reader.take(_published(name), *shape)
        if not name.endswith("gate_up_proj"):
            return weight
        # Rows of the gate and of what it gates alternate.
        experts = weight.split(shape[0])
        order = np.arange(shape[1]).reshape(-1, 2).T.ravel()
        return concat(*(expert.rows(order) for expert in experts))

    def _message_queries(self, layers: int, width: int) -> Weight:
        """One tensor has each layer's for queries and the MLP, and one for keys and values."""
        outer, inner = (
            self._reader.take(f"{_ROOT}middle_cycle_cross_pass_{kind}queries", 2 * layers, width)
            .floats()
            .reshape(layers, 2, width)
            for kind in ("", "kv_")
        )
        return Weight.of(np.hstack([outer[:, :1], inner, outer[:, 1:]]).reshape(-1, width))


def _published(name: str) -> str:
    name = name.removeprefix("model.")
    if match := re.fullmatch(r"layers\.(\d+)\.attention_input\.query", name):
        return f"{_ROOT}attn_res.attn_queries.{int(match[1]) - 1}"  # the first layer has none
    for pattern, replacement in _RENAMES:
        name = re.sub(pattern, replacement, name)
    return _ROOT + name
