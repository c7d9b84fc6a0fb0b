"""Writes the llguidance grammar that holds a reply to a schema or to its tools, and checks it."""

import json
import re
import reprlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from depthbatch.errors import RequestError
from depthbatch.params import check_text
from depthbatch.text.reasoning import END_THINK, THINK, Thinking
from depthbatch.text.tokenizer import Tokenizer
from depthbatch.text.tools import CallFormat, Function, Tools
from depthbatch.text.trial import grammar_problem
from depthbatch.text.turn import TurnShape

MAX_SCHEMA_CHARACTERS = 256 << 10  # of all the schemas in one grammar, as compact JSON

# With no cap, a model that can't write what it wants pads until max_tokens.
_WHITESPACE = r" |\n[ \t]{0,40}"
# In llguidance's errors: the line that is at fault, and where they go on to quote it.
_PLACE = re.compile(r"at (\d+)\(\d+\): (failed to compile JSON schema: )?")
_QUOTATION = re.compile(r"\n *\d+ \| ")
_LLAMA_CALL_TOKEN = "<|python_tag|>"
_TERMINALS = ["TEXT: /(?s:.+)/", r"NOT_AN_OBJECT: /[^{\s](?s:.*)/", r"GAP: /\n{1,2}/"]


@dataclass(frozen=True)
class Schema:
    content: Mapping[str, Any]
    strict: bool  # otherwise, keywords that can't be enforced are passed over


def read_response_format(given: Any) -> Schema | None:
    match given:
        case None | {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return Schema({"type": "object"}, strict=True)
        case {"type": "json_schema", "json_schema": {"schema": dict(schema), **rest}}:
            return Schema(schema, strict=rest.get("strict") is not False)
        case {"type": "json_schema"}:
            problem = "needs json_schema.schema, which must be an object"
        case _:
            problem = f"must have the type text, json_object or json_schema: {reprlib.repr(given)}"
    raise RequestError(f"response_format {problem}", "response_format")


def write_grammar(schema: Schema | None, shape: TurnShape, tokenizer: Tokenizer) -> str | None:
    """None if the reply is free. It may wait some seconds for the grammar's trial."""
    tools = shape.tools
    if tools and tools.forced:
        schema = None
    if not (schema or (tools and tools.need_a_grammar)):
        return None
    param = "response_format" if schema else "tools"
    if not tokenizer.exists:
        raise RequestError(f"this model has no tokenizer.json, which {param} needs", param)

    functions = tools.functions if tools else []
    parts = {
        f"tool {f.name}": _json_rule(_call_schema(f, shape.format), "tools") for f in functions
    }
    call = " | ".join(parts.values())
    rules = [*_thought(shape.thinking, tokenizer), *_TERMINALS]
    if schema:
        parts["response_format"] = _json_rule(schema, "response_format")
        rules.append(f"formatted: {parts['response_format']}")
    if tools:
        rules += [f"call: {call}", *_answer(tools, shape.format, bool(schema), tokenizer)]
    else:
        rules.append("answer: formatted")

    _check(parts, param)
    return "\n".join(rules)


def _check(parts: Mapping[str, str], param: str) -> None:
    if (size := sum(map(len, parts.values()))) > MAX_SCHEMA_CHARACTERS:
        message = f"{param} has {size:,} characters of schema, and the limit is"
        raise RequestError(f"{message} {MAX_SCHEMA_CHARACTERS:,}", param)
    rules = {f"part{index}": rule for index, rule in enumerate(parts.values())}
    lines = [f"{name}: {rule}" for name, rule in rules.items()]
    grammar = "\n".join([*lines, "start: " + " | ".join(rules)])
    check_text(param, grammar)
    if not (problem := grammar_problem(grammar)):
        return
    names = [*parts]
    if place := _PLACE.match(problem):
        names, problem = [names[int(place[1]) - 1]], problem[place.end() :]
    problem = _QUOTATION.split(problem)[0][:400].strip()
    name = names[0] if len(names) == 1 else "these tools"
    param = name if name == "response_format" else "tools"
    raise RequestError(f"the schema of {name} cannot be used: {problem}", param)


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


def _call_schema(function: Function, format: CallFormat) -> Schema:
    # With an id of their own, the parameters' references still start from their own root.
    parameters = {"$id": "urn:depthbatch:parameters", **function.parameters}
    properties = {"name": {"const": function.name}, format.arguments_key: parameters}
    call = {"type": "object", "properties": properties, "required": [*properties]}
    return Schema(call | {"additionalProperties": False}, function.strict)


def _json_rule(schema: Schema, param: str) -> str:
    options = {"whitespace_pattern": _WHITESPACE, "lenient": not schema.strict}
    content = {**schema.content, "x-guidance": options}
    try:
        text = json.dumps(content, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
    except (ValueError, TypeError) as error:  # such as NaN
        raise RequestError(f"{param} holds what is not JSON: {error}", param) from None
    return f"%json {text}"
