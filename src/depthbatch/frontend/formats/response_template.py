"""Reads a checkpoint's `response_template`, Transformers' description of its replies.

Transformers' own parser is not used: it is slow to import, gives a call only once that is whole,
and gives no grammar. So the template is put into our terms, which have no alternatives or
repetitions. One that needs those raises `Untranslatable`.
"""

import re
from typing import Any

from depthbatch.frontend.formats.description import (
    PLACEHOLDER,
    CallFormat,
    Json,
    JsonCall,
    Literals,
    ReasoningFormat,
    Spelling,
    Syntax,
    Tagged,
    pieces,
)
from depthbatch.frontend.formats.known import PYTHON

_NAME = "the checkpoint's own"
_REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")
_PART = re.compile(
    r"\(\?P<(?P<group>name|key|value)>(?:\\.|\[(?:\\.|[^]\\])*\]|[^()\\[])*\)"
    r"|(?P<gap>\\s\*|\\n\?)|(?P<space>\\s\+)|(?P<newline>\\n)"
    r"|\\(?P<escaped>\W)|(?P<plain>[^\\.^$*+?()[{|])|(?P<other>.)",
    re.DOTALL,
)
_REFERENCE = re.compile(r"\{(?:content\.)?(\w+)\}")


class Untranslatable(Exception):
    pass


def read_reasoning(template: Any) -> ReasoningFormat | None:
    fields = _fields(template)
    if not (field := next((fields[name] for name in _REASONING_FIELDS if name in fields), None)):
        return None
    opening, closing = _marker(field, "open"), _marker(field, "close")
    if not (opening and closing):
        raise Untranslatable("its reasoning lacks an opening or a closing")
    # The closing of an answer that has no opening is the turn's end, which is never shown.
    answer = _marker(fields.get("content", {}), "open")
    wrappers = (_marker(fields["content"], "close"),) if answer else ()
    return ReasoningFormat(opening, closing, answer=answer, wrappers=wrappers)


def read_calls(template: Any) -> CallFormat | None:
    if not (field := _fields(template).get("tool_calls")):
        return None
    opening, closing = _edge(field, "open").removeprefix("$gap"), _edge(field, "close")
    closing = closing.removesuffix("$gap")
    if not pieces(opening) or opening.startswith("$name") or re.search(r"\$(key|value)", opening):
        raise Untranslatable("its calls have no opening tag")
    if PLACEHOLDER.search(closing.replace("$gap", "")):
        raise Untranslatable("the closing of its calls has a group")
    syntax = _syntax(field, is_named="$name" in opening)
    if isinstance(syntax, Tagged) and not pieces(closing):
        raise Untranslatable("its calls have no closing tag")
    if syntax is PYTHON or field.get("transform_each"):
        call = "$name$arguments" if syntax is PYTHON else "$gap$arguments"
        spelling = Spelling(call, f"{opening}[", ", " if syntax is PYTHON else ",", f"]{closing}")
        return CallFormat(_NAME, syntax, spelling)
    spelling = Spelling(f"{opening}$gap$arguments$gap{closing}", separator="$gap")
    return CallFormat(_NAME, syntax, spelling, parallel=bool(field.get("repeats")))


def _fields(template: Any) -> dict[str, dict[str, Any]]:
    match template:
        case None:
            return {}
        case {"fields": dict(fields)} if all(isinstance(f, dict) for f in fields.values()):
            if (version := template.get("version", 1)) != 1:
                raise Untranslatable(f"its version is {version!r}")
            return fields
    raise Untranslatable("it must be an object with fields")


def _syntax(field: dict[str, Any], is_named: bool) -> Syntax:
    match field.get("content"), field.get("content_args") or {}:
        case "python-call-list", _ if not is_named:
            return PYTHON
        case "json", {"string_delims": [[str(quote), str(end)]]} if is_named and quote == end:
            return Literals(quote=quote)
        case "json", {"string_delims": [_, *_]}:
            raise Untranslatable("its string_delims are not one quote")
        case "json", {"unquoted_keys": True} if is_named:
            return Literals()
        case "json", _:
            return Json() if is_named else _json_call(field.get("transform"))
        case "xml-inline", {"tag_pattern": str(pattern)} if is_named:
            argument = _pattern(pattern).replace("$gap$value", "\n$value")
            argument = argument.replace("$value$gap", "$value\n")
            if re.fullmatch(r"[^$]+\$key[^$\s].*\$value\n?[^$\s].*", argument, re.DOTALL):
                return Tagged(f"{argument}$gap")
            raise Untranslatable("its tag_pattern is not a key and a value between tags")
    raise Untranslatable(f"its calls' content is {field.get('content')!r}")


def _json_call(transform: Any) -> JsonCall:
    match transform:
        case None | {"function": "{content}"}:
            return JsonCall()
        case {"function": {"name": str(name), "arguments": str(arguments)}}:
            name_key, arguments_key = _REFERENCE.fullmatch(name), _REFERENCE.fullmatch(arguments)
            if name_key and arguments_key:
                return JsonCall(arguments_key[1], name_key[1])
    raise Untranslatable("its transform does not give a function's name and arguments")


def _marker(field: dict[str, Any], side: str) -> str:
    """An edge that is plain text."""
    marker = _edge(field, side).removeprefix("$gap").removesuffix("$gap").strip()
    if PLACEHOLDER.search(marker):
        raise Untranslatable(f"{side}_pattern is more than a tag")
    return marker


def _edge(field: dict[str, Any], side: str) -> str:
    match field.get(side), field.get(f"{side}_pattern"):
        case None, None:
            return ""
        case (str(text), None) | ([str(text)], None):
            return text
        case None, str(pattern):
            return _pattern(pattern)
    raise Untranslatable(f"{side} is not one text or pattern")


def _pattern(regex: str) -> str:
    def translated(part: re.Match[str]) -> str:
        if (kind := part.lastgroup or "other") == "other":
            raise Untranslatable(f"the pattern {regex[:80]!r} is more than text and named groups")
        fixed = {"group": f"${part[kind]}", "gap": "$gap", "space": " ", "newline": "\n"}
        return fixed.get(kind, part[kind])

    return _PART.sub(translated, regex)
