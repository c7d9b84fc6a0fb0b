"""Writes the llguidance grammar that holds a reply to its constraint and tools, and checks it."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

from depthbatch.core.errors import RequestError
from depthbatch.core.params import check_text
from depthbatch.frontend.argument_grammar import Unspellable, arguments_rule
from depthbatch.frontend.constraints import Constraint
from depthbatch.frontend.formats.description import CallFormat, JsonCall, Literals, Tagged
from depthbatch.frontend.grammar_check import TOO_COMPLEX, check_grammar
from depthbatch.frontend.lark import Rules
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.tools import Function
from depthbatch.frontend.turn import TurnShape
from depthbatch.frontend.turn_grammar import write_turn

MAX_SCHEMA_CHARACTERS = 256 << 10  # of all the schemas in one grammar, as compact JSON

# With no cap, a model that can't write what it wants pads until max_tokens.
_WHITESPACE = r" |\n[ \t]{0,40}"
# In llguidance's errors: the line that is at fault, and where they go on to quote it.
_PLACE = re.compile(r"at (\d+)\(\d+\): (failed to compile JSON schema: )?")
_QUOTATION = re.compile(r"\n *\d+ \| ")
_JSON = "%json "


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

    if tools and isinstance(shape.format.syntax, Tagged | Literals):
        # Our rules for such arguments follow the client's schema, so they could be too deep too.
        spelled = _written(Rules(None), parts, shape)
        if problem := check_grammar(spelled).problem:
            problem = TOO_COMPLEX if problem.startswith("panic") else _PLACE.sub("", problem)
            raise _unusable(parts[: len(tools.functions)], problem)
    return _written(Rules(tokenizer), parts, shape)


def _written(rules: Rules, parts: Sequence[_Part], shape: TurnShape) -> str:
    """The parts are those of the functions, and then the constraint's if there is one."""
    syntax, functions = shape.format.syntax, shape.tools.functions if shape.tools else []
    arguments = {}
    for index, (function, part) in enumerate(zip(functions, parts, strict=False)):
        name = f"arguments_{index}"
        if not isinstance(syntax, Tagged | Literals):
            arguments[function.name] = rules.define(name, part.rule)
            continue
        schema = json.loads(part.rule.removeprefix(_JSON))
        try:
            arguments[function.name] = arguments_rule(rules, syntax, schema, function.strict, name)
        except Unspellable as error:
            raise _unusable([part], str(error)) from None
    text = rules.define("formatted", parts[-1].rule) if parts[len(functions) :] else ""
    write_turn(rules, shape, arguments, text)
    return str(rules)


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


def _call_schema(function: Function, format: CallFormat) -> Constraint:
    """Of what stands for `$arguments` in the format."""
    if not isinstance(syntax := format.syntax, JsonCall):
        return Constraint("json", dict(function.parameters), "tools", function.strict)
    # With an id of their own, the parameters' references still start from their own root.
    parameters = {"$id": "urn:depthbatch:parameters", **function.parameters}
    properties = {syntax.name_key: {"const": function.name}, syntax.arguments_key: parameters}
    call = {"type": "object", "properties": properties, "required": [*properties]}
    if syntax.id_key:
        properties[syntax.id_key] = {"type": "string", "maxLength": 64}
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
