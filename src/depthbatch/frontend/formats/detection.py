"""Finds the formats of a checkpoint, from its response template or from what its chat writes."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from depthbatch.frontend.calls import CallReader
from depthbatch.frontend.events import gather
from depthbatch.frontend.formats import response_template
from depthbatch.frontend.formats.description import CallFormat, ReasoningFormat, to_json
from depthbatch.frontend.formats.known import CALL_FORMATS, HERMES, REASONING_FORMATS
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.tools import Function

PROBE_CALL = "probe_call", {"probe_argument": 1}
_AS_WRITTEN = PROBE_CALL[1], {"probe_argument": "1"}  # some templates quote every value
_T = TypeVar("_T")

logger = logging.getLogger("depthbatch.formats")
logger.addHandler(logging.NullHandler())  # `LLM` says nothing unless its caller sets up logging


@dataclass(frozen=True)
class Formats:
    calls: CallFormat
    reasoning: ReasoningFormat | None
    is_fallback: bool  # nothing says that the model knows this format of calls
    writes_calls: bool  # the chat template writes a history's calls in it


def find_formats(
    template: ChatTemplate, tokenizer: Tokenizer, sample: str, shows_tools: bool
) -> Formats:
    """`sample` is what the chat template makes of a history with `PROBE_CALL`."""

    def has(sign: str) -> bool:
        return sign in template.all_sources or tokenizer.added_token(sign) is not None

    calls = _written_in(sample)
    if not calls and shows_tools and PROBE_CALL[0] not in sample:
        calls = next((f for f in CALL_FORMATS if f.signs and all(map(has, f.signs))), None)
    # If they agree, ours is kept: it also knows the format's whitespace and its variants.
    own = _own(response_template.read_calls, template, "tool calls")
    if own and not (calls and (template.is_overridden or _agree(calls, own))):
        calls = own

    signed = [f for f in REASONING_FORMATS if has(f.sign or f.closing)]
    in_template = [f for f in signed if (f.sign or f.closing) in template.all_sources]
    reasoning = next(iter(in_template + signed), None)
    its = _own(response_template.read_reasoning, template, "reasoning")
    if its and not (reasoning and (template.is_overridden or reasoning.opening == its.opening)):
        reasoning = its

    writes_calls = bool(calls and (_reads(calls, sample) or _is_exactly_in(calls, sample)))
    formats = Formats(calls or HERMES, reasoning, not calls, writes_calls)
    if template.all_sources:
        _log(formats)
    return formats


def _written_in(sample: str) -> CallFormat | None:
    exact = [format for format in CALL_FORMATS if _is_exactly_in(format, sample)]
    # A format that has no tag of its own is part of many others, so it comes last.
    tagged = [f for f in CALL_FORMATS if f.spelling.trigger and _reads(f, sample)]
    return next(iter([format for format in tagged if format in exact] + tagged + exact), None)


def _is_exactly_in(format: CallFormat, text: str) -> bool:
    return any(format.write([(PROBE_CALL[0], arguments)]) in text for arguments in _AS_WRITTEN)


def _reads(format: CallFormat, text: str) -> bool:
    reader = CallReader(format, [Function(PROBE_CALL[0], {}, strict=False)])
    calls = gather(0, reader.feed(text, last=True)).tool_calls
    wanted = ["".join(to_json(arguments).split()) for arguments in _AS_WRITTEN]
    return any("".join(call.arguments.split()) in wanted for call in calls)


def _agree(known: CallFormat, own: CallFormat) -> bool:
    """A response template may leave out a tag that its parser passes over, such as </function>."""
    text = own.write([PROBE_CALL])
    tail = known.spelling.call.partition("$arguments")[2]
    return _reads(known, text) or _reads(known, text.rpartition("<")[0] + tail)


def _own(read: Callable[[Any], _T], template: ChatTemplate, part: str) -> _T | None:
    try:
        return read(template.response_template)
    except response_template.Untranslatable as error:
        message = "The checkpoint's response_template is not used for %s, since %s."
        logger.warning(message, part, error)
        return None


def _log(formats: Formats) -> None:
    if formats.is_fallback:
        logger.warning(
            "The chat template has no format of tool calls that is known here. As a fallback, calls"
            " are asked for in the Hermes format, which the model may not be trained for."
        )
    else:
        logger.info("Format of tool calls: %s.", formats.calls.name)
    if reasoning := formats.reasoning:
        logger.info("Reasoning is read between %s and %s.", reasoning.opening, reasoning.closing)
