"""Pieces that several families share."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from depthbatch.kernels.interface import Backend, Matrix, Ops, Value, Vector
from depthbatch.models.config import Config
from depthbatch.models.weights import Weights


@dataclass(frozen=True)
class Norm:
    weight: Vector
    epsilon: float

    def __call__(self, ops: Ops, x: Value, add: Value | None = None) -> Value:
        return ops.norm(x, self.weight, self.epsilon, add)


def load_embedding_and_head(
    weights: Weights, backend: Backend, name: str, shape: tuple[int, int], tied: bool
) -> tuple[Matrix, Matrix]:
    table = weights.take(name, *shape)
    embedding = backend.matrix(table)
    if tied and "lm_head.weight" not in weights:
        return embedding, embedding
    head = weights.take("lm_head.weight", *shape)
    return embedding, embedding if tied and torch.equal(head, table) else backend.matrix(head)


def plain_frequencies(base: float, head_size: int) -> Tensor:
    """Radians a position for each pair of a head, in float32 as the publishers compute them."""
    frequencies: Tensor = 1.0 / base ** (torch.arange(0, head_size, 2).float() / head_size)
    return frequencies


def rope_frequencies(config: Config, head_size: int) -> Tensor:
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for place in (config, rope):
        place.only("partial_rotary_factor", 1)
    config.unset("rope_interleaved")
    base = (rope if rope.get("rope_theta") else config).number("rope_theta", 10000)
    frequencies = plain_frequencies(base, head_size)

    key = "rope_type" if "rope_type" in rope else "type"
    rope.only(key, "default", "linear", "llama3")
    if rope.get(key, "default") == "default":
        return frequencies
    stretched = frequencies / rope.number("factor")
    if rope.get(key) == "linear":
        return stretched
    # Pairs that turn often within the trained context stay; slow ones stretch; others blend.
    turns = rope.number("original_max_position_embeddings") * frequencies / (2 * math.pi)
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    return torch.lerp(stretched, frequencies, ((turns - low) / (high - low)).clamp(0, 1))
