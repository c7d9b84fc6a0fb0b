"""The rules for the shape of a turn: its reasoning, its text and its calls, in a model's format."""

from collections.abc import Mapping
from dataclasses import replace

from depthbatch.frontend.formats.description import Spelling, to_json
from depthbatch.frontend.lark import Rules
from depthbatch.frontend.reasoning import Thinking
from depthbatch.frontend.turn import TurnShape

_GAP = r"/\n{1,2}/?"


def write_turn(rules: Rules, shape: TurnShape, arguments: Mapping[str, str], text: str) -> None:
    """`arguments` has a rule for each function. `text` is the answer's, if it is constrained."""
    format = shape.reasoning
    answer = rules.rule(*_answers(rules, shape, arguments, text))
    if shape.thinking is Thinking.OFF:
        rules.define("start", answer)
        return
    lead = f"{to_json(format.lead)}?" if format.lead else ""
    if shape.thinking is Thinking.BEGUN:
        thought = rules.through(format.closing)
    elif rules.opens_with_a_token(format.opening):
        thought = f"{lead} {rules.markup(format.opening)} {rules.through(format.closing)}"
    else:  # in one piece with its opening, or free text would swallow both
        thought = rules.through(format.closing, f"{lead} {to_json(format.opening)} TEXT?")
    thought = f"({thought} {rules.markup(format.between) or _GAP})"
    rules.define("start", f"{thought}{'?' * (shape.thinking is Thinking.POSSIBLE)} {answer}")


def _answers(rules: Rules, shape: TurnShape, arguments: Mapping[str, str], text: str) -> list[str]:
    tools, format, messages = shape.tools, shape.format, shape.reasoning
    header = "" if shape.thinking is Thinking.OFF else rules.markup(messages.answer)
    if not tools:
        return [f"{header} {text}"]
    parallel = tools.parallel and format.parallel
    token = rules.token(format.lead)
    calls = _calls(rules, format.spelling, arguments, parallel)
    calls = calls if token is None else f"<[{token}]>? {calls}"
    if tools.forced:
        return [calls]
    if text:
        return [calls, f"{header} {text}"]
    # A model that is free may begin a call in any spelling that the reader knows, so each is held.
    spellings = [spelling for spelling in format.spellings if "$any" not in spelling.call]
    if header:
        calls = rules.rule(*(_calls(rules, each, arguments, parallel) for each in spellings))
        if messages.preamble:
            preamble = rules.markup(messages.preamble), rules.through(messages.closing)
            calls = f"({' '.join(preamble)} {rules.markup(messages.between)})? {calls}"
        return [calls, f"{header} TEXT?"]
    if not format.spelling.trigger:
        bracket = (format.spelling.opening or "{")[0]  # text can't begin as a call does
        return [calls, rf"/[^\{bracket}\s](?s:.*)/?"]
    after_text = rules.rule(*(_text_and_calls(rules, s, arguments, parallel) for s in spellings))
    return [f"{after_text}* TEXT?"] if parallel else [after_text, "TEXT?"]


def _calls(rules: Rules, spelling: Spelling, arguments: Mapping[str, str], parallel: bool) -> str:
    call = _call(rules, spelling.call, arguments)
    more = f"({rules.pattern(spelling.separator)} {call})*" if parallel else ""
    return f"{rules.pattern(spelling.opening)} {call} {more} {rules.pattern(spelling.closing)}"


def _text_and_calls(
    rules: Rules, spelling: Spelling, arguments: Mapping[str, str], parallel: bool
) -> str:
    trigger = spelling.trigger
    if spelling.opening:
        rest = replace(spelling, opening=spelling.opening.partition(trigger)[2])
        return f"{rules.through(trigger)} {_calls(rules, rest, arguments, parallel)}"
    call = _call(rules, spelling.call.partition(trigger)[2], arguments)
    return f"{rules.through(trigger)} {call}"


def _call(rules: Rules, pattern: str, arguments: Mapping[str, str]) -> str:
    pairs = arguments.items()
    return rules.rule(*(rules.pattern(pattern, name=to_json(n), arguments=a) for n, a in pairs))
