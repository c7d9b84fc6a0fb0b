"""What a request may ask for, and the checks that need no model."""

import math
import numbers
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from depthbatch.core.errors import RequestError

MAX_CACHE_SALT = 1024  # characters
MAX_CHOICES = 128
MAX_LOGIT_BIAS = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKENS = 256  # the model's own included
MAX_TOP_LOGPROBS = 20

_INTEGER_RANGES = {
    "min_tokens": (0, math.inf),
    "n": (1, MAX_CHOICES),
    "top_k": (-1, math.inf),
    "seed": (-(2**63), 2**64 - 1),
    "logprobs": (0, MAX_TOP_LOGPROBS),
    "depth": (-math.inf, math.inf),  # the model's range is checked later
    "min_depth": (-math.inf, math.inf),
    "priority": (-(2**63), 2**63 - 1),
}
_NUMBER_RANGES = {
    "temperature": (0, 100),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
    "exit_threshold": (0, math.inf),
}
_SWITCHES = ("ignore_eos", "skip_special_tokens", "include_stop_str_in_output")


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """How to generate. What is left at None takes the model's or the server's default."""

    max_tokens: int | None = None  # -1: to a stop token or the end of the context
    min_tokens: int | None = None
    n: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None  # 0 or -1: all
    min_p: float | None = None
    seed: int | None = None  # -1: none
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    truncate_prompt_tokens: int | None = None  # how many of the last to keep; -1: all that fit
    structured_outputs: Mapping[str, Any] | None = None
    logprobs: int | None = None  # how many alternatives to give beside each token's own
    depth: int | None = None
    reasoning_effort: str | None = None  # picks a depth, if the workload has one for it
    exit_criterion: str | None = None
    exit_threshold: float | None = None
    min_depth: int | None = None
    initial_state: str | None = None
    workload: str | None = None
    priority: int | None = None  # lower starts first
    cache_salt: str | None = field(default=None, repr=False)  # a secret
    prompt_cache_key: str | None = None  # says that requests with the same prefix will follow

    def __post_init__(self) -> None:
        vars(self).update(without_numpy(vars(self)))
        for name in ("max_tokens", "truncate_prompt_tokens"):
            check_limit(name, getattr(self, name))
        for name in _SWITCHES:
            if (value := getattr(self, name)) not in (None, False, True):
                raise RequestError(f"{name} must be true or false, not {reprlib.repr(value)}", name)
        for name in ("reasoning_effort", "prompt_cache_key"):
            if not isinstance(getattr(self, name), str | None):
                raise RequestError(f"{name} must be a string", name)
        salt = self.cache_salt
        if salt is not None and not (isinstance(salt, str) and len(salt) <= MAX_CACHE_SALT):
            message = f"cache_salt must be a string of at most {MAX_CACHE_SALT} characters"
            raise RequestError(message, "cache_salt")
        check_text("cache_salt", salt or "")
        for ranges, whole in ((_INTEGER_RANGES, True), (_NUMBER_RANGES, False)):
            for name, (low, high) in ranges.items():
                if (value := getattr(self, name)) is not None:
                    check_number(name, value, low, high, whole)
        if self.logit_bias is not None:
            _check_size("logit_bias", self.logit_bias, Mapping, MAX_LOGIT_BIAS)
            for bias in self.logit_bias.values():
                check_number("logit_bias", bias, -100, 100)
        if self.stop_token_ids is not None:
            _check_size("stop_token_ids", self.stop_token_ids, Sequence, MAX_STOP_TOKENS)
        _check_size("stop", self.stop_strings, Sequence, MAX_STOP_STRINGS)
        for stop in self.stop_strings:
            if not isinstance(stop, str) or not 0 < len(stop) <= MAX_STOP_LENGTH:
                message = f"each stop must be a string of 1 to {MAX_STOP_LENGTH} characters"
                raise RequestError(message, "stop")
            check_text("stop", stop)

    @property
    def stop_strings(self) -> Sequence[str]:
        if not self.stop:
            return ()
        return (self.stop,) if isinstance(self.stop, str) else self.stop


def without_numpy(value: Any) -> Any:
    """NumPy's scalars and arrays become Python's own, at any depth."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, dict):
        return {without_numpy(key): without_numpy(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(without_numpy, value))
    return value


def check_limit(name: str, value: Any) -> None:
    """A number of tokens, for which -1 stands for as many as fit."""
    if value is not None and (type(value) is not int or value != -1):
        check_number(name, value, 1, math.inf, whole=True)


def check_number(name: str, value: Any, low: float, high: float, whole: bool = False) -> None:
    kind, noun = (numbers.Integral, "an integer") if whole else (numbers.Real, "a number")
    given: Any = value
    is_number = isinstance(value, kind) and not isinstance(value, bool) and abs(given) < 1e30
    if not is_number or not low <= given <= high:
        if high < math.inf:
            noun += f" from {low} to {high}" if low < high else f" equal to {low}"
        elif low > -math.inf:
            noun += f" of at least {low}"
        raise RequestError(f"{name} must be {noun}, not {reprlib.repr(value)}", name)


def check_text(name: str, text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        message = f"{name} holds half a surrogate pair, {text[error.start]!a}"
        raise RequestError(message, name) from None


def _check_size(name: str, value: Any, kind: type, limit: int) -> None:
    if not isinstance(value, kind):
        raise RequestError(f"{name} must be a {'mapping' if kind is Mapping else 'list'}", name)
    if (size := len(value)) > limit:  # type: ignore[arg-type]
        raise RequestError(f"{name} has {size} entries, and the limit is {limit}", name)
