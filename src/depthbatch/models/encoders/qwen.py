"""Qwen3's decoder as an embedder or a reranker: the same layers, with no cache."""

from collections.abc import Sequence

from depthbatch.backends.interface import Ops, PackedAttention, Value
from depthbatch.layers.basic import Linear, Scope
from depthbatch.layers.rope import Angles, Rope, run_layers
from depthbatch.models import llama
from depthbatch.models.config import Config
from depthbatch.models.encoders.base import Backbone, Block, dense
from depthbatch.models.qwen import Qwen3
from depthbatch.weights.weight import Weight


class _Uncached(Qwen3):
    rope: Rope

    def attention(self, layer: Scope, index: int) -> llama.Block:
        scope, shape = layer / "self_attn", self.shapes[index]
        size = shape.head_size
        qkv = self.qkv(scope, shape)
        out = Linear.load(scope / "o_proj", self.query_heads * size, self.width, self.out_bias)
        query, key = (self.norm(scope / name, size).weight for name in ("q_norm", "k_norm"))
        own = PackedAttention(self.query_heads, shape.heads, size, True, query, key, self.epsilon)

        def attend(ops: Ops, x: Value, angles: Angles, add: Value) -> Value:
            return out(ops, ops.packed_attention(qkv(ops, x), angles[self.rope], own), add)

        return attend


class Qwen3Backbone(Backbone):
    architectures = ["Qwen3Model", "Qwen3ForCausalLM", "Qwen3ForSequenceClassification"]
    is_decoder = True

    def __init__(self, config: Config) -> None:
        config.unset("use_sliding_window", "use_bidirectional_attention")
        self.model = model = _Uncached(config)
        self.width, self.vocabulary = model.width, model.vocabulary
        self.context = model.short_context or model.context

    def load(self, scope: Scope) -> None:
        model, body = self.model, scope if "embed_tokens.weight" in scope else scope / "model"
        model.rope = Rope(scope, model.rope_specs[llama.FULL])
        layers = range(model.depth)
        self.layers = [llama.DecoderLayer(body / f"layers.{i}", model, i) for i in layers]
        self.norm = model.norm(body / "norm")
        self._words = body.take("embed_tokens.weight", self.vocabulary, self.width)
        self.table = scope.backend.matrix(self._words)
        scope.skip("lm_head")

    def classifier(self, scope: Scope) -> Sequence[Block]:
        return [dense(scope / "score", self.width, 1, False)]

    def logit(self, scope: Scope, token: int, less: int | None) -> Block:
        """One token's logit, or its lead over another's. The rest of the head is never read."""
        head = self._words
        if not self.model.tied or "lm_head.weight" in scope:
            head = scope.take("lm_head.weight", self.vocabulary, self.width)

        def row(index: int) -> Weight:
            return head.span(index, index + 1).widened()

        first = Linear(scope.backend.matrix(row(token), precise=True))
        if less is None:
            return first
        second = Linear(scope.backend.matrix(row(less), gain=-1.0, precise=True))
        return lambda ops, x: first(ops, x, add=second(ops, x))

    def __call__(self, ops: Ops) -> Value:
        return self.norm(ops, run_layers(ops, self.layers, ops.embed(self.table)))
