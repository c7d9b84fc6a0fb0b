"""Read a file, however it was saved, as numbered rows. What the rows mean is left to `datasets`."""

import codecs
import csv
import io
import json
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from depthbatch.bench.settings import BenchError

Rows = Iterator[tuple[int, Any]]  # a line number, and a JSON value, a table's row or a line

MAX_FILE_BYTES = 1 << 30
HEADER_SEARCH_LINES = 20
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",  # before UTF-16, whose mark begins it
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
JSON_START = re.compile(r'^[ \t]*(\{\s*["\'}]|\[\s*[{"\]])', re.MULTILINE)
JSON_NEXT = re.compile(r"(?:[\s,]|(?://|#).*)*+(?=.)")  # past commas and comments, to a value
CODE_FENCE = re.compile(r"\A(\s*)```\w*(\n.*\n)```\s*\Z", re.DOTALL)


class LineError(BenchError):
    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")
        self.line = line


def plain_name(name: str) -> str:
    """`Context Tokens`, `context_tokens` and `ContextTokens` are one name."""
    return re.sub(r"[\W_]", "", name).casefold()


def read_text(path: Path) -> str:
    """The file's text, with Unix line ends."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise BenchError("is larger than 1 GiB: keep its first lines only")
        data = path.read_bytes()
    except OSError as error:
        raise BenchError(f"cannot be read: {error.strerror}") from None
    if data.startswith((b"PK\x03\x04", b"\x1f\x8b", b"PAR1", b"\xd0\xcf\x11\xe0")):
        raise BenchError("is a spreadsheet, Parquet or compressed file: save it as CSV or JSONL")
    text = _decode(data).replace("\r\n", "\n").replace("\r", "\n")
    return CODE_FENCE.sub(r"\1\2", text.lstrip("\ufeff").replace("\n\ufeff", "\n"))


def _decode(data: bytes) -> str:
    encoding = next((name for mark, name in BYTE_ORDER_MARKS.items() if data.startswith(mark)), "")
    if not encoding and data[:200].count(0) > len(data[:200]) / 4:
        encoding = "utf-16-le" if data[1:200:2].count(0) > data[:200:2].count(0) else "utf-16-be"
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeDecodeError as error:
        # Western text from Excel has its accents one or two at a time; other scripts come in runs.
        if not encoding and not re.search(rb"[\x80-\xff]{4}|[\0\x81\x8d\x8f\x90\x9d]", data):
            return data.decode("cp1252")
        line = data.count(b"\n", 0, error.start) + 1
        raise LineError(line, "is neither UTF-8 nor UTF-16: save the file as UTF-8") from None


def read_rows(text: str, suffix: str, columns: Collection[str]) -> tuple[str, Rows]:
    """The file's layout and its rows. A table's header is the line that names `columns`."""
    if not text.strip():
        raise BenchError("is empty")
    top = text[:100_000].split("\n")[:HEADER_SEARCH_LINES]
    named_json, named_table = suffix in (".json", ".jsonl"), suffix in (".csv", ".tsv")
    start = JSON_START.search("\n".join(top))
    above = text[: start.start()].strip() if start else ""
    if start and (named_json or not above):
        return "JSON", _json_rows(text, start.start())
    if header := _find_header(top, columns, named_table):
        return "CSV", _table_rows(text, *header)
    if start and "\n" not in above and text.rstrip().endswith(("}", "]")):
        return "JSON", _json_rows(text, start.start())  # under a title
    if named_json:
        return "JSON", _json_rows(text, 0)
    if named_table or not re.search(r"[^\W\d_]", text):
        raise LineError(1, "no header names a column such as prompt, or input_tokens")
    lines = enumerate(text.split("\n"), 1)
    return "text", ((number, line.strip()) for number, line in lines if line.strip())


def _json_rows(text: str, position: int) -> Rows:
    """The items of one array, or values one after another, on any number of lines each."""
    decoder = json.JSONDecoder()
    line, counted, in_array = 1, 0, None
    while found := JSON_NEXT.match(text, position):
        position = found.end()
        line, counted = line + text.count("\n", counted, position), position
        if in_array is None and (in_array := text[position] == "["):
            position += 1
        elif in_array and text[position] == "]":
            position, in_array = position + 1, None
        else:
            try:
                value, position = decoder.raw_decode(text, position)
            except (ValueError, RecursionError) as error:
                raise LineError(line, f"this record is not valid JSON ({error})") from None
            yield line, value
    if in_array:
        raise LineError(line, "the array is never closed: the file is cut short")


def _find_header(
    lines: list[str], columns: Collection[str], named_table: bool
) -> tuple[int, str] | None:
    """The index and separator of the line that names most columns."""
    best, most = None, 0
    for index, line in enumerate(lines):
        for separator in sorted(",;\t|", key=line.count, reverse=True):
            cells = line.split(separator)
            count = len({plain_name(cell) for cell in cells}.intersection(columns))
            # One name could be a word of a prompt, so it has to head the file and look the part.
            alone = not any(lines[:index]) and not any(" " in cell for cell in cells)
            if count > most and (count > 1 or named_table or alone):
                # A lone column's text may hold any of the usual separators, unquoted.
                best, most = (index, separator if len(cells) > 1 else "\x1f"), count
    return best


def _table_rows(text: str, header_index: int, separator: str) -> Rows:
    csv.field_size_limit(MAX_FILE_BYTES)
    body = io.StringIO(text.split("\n", header_index)[-1])
    reader = csv.reader(body, delimiter=separator, skipinitialspace=True, strict=True)
    line = header_index + 1
    try:
        names = next(reader)
        line += 1
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                counts = f"{len(cells)} cells under {len(names)} column names"
                raise LineError(line, f"has {counts}: put quotes round text with {separator!r}")
            if cells and plain_name(cells[0]) in ("total", "totals", "sum"):
                raise LineError(line, "is a row of totals, not a request: remove it")
            if any(cell.strip() for cell in cells):
                cells += [""] * len(names)
                yield line, {name: cell.strip() for name, cell in zip(names, cells, strict=False)}
            line = header_index + reader.line_num + 1
    except csv.Error as error:
        raise LineError(line, f"has a quote that is misplaced or never closed ({error})") from None
