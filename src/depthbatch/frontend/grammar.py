"""Writes the llguidance grammar that holds a reply to its constraint and tools, and checks it."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from depthbatch.core.errors import RequestError
from depthbatch.core.params import check_text
from depthbatch.frontend.constraints import Constraint
from depthbatch.frontend.grammar_check import check_grammar
from depthbatch.frontend.reasoning import END_THINK, THINK, Thinking
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.tools import CallFormat, Function, Tools
from depthbatch.frontend.turn import TurnShape

MAX_SCHEMA_CHARACTERS = 256 << 10  # of all the schemas in one grammar, as compact JSON

# With no cap, a model that can't write what it wants pads until max_tokens.
_WHITESPACE = r" |\n[ \t]{0,40}"
# In llguidance's errors: the line that is at fault, and where they go on to quote it.
_PLACE = re.compile(r"at (\d+)\(\d+\): (failed to compile JSON schema: )?")
_QUOTATION = re.compile(r"\n *\d+ \| ")
_JSON = "%json "
_LLAMA_CALL_TOKEN = "<|python_tag|>"
_TERMINALS = ["TEXT: /(?s:.+)/", r"NOT_AN_OBJECT: /[^{\s](?s:.*)/", r"GAP: /\n{1,2}/"]


class _Part(NamedTuple):
    """What a client wrote of a grammar: a tool's schema, or the reply's constraint."""

    name: str
    param: str
    rule: str


def write_grammar(
    constraint: Constraint | None, shape: TurnShape, tokenizer: Tokenizer
) -> str | None:
    """None if the reply is free. It may wait some seconds for the grammar's check."""
    tools = shape.tools
    if tools and tools.forced:
        constraint = None
    if not (constraint or (tools and tools.need_a_grammar)):
        return None
    param = constraint.param if constraint else "tools"
    if not tokenizer.exists:
        raise RequestError(f"this model has no tokenizer.json, which {param} needs", param)

    parts = [
        _Part(f"the schema of tool {f.name}", "tools", _rule(_call_schema(f, shape.format)))
        for f in (tools.functions if tools else [])
    ]
    if constraint:
        name = f"the schema of {param}" if constraint.kind == "json" else param
        parts.append(_Part(name, param, _rule(constraint)))
    _check_size(sum(len(part.rule) for part in parts), param)
    parts = _with_schemas_rewritten(parts, param)
    _check(parts, param)

    rules = [*_thought(shape.thinking, tokenizer), *_TERMINALS]
    if tools:
        rules.append("call: " + " | ".join(part.rule for part in parts[: len(tools.functions)]))
        rules += _answer(tools, shape.format, bool(constraint), tokenizer)
    else:
        rules.append("answer: formatted")
    if constraint:
        rules.append(f"formatted: {parts[-1].rule}")
    return "\n".join(rules)


def _with_schemas_rewritten(parts: list[_Part], param: str) -> list[_Part]:
    """All in one check, so that they share its limit on time."""
    schemas = [part for part in parts if part.rule.startswith(_JSON)]
    if not schemas:
        return parts
    given = "\n".join(part.rule.removeprefix(_JSON) for part in schemas)
    check_text(param, given)
    lines, problem = check_grammar(given, "schemas")
    if problem:
        raise _unusable(schemas, problem)
    pairs = zip(schemas, lines.split("\n"), strict=True)
    return [part._replace(rule=_JSON + line) for part, line in pairs] + parts[len(schemas) :]


def _check(parts: Sequence[_Part], param: str) -> None:
    rules = {f"part{index}": part.rule for index, part in enumerate(parts)}
    lines = [f"{name}: {rule}" for name, rule in rules.items()]
    grammar = "\n".join([*lines, "start: " + " | ".join(rules)])
    check_text(param, grammar)
    if not (problem := check_grammar(grammar).problem):
        return
    if place := _PLACE.match(problem):  # only the last part may have several lines
        parts, problem = [parts[min(int(place[1]), len(parts)) - 1]], problem[place.end() :]
    raise _unusable(parts, problem)


def _check_size(size: int, param: str) -> None:
    if size > MAX_SCHEMA_CHARACTERS:
        message = f"{param} has {size:,} characters of schema, and the limit is"
        raise RequestError(f"{message} {MAX_SCHEMA_CHARACTERS:,}", param)


def _unusable(parts: Sequence[_Part], problem: str) -> RequestError:
    name, param, _ = parts[0] if len(parts) == 1 else ("the schema of these tools", "tools", "")
    problem = _QUOTATION.split(problem)[0][:400].strip()
    return RequestError(f"{name} cannot be used: {problem}", param)


def _thought(thinking: Thinking, tokenizer: Tokenizer) -> Iterator[str]:
    if thinking is Thinking.OFF:
        yield "start: answer"
        return
    yield from _through("thought", END_THINK, tokenizer)
    if thinking is Thinking.BEGUN:
        yield "start: thought GAP? answer"
    elif tokenizer.added_token(THINK) is not None:
        yield f"start: ({_tag(THINK, tokenizer)} thought GAP?)? answer"
    else:  # in one piece with its opening, or free text would swallow both
        yield f"opened[lazy]: {json.dumps(THINK)} TEXT? {json.dumps(END_THINK)}"
        yield "start: (opened GAP?)? answer"


def _answer(
    tools: Tools, format: CallFormat, formatted: bool, tokenizer: Tokenizer
) -> Iterator[str]:
    otherwise = " | formatted" if formatted else ""
    is_free = not (tools.forced or formatted)
    if not format.opening:
        token = tokenizer.added_token(_LLAMA_CALL_TOKEN)
        lead = "" if token is None else f"<[{token}]>? "
        yield f"answer: {lead}call" + (" | NOT_AN_OBJECT?" if is_free else otherwise)
        return
    opening = _tag(format.opening, tokenizer)
    yield f'rest: "\\n" call "\\n" {_tag(format.closing, tokenizer)}'
    if is_free:
        yield from _through("lead", format.opening, tokenizer)
        yield "answer: (lead rest)* TEXT?" if tools.parallel else "answer: lead rest | TEXT?"
    else:
        more = f' ("\\n" {opening} rest)*' if tools.parallel else ""
        yield f"answer: {opening} rest{more}{otherwise}"


def _through(rule: str, tag: str, tokenizer: Tokenizer) -> Iterator[str]:
    """Any text, up to and with a tag, which counts when it is spelled out too."""
    yield f"{rule}_spelled[lazy]: TEXT? {json.dumps(tag)}"
    token = tokenizer.added_token(tag)
    yield f"{rule}: {rule}_spelled" + ("" if token is None else f" | TEXT? <[{token}]>")


def _tag(tag: str, tokenizer: Tokenizer) -> str:
    token = tokenizer.added_token(tag)
    return json.dumps(tag) if token is None else f"<[{token}]>"


def _call_schema(function: Function, format: CallFormat) -> Constraint:
    # With an id of their own, the parameters' references still start from their own root.
    parameters = {"$id": "urn:depthbatch:parameters", **function.parameters}
    properties = {"name": {"const": function.name}, format.arguments_key: parameters}
    call = {"type": "object", "properties": properties, "required": [*properties]}
    return Constraint("json", call | {"additionalProperties": False}, "tools", function.strict)


def _rule(constraint: Constraint) -> str:
    """The right side of a rule in llguidance's Lark."""
    content, param = constraint.content, constraint.param
    if constraint.kind == "json":
        return _json_rule(constraint)
    if constraint.kind == "choice":  # as one terminal, since a rule may have only 2,000 branches
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in content)
        return f"%lark {{\nstart: CHOICE\nCHOICE: {choices}\n}}"
    _check_size(len(content), param)
    check_text(param, content)
    lark, problem = check_grammar(content, constraint.kind)
    if problem:
        raise _unusable([_Part(param, param, content)], problem)
    return f"%lark {{\n{lark}\n}}"


def _json_rule(schema: Constraint) -> str:
    whitespace = _WHITESPACE if schema.whitespace is None else schema.whitespace
    gaps = {"whitespace_pattern": whitespace} if whitespace else {"whitespace_flexible": False}
    content = {**schema.content, "x-guidance": {**gaps, "lenient": not schema.strict}}
    try:
        text = json.dumps(content, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except (ValueError, TypeError) as error:  # such as NaN
        message = f"{schema.param} holds what is not JSON: {error}"
        raise RequestError(message, schema.param) from None
    return _JSON + text
