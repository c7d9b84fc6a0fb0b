"""Reading config.json, with errors that name the key."""

import math
from typing import Any, NoReturn

from depthbatch.core.arrays import Floats
from depthbatch.core.errors import ConfigError
from depthbatch.layers.rope import llama3_frequencies, plain_frequencies


class Config:
    def __init__(self, values: dict[str, Any], name: str = "config.json") -> None:
        self._values = values
        self._name = name

    def __contains__(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        value = self._values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            self.invalid(key, f"an integer of at least {least}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.invalid(key, "a positive number")
        return float(value)

    def flag(self, key: str, default: bool = False) -> bool:
        value = self.get(key, default)
        if type(value) is not bool:
            self.invalid(key, "true or false")
        return value

    def section(self, key: str) -> "Config":
        if not isinstance(values := self.get(key, {}), dict):
            self.invalid(key, "an object")
        return Config(values, f"{key} in {self._name}")

    def only(self, key: str, *implemented: Any) -> None:
        """Refuse a key that is set to anything but these values."""
        if self.get(key) is not None and self.get(key) not in implemented:
            self.refuse(key)

    def unset(self, *keys: str) -> None:
        """Refuse any of these features that is turned on."""
        for key in keys:
            if self.get(key):
                self.refuse(key)

    def refuse(self, key: str, advice: str = "") -> NoReturn:
        raise ConfigError(
            f"{self._name} sets {key} to {self.get(key)!r}, which is not implemented{advice}"
        )

    def invalid(self, key: str, expected: str) -> NoReturn:
        found = "is missing" if self.get(key) is None else f"is {self.get(key)!r}"
        raise ConfigError(f"{key} {found} in {self._name}: it must be {expected}")


def rope_frequencies(config: Config, head_size: int) -> Floats:
    """From the keys that most families share, in their older or their newer spelling."""
    rope = config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    for section in (config, rope):
        section.only("partial_rotary_factor", 1)
    config.unset("rope_interleaved")
    base = (rope if rope.get("rope_theta") else config).number("rope_theta", 10000)
    plain = plain_frequencies(base, head_size)

    key = "rope_type" if "rope_type" in rope else "type"
    rope.only(key, "default", "linear", "llama3")
    if rope.get(key) == "linear":
        return plain / rope.number("factor")
    if rope.get(key) == "llama3":
        keys = "factor", "original_max_position_embeddings", "low_freq_factor", "high_freq_factor"
        return llama3_frequencies(plain, *map(rope.number, keys))
    return plain
