"""Reading config.json, with errors that name the key."""

import math
from typing import Any, NoReturn, TypeVar

from depthbatch.core.errors import ConfigError

_Kind = TypeVar("_Kind")


class Config:
    def __init__(self, values: dict[str, Any], name: str = "config.json") -> None:
        self.values = values
        self._name = name

    def __contains__(self, key: str) -> bool:
        return key in self.values

    def updated(self, values: dict[str, Any]) -> "Config":
        return Config(self.values | values, self._name)

    def with_defaults(self, values: dict[str, Any]) -> "Config":
        """For keys that are missing. One that is null stays so."""
        return Config(values | self.values, self._name)

    def get(self, key: str, default: Any = None) -> Any:
        value = self.values.get(key)
        return default if value is None else value

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self.get(key, default)
        if type(value) is not int or value < least:
            self.invalid(key, f"an integer of at least {least}")
        return value

    def number(self, key: str, default: float | None = None, least: float = math.ulp(0)) -> float:
        value = self.get(key, default)
        if type(value) not in (int, float) or not least <= value < math.inf:
            self.invalid(key, "a positive number")
        return float(value)

    def numbers(self, key: str, length: int | None = None) -> list[float]:
        values = self.get(key, [])
        is_numbers = isinstance(values, list) and all(type(x) in (int, float) for x in values)
        if not is_numbers or length not in (None, len(values)):
            self.invalid(key, f"a list of {length} numbers" if length else "a list of numbers")
        return list(values)

    def each_layer(self, key: str, usual: list[_Kind], *implemented: _Kind) -> list[_Kind]:
        if not isinstance(values := self.get(key, usual), list) or len(values) != len(usual):
            self.invalid(key, "a list with an entry for each layer")
        if any(value not in implemented for value in values):
            self.refuse(key)
        return values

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
