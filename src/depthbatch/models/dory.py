"""Dory: input, recurrent and output layers, whose state stays on the unit sphere.

A branch doesn't add to the state. It moves the state part of the way towards its own result.
"""

import math
from collections.abc import Sequence

import numpy as np

from depthbatch.backends.interface import Ops, Value
from depthbatch.core.arrays import Floats
from depthbatch.layers.attention import SelfAttention
from depthbatch.layers.basic import Embedding, Linear, RMSNorm, Scope
from depthbatch.layers.mlp import MLPWeights
from depthbatch.layers.rope import Angles, Rope, RopeSpec, run_layers
from depthbatch.models.config import Config
from depthbatch.models.llama import FULL, SLIDING, Llama
from depthbatch.models.rope import read_rope

_EPSILON = 1e-6
_BASES = {SLIDING: 1e4, FULL: 1e7}
_COUNTS = "num_hidden_layers", "n_input_layers", "n_output_layers"
# The publisher's config names these choices, though each has only one value that is defined.
_FIXED = {
    "dory_format_version": 1,
    "ngpt": True,
    "fngpt": True,
    "ngpt_enable_final_norm": False,
    "attention_output_gate": True,
    "initial_state": "input_copy",
    "input_transform": "residual",
    "output_transform": "replace",
}


def _l2_norm(scope: Scope, width: int, gain: Floats | float = 1.0) -> RMSNorm:
    return RMSNorm(scope.vector(np.full(width, width**-0.5) * gain), _EPSILON / width)


class _Move:
    """`x + rate * (L2Norm(y) - x)`."""

    def __init__(self, scope: Scope, name: str, model: "Dory") -> None:
        rate = np.abs(scope.floats(name, model.width) * model.rate_scale)
        self.towards, self.kept = _l2_norm(scope, model.width, rate), scope.vector(1 - rate)

    def __call__(self, ops: Ops, x: Value, y: Value) -> Value:
        return self.towards(ops, y, add=ops.multiply(x, self.kept))


class DoryLayer:
    def __init__(self, body: Scope, model: "Dory", index: int) -> None:
        self.norm, width, inner = model.unit, model.width, model.mlp_width
        if "layers.0.attn_alpha" in body:  # the publisher numbers attention and MLPs in turns
            first, second = (body / f"layers.{2 * index + i}" for i in (0, 1))
            attention, mlp = first / "mixer", second / "mixer"
            rates = (first, "attn_alpha"), (second, "mlp_alpha")
        else:
            layer = body / f"layers.{index}"
            attention, mlp = layer / "self_attn", layer / "mlp"
            rates = (layer, "lambda_1"), (layer, "lambda_2")
        self.attention = model.gated_attention(attention, index)
        self.attended = _l2_norm(attention, model.query_heads * model.shapes[index].head_size)
        weights = MLPWeights.take(mlp, width, inner, model.mlp_bias)
        gains = np.append(mlp.floats("suv_gate", inner), mlp.floats("suv_up", inner))
        self.gate_up = Linear(weights.gate_up(mlp, model.activation, gains * math.sqrt(width)))
        self.gated = _l2_norm(mlp, inner)
        self.down = Linear(mlp.backend.matrix(weights.down, weights.down_bias))
        self.after_attention, self.after_mlp = (_Move(*rate, model) for rate in rates)

    def __call__(self, ops: Ops, x: Value, angles: Angles) -> Value:
        x = self.norm(ops, x)
        y = self.attention.out(ops, self.attended(ops, self.attention.attend(ops, x, angles)))
        x = self.norm(ops, self.after_attention(ops, x, y))
        return self.after_mlp(ops, x, self.down(ops, self.gated(ops, self.gate_up(ops, x))))


class Dory(Llama):
    architectures = ["DoryForCausalLM"]
    defaults = {"head_dim": 256, "sliding_window": 1024, "n_input_layers": 8, "n_output_layers": 8}
    carried = 2
    usual_max_depth = 4

    def __init__(self, config: Config) -> None:
        config.only("recurrent_kv_cache_mode", "per_loop", "last_loop")
        self.keeps_last_loop = config.get("recurrent_kv_cache_mode") == "last_loop"
        for key, value in _FIXED.items():
            config.only(key, value)
        if (kinds := config.get("layer_types")) is None:  # older configs name all else otherwise
            config.unset("hybrid_layer_pattern", "layers_block_type")
        # The publisher's config counts attention and the MLP as a layer each.
        share = 2 if isinstance(kinds, list) and "mlp" in kinds else 1
        if share == 2 and any(kind != "mlp" for kind in kinds[1::2]):
            config.refuse("layer_types", "; attention and MLPs must take turns")
        for key in _COUNTS:
            if config.count(key, least=0) % share:
                config.invalid(key, "even, since layer_types counts the MLPs too")
        layers, self.before, self.after = (config.count(key, least=0) // share for key in _COUNTS)
        inside = layers - self.before - self.after
        if inside < 1 or config.count("n_recurrent_layers", inside * share) != inside * share:
            config.invalid("n_recurrent_layers", "what the input and output layers leave")
        own = {"num_hidden_layers": layers, "layer_types": kinds[::2] if share == 2 else kinds}
        super().__init__(config.updated(own))
        self.loops = config.count("n_recurrent_loops", 2)
        # Scales are stored as multiples of this, so that all parameters learn at one speed.
        self.stored_one = config.number("initializer_range", 0.0177)
        self.rate_scale = config.number("ngpt_alpha_init", 0.05) / self.stored_one
        self.gate_scale = config.number("attention_output_gate_logit_scale_init", self.width**0.5)

    def read_kinds(self, config: Config) -> list[str]:
        usual = [SLIDING if (index + 1) % 4 else FULL for index in range(self.depth)]
        return config.each_layer("layer_types", usual, FULL, SLIDING)

    def read_ropes(self, config: Config) -> dict[str, RopeSpec]:
        ropes, size = config.section("rope_parameters"), self.shapes[0].head_size
        return {
            kind: read_rope(config.updated({"rope_theta": _BASES[kind]}), ropes.section(kind), size)
            for kind in self.kinds
        }

    def load(self, scope: Scope) -> None:
        is_published = "backbone.embeddings.weight" in scope
        body = scope / ("backbone" if is_published else "model")
        self.ropes = {kind: Rope(scope, spec) for kind, spec in self.rope_specs.items()}
        self.unit = _l2_norm(scope, self.width)
        looped = range(self.before, self.depth - self.after)
        self.layers = [
            DoryLayer(body if index in looped else body.outside_loop(), self, index)
            for index in range(self.depth)
        ]
        table, head = body / ("embeddings" if is_published else "embed_tokens"), scope / "lm_head"
        self.embedding = Embedding.load(table, head, self.vocabulary, self.width, self.tied)
        self.logit_gain = head.vector(head.floats("logit_scale", self.vocabulary) / self.stored_one)

    def gated_attention(self, scope: Scope, index: int) -> SelfAttention:
        shape, width = self.shapes[index], self.width
        inner, norm = self.query_heads * shape.head_size, _l2_norm(scope, shape.head_size)

        def squared(name: str, factor: float) -> Floats:
            return (scope.floats(name, inner) * (factor / self.stored_one)) ** 2

        gate = scope / ("g_proj" if "g_proj.weight" in scope else "gate_proj")
        return SelfAttention.of(
            scope,
            shape,
            self.query_heads,
            self.qkv(scope, shape),
            self.ropes[self.kinds[index]],
            Linear.load(scope / "o_proj", inner, width, self.out_bias),
            query_norm=norm.weight,
            key_norm=norm.weight,
            epsilon=norm.epsilon,
            query_gain=scope.vector(squared("sqk", math.sqrt(shape.head_size))),
        ).with_gate(Linear.load(gate, width, inner, gain=squared("s_gate", self.gate_scale**0.5)))

    def prelude(self, ops: Ops) -> Sequence[Value]:
        x = run_layers(ops, self.layers[: self.before], self.embedding(ops))
        return [x, self.unit(ops, x)]

    def core(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        x = self.unit(ops, state, add=fed[0])
        return [run_layers(ops, self.layers[self.before : self.depth - self.after], x)]

    def coda(self, ops: Ops, state: Value, *fed: Value) -> Sequence[Value]:
        return [run_layers(ops, self.layers[self.depth - self.after :], state)]

    def head(self, ops: Ops, state: Value) -> Sequence[Value]:
        return [ops.multiply(self.embedding.lm_head(ops, self.unit(ops, state)), self.logit_gain)]
