"""Reads a batch's input, a line at a time. What a line asks for is checked when it runs."""

import io
import json
import reprlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from depthbatch.core.errors import RequestError
from depthbatch.frontend.bounded_json import JsonReader, NotJson
from depthbatch.server.batches.order import count_prompts, count_sequences, prefix_key
from depthbatch.server.exchange import (
    CHAT_ROUTE,
    COMPLETION_ROUTE,
    EMBEDDINGS_ROUTE,
    ENCODING_ROUTES,
    RESPONSES_ROUTE,
)
from depthbatch.server.normalize import usual_path

ENDPOINTS = CHAT_ROUTE, COMPLETION_ROUTE, RESPONSES_ROUTE, *ENCODING_ROUTES
MAX_LINE_CHARACTERS = 16 << 20
MAX_ID_CHARACTERS = 1024
MAX_BLANK_LINES = 1000  # in a row

_BYTES_A_PLACE = 256 << 10  # so that long lines don't fill the memory
_VECTORS_A_PLACE = 32  # nor short lines with long replies: 32 vectors are about as many bytes
_ARCHIVES = (b"\x1f\x8b", b"PK\x03\x04", b"PAR1", b"\x28\xb5\x2f\xfd")
_ONE_A_LINE = "each line must hold one whole request, as a JSON object"


class Line(NamedTuple):
    number: int  # in the file, from 1
    custom_id: str
    url: str
    body: bytes
    model: str | None
    sort_key: bytes
    places: int  # how many ordinary lines it counts as


class Problem(NamedTuple):
    """An entry of a batch's `errors`."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        return self.message if self.line is None else f"line {self.line}: {self.message}"


def read_lines(
    file: io.BufferedReader, urls: Sequence[str] = ENDPOINTS, keep_model: bool = True
) -> Iterator[Line | Problem]:
    """One entry for each line that isn't blank, until the file ends or can't be read further."""
    start = file.peek(4)[:4]
    if start.startswith(_ARCHIVES):
        yield Problem("invalid_file_format", "the file is compressed or binary: send plain JSONL")
        return
    text = io.TextIOWrapper(file, json.detect_encoding(start), errors="surrogateescape")
    number = blanks = 0
    try:
        while line := text.readline(MAX_LINE_CHARACTERS + 1):
            number += 1
            if len(line := line.removesuffix("\n")) > MAX_LINE_CHARACTERS:
                message = f"the line is over the limit of {MAX_LINE_CHARACTERS:,} characters"
                yield Problem("line_too_long", message, line=number)
                return
            # Files that were joined have a byte-order mark at each seam.
            if (line := line.lstrip("\ufeff")).strip():
                blanks = 0
                entry = _parse(number, line, urls, keep_model)
                yield entry if isinstance(entry, Line) else entry._replace(line=number)
            elif (blanks := blanks + 1) > MAX_BLANK_LINES:
                message = f"over {MAX_BLANK_LINES:,} lines in a row are blank"
                yield Problem("invalid_file_format", message, line=number)
                return
    except UnicodeError:  # a whole buffer fails at once, so the line is unknown
        yield Problem("invalid_encoding", f"the file is damaged {text.encoding}: save it as UTF-8")
    finally:
        if not file.closed:
            text.detach()  # the file is the caller's to close


def as_endpoint(url: str) -> str:
    """An endpoint may be spelled as it may over HTTP. Any other url stays, for its error."""
    return path if (path := usual_path(url)) in ENDPOINTS else url


def _parse(number: int, text: str, urls: Sequence[str], keep_model: bool) -> Line | Problem:
    try:
        text.encode()
        fields = JsonReader().read(text, "the line")
    except UnicodeError:
        return Problem("invalid_encoding", "the line is not UTF-8: save the file as UTF-8")
    except RequestError as error:
        advice = f"; {_ONE_A_LINE}" if isinstance(error, NotJson) else ""
        return Problem("invalid_json_line", f"{error}{advice}")
    if isinstance(fields, dict) and isinstance(fields.get("url"), str):
        fields["url"] = as_endpoint(fields["url"])
    if problem := _check(fields, urls):
        return problem
    body = fields["body"]
    if fields["url"] == RESPONSES_ROUTE:  # or one job would push out all of its key's conversations
        body["store"] = body.get("store") or False
        body.pop("background", None)  # every line is
    model = body.get("model") if keep_model else body.pop("model", None)
    data = json.dumps(body, separators=(",", ":")).encode()
    places = max(count_sequences(body), len(data) // _BYTES_A_PLACE)
    if fields["url"] == EMBEDDINGS_ROUTE:
        places = max(places, count_prompts(body.get("input")) // _VECTORS_A_PLACE)
    model = model if isinstance(model, str) and model else None
    return Line(number, fields["custom_id"], fields["url"], data, model, prefix_key(body), places)


def _check(fields: Any, urls: Sequence[str]) -> Problem | None:
    if not isinstance(fields, dict):
        return Problem("invalid_json_line", f"{_ONE_A_LINE}, not {reprlib.repr(fields)}")
    custom_id = fields.get("custom_id")
    is_id = isinstance(custom_id, str) and 0 < len(custom_id) <= MAX_ID_CHARACTERS
    for name, is_right, wanted in (
        ("custom_id", is_id, f"a string of 1 to {MAX_ID_CHARACTERS:,} characters"),
        ("method", fields.get("method") == "POST", "POST"),
        ("url", fields.get("url") in urls, " or ".join(urls)),
        ("body", isinstance(fields.get("body"), dict), "a JSON object"),
    ):
        if name not in fields:
            message = f"{name} is missing; it must be {wanted}"
            return Problem("missing_required_parameter", message, name)
        if not is_right:
            message = f"{name} must be {wanted}, not {reprlib.repr(fields[name])}"
            return Problem(f"invalid_{name}", message, name)
    return None
