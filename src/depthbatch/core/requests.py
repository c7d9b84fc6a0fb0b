"""Checks a request against the model and fills in its defaults, before anything is queued."""

import dataclasses
import hashlib
import reprlib
import secrets
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from depthbatch.core.encoding import EncoderInfo
from depthbatch.core.errors import ConfigError, RequestError
from depthbatch.core.params import MAX_STOP_TOKENS, SamplingParams, check_number
from depthbatch.core.protocol import ExitRule, ModelInfo, Request
from depthbatch.core.workloads import Workload, Workloads

_DEFAULT_THRESHOLDS = {"latent-diff": 0.03, "cosine": 1e-3}  # the publisher's
_CRITERIA_THAT_NEED_THE_CODA = ("entropy-diff", "kl", "minp-kl", "argmax-stability")
_DEPTH_SETTINGS = ("depth", "exit_criterion", "exit_threshold", "min_depth")
_INITIAL_STATES = ("random", "zeros")


def make_request(
    request_id: int,
    prompt: Sequence[int],
    params: SamplingParams,
    info: ModelInfo,
    turn_ends: Iterable[int] = (),
) -> Request:
    """The first choice for a prompt. Raises `RequestError` for what cannot be served."""
    max_tokens = _max_tokens(len(prompt), params, info)
    check_tokens("prompt", prompt, info)
    check_tokens("logit_bias", params.logit_bias or (), info)
    check_tokens("stop_token_ids", params.stop_token_ids or (), info)
    stops = {*(params.stop_token_ids or ())}
    if not params.ignore_eos:
        stops.update(token for token in (*info.eos_tokens, *turn_ends) if token < info.vocabulary)
    if len(stops) > min(MAX_STOP_TOKENS, info.vocabulary - 1):
        raise RequestError(f"too many stop tokens: {len(stops)} with the model's", "stop_token_ids")

    name = info.default_workload if params.workload is None else params.workload
    workload = find_workload(name, info.workloads)
    if params.depth is None and (
        by_effort := workload.reasoning_depths.get(params.reasoning_effort or "")
    ):
        params = dataclasses.replace(params, depth=by_effort)
    depth_settings = {key: getattr(workload, key) for key in _DEPTH_SETTINGS}
    sampling = _layered(_layered(info.defaults, depth_settings), vars(params))
    chose_depth = any(getattr(params, key) is not None for key in _DEPTH_SETTINGS)
    depth = info.max_depth if sampling.depth is None else sampling.depth
    check_number("depth", depth, 1, info.max_depth, whole=True)
    if params.min_depth is not None:
        check_number("min_depth", params.min_depth, 1, depth, whole=True)
    return Request(
        id=request_id,
        prompt=np.array(prompt, np.int32),
        max_tokens=max_tokens,
        depth=depth,
        seed=_seed(params.seed, 0),
        stop_tokens=tuple(sorted(stops)),
        exit_rule=_exit_rule(sampling, info),
        random_state=_random_state(sampling, info),
        sampling=sampling,
        workload=name,
        priority=params.priority or 0,
        cache_salt=params.cache_salt or "",
        overload=None if chose_depth else _overload(sampling, workload, info),
        least_depth=None if chose_depth else _least_depth(depth, sampling, workload),
    )


def find_workload(name: object, workloads: Workloads) -> Workload:
    if not isinstance(name, str) or name not in workloads:
        message = f"there is no workload {reprlib.repr(name)}; known: {', '.join(workloads)}"
        raise RequestError(message, "workload")
    return workloads[name]


def check_workloads(info: ModelInfo) -> None:
    """Refuse settings for depth that this model cannot follow."""
    for name, workload in info.workloads.items():
        try:
            make_request(0, [0], SamplingParams(workload=name), info)
            make_request(0, [0], SamplingParams(workload=name, min_depth=workload.min_depth), info)
            for effort in workload.reasoning_depths:
                make_request(0, [0], SamplingParams(workload=name, reasoning_effort=effort), info)
        except RequestError as error:
            raise ConfigError(f"workloads.{name}: {error}") from None


def another_choice(first: Request, request_id: int, choice: int) -> Request:
    return dataclasses.replace(first, id=request_id, seed=_seed(first.sampling.seed, choice))


def required_tokens(params: SamplingParams, info: ModelInfo) -> int:
    """The room that a request is refused without. 0 if it takes what its prompt leaves."""
    return 0 if info.clamps_max_tokens else max(0, params.max_tokens or 0)


def context_error(info: ModelInfo | EncoderInfo, problem: str, param: str) -> RequestError:
    cause = f", limited by {info.context_limited_by}" if info.context_limited_by else ""
    # Some clients know an overflow by these opening words.
    message = f"This model's maximum context length is {info.context} tokens{cause}. {problem}"
    return RequestError(message, param, "context_length_exceeded")


def _layered(defaults: SamplingParams, settings: Mapping[str, Any]) -> SamplingParams:
    given = {name: value for name, value in settings.items() if value is not None}
    if defaults.exit_criterion and given.get("exit_criterion") not in (
        None,
        defaults.exit_criterion,
    ):
        given.setdefault("exit_threshold", None)  # the default is for another criterion
    return dataclasses.replace(defaults, **given) if given else defaults


def _overload(
    params: SamplingParams, workload: Workload, info: ModelInfo
) -> tuple[ExitRule, float] | None:
    if (farthest := workload.overload_exit_threshold) is None:
        return None
    limit = _exit_rule(dataclasses.replace(params, exit_threshold=farthest), info)
    if limit:
        is_gate = limit.criterion == "gate-cdf"
        usual = _exit_rule(params, info) or limit._replace(threshold=float(is_gate))
        if (farthest < usual.threshold) if is_gate else (farthest > usual.threshold):
            return usual, farthest
    raise RequestError("overload_exit_threshold must let tokens exit sooner than they usually do")


def _least_depth(depth: int, params: SamplingParams, workload: Workload) -> int | None:
    if workload.overload_queue_ms is None or workload.overload_exit_threshold is not None:
        return None
    if (least := params.min_depth or 1) >= depth:
        raise RequestError(f"overload_queue_ms has no depth to give up: requests run {depth} loops")
    return least


def _max_tokens(prompt_length: int, params: SamplingParams, info: ModelInfo) -> int:
    room = info.context - prompt_length
    if not prompt_length:
        raise RequestError("the prompt is empty", "prompt")
    if room < 1:
        problem = f"The prompt has {prompt_length} tokens, which leaves no room for a reply."
        raise context_error(info, problem, "prompt")
    max_tokens = params.max_tokens or info.defaults.max_tokens or room
    if max_tokens == -1 or (max_tokens > room and not required_tokens(params, info)):
        max_tokens = room
    if max_tokens > room:
        problem = (
            f"You asked for {prompt_length + max_tokens}: {prompt_length} in the prompt and"
            f" {max_tokens} for the completion."
        )
        raise context_error(info, problem, "max_tokens")
    if params.min_tokens is not None:
        check_number("min_tokens", params.min_tokens, 0, max_tokens, whole=True)
    return max_tokens


def check_tokens(name: str, tokens: Iterable[int], info: ModelInfo | EncoderInfo) -> None:
    for token in tokens:
        whole = type(token) is int or isinstance(token, np.integer)
        if not whole or not 0 <= token < info.vocabulary:
            raise RequestError(
                f"{name} holds {reprlib.repr(token)}, and token ids are integers from 0 to"
                f" {info.vocabulary - 1}",
                name,
            )


def _seed(seed: int | None, choice: int) -> int:
    if seed is None or seed == -1:
        return secrets.randbits(64)
    return int.from_bytes(hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest())


def _exit_rule(params: SamplingParams, info: ModelInfo) -> ExitRule | None:
    criterion, threshold = params.exit_criterion, params.exit_threshold
    if criterion is None and threshold is None:
        return None
    if not info.exit_criteria:
        param = "exit_threshold" if criterion is None else "exit_criterion"
        allowed = (
            f"use depth, from 1 to {info.max_depth}" if info.max_depth > 1 else "its depth is 1"
        )
        raise RequestError(
            f"this model has no exit rule, so {param} is not allowed: {allowed}", param
        )
    criterion = info.exit_criteria[0] if criterion is None else criterion
    if criterion not in info.exit_criteria:
        why = "is not one of this model's"
        if criterion in _CRITERIA_THAT_NEED_THE_CODA:
            why = "needs the coda at every loop, which is not implemented"
        raise RequestError(
            f"exit_criterion {reprlib.repr(criterion)} {why}; allowed:"
            f" {', '.join(info.exit_criteria)}",
            "exit_criterion",
        )
    threshold = _DEFAULT_THRESHOLDS.get(criterion) if threshold is None else threshold
    if threshold is None:
        raise RequestError(f"{criterion} needs an exit_threshold from 0 to 1", "exit_threshold")
    if criterion == "gate-cdf":
        check_number("exit_threshold", threshold, 0, 1)
    # Said outright, since rounding could otherwise meet these thresholds.
    if threshold == (1 if criterion == "gate-cdf" else 0):
        return None
    return ExitRule(criterion, threshold, params.min_depth or 1)


def _random_state(params: SamplingParams, info: ModelInfo) -> bool:
    if params.initial_state is None:
        return info.has_initial_state
    if not info.has_initial_state:
        raise RequestError("this model has no initial state to choose", "initial_state")
    if params.initial_state not in _INITIAL_STATES:
        raise RequestError('initial_state must be "random" or "zeros"', "initial_state")
    return params.initial_state == "random"
