"""What config.json says of rotary embeddings, in its older or its newer spelling."""

import math

import numpy as np

from depthbatch.core.arrays import Floats
from depthbatch.layers.rope import RopeSpec, llama3_frequencies, plain_frequencies, yarn_frequencies
from depthbatch.models.config import Config

_TRAINED = "original_max_position_embeddings"


def rope_section(config: Config) -> Config:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rope(config: Config, rope: Config, head_size: int, partial: bool = False) -> RopeSpec:
    """`rope` is the section that holds its settings. `partial` families may turn part of a head."""
    config.unset("rope_interleaved")

    def either(key: str, default: float) -> float:
        return (rope if rope.get(key) else config).number(key, default)

    key = "rope_type" if "rope_type" in rope else "type"
    rope.only(key, "default", "linear", "llama3", "yarn", "longrope", "proportional", "divided")
    kind, base = rope.get(key, "default"), either("rope_theta", 10000)
    share = either("partial_rotary_factor", 1)
    if kind == "proportional":  # the slowest pairs stand still, and the others keep their speed
        frequencies = plain_frequencies(base, head_size) / rope.number("factor", 1)
        frequencies[int(share * head_size // 2) :] = 0
        return RopeSpec(frequencies)
    size = int(share * head_size)
    if size % 2 or not 0 < size <= head_size or (share != 1 and not partial):
        (rope if rope.get("partial_rotary_factor") else config).refuse("partial_rotary_factor")
    plain = plain_frequencies(base, size)
    if kind == "divided":  # GGUF keeps only the outcome of a scaling
        return RopeSpec(np.divide(plain, rope.numbers("divisors", len(plain)), dtype=np.float32))
    if kind in ("default", "linear"):
        return RopeSpec(plain / rope.number("factor") if kind == "linear" else plain)

    context = config.count("max_position_embeddings")
    trained = (config if config.get(_TRAINED) else rope).count(_TRAINED, context)
    if kind == "llama3":
        factor, low, high = map(rope.number, ("factor", "low_freq_factor", "high_freq_factor"))
        return RopeSpec(llama3_frequencies(plain, factor, trained, low, high))
    factor = rope.number("factor", context / trained)
    return (_yarn if kind == "yarn" else _longrope)(rope, plain, base, factor, trained)


def _yarn(rope: Config, plain: Floats, base: float, factor: float, trained: int) -> RopeSpec:
    def sharpening(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    scale = sharpening(1)
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        scale = sharpening(rope.number("mscale")) / sharpening(rope.number("mscale_all_dim"))
    turns = rope.number("beta_fast", 32), rope.number("beta_slow", 1)
    frequencies = yarn_frequencies(plain, base, factor, trained, turns, rope.flag("truncate", True))
    return RopeSpec(
        frequencies, rope.number("attention_factor", scale), reach=int(trained * factor)
    )


def _longrope(rope: Config, plain: Floats, base: float, factor: float, trained: int) -> RopeSpec:
    rope.unset("short_mscale", "long_mscale")
    short, long = (
        np.divide(plain, rope.numbers(key, len(plain)), dtype=np.float32)
        for key in ("short_factor", "long_factor")
    )
    scale = math.sqrt(1 + math.log(max(factor, 1)) / math.log(max(trained, 2)))
    return RopeSpec(short, rope.number("attention_factor", scale), long, trained)
