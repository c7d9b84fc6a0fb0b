"""Recognise a file of traffic by its content, and read it as samples."""

import contextlib
import itertools
import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from depthbatch.bench.cells import offsets, whole_number
from depthbatch.bench.files import LineError, plain_name, read_rows, read_text
from depthbatch.bench.samples import BLOCK_TOKENS, Dataset, Messages, Sample
from depthbatch.bench.settings import BenchError

CHARACTERS_PER_TOKEN = 4
# Anywhere in a file, as a server's saved output may begin with other lines.
LOGGED = re.compile(r'"format": ?"depthbatch-request"')
# The names of a column of times, with the seconds in its unit where the name gives one.
TIME_UNITS = {
    name + unit: seconds
    for name in ("timestamp", "arrivaltime", "arrivaltimestamp", "arrivedat", "arrival", "time")
    for unit, seconds in {"ms": 1e-3, "us": 1e-6, "ns": 1e-9, "s": 1, "": None}.items()
}
# Qwen's traces have Mooncake's columns and these, but count in seconds and in smaller blocks.
QWEN_COLUMNS, QWEN_BLOCK_TOKENS = {"chatid", "parentchatid", "turn"}, 16
# What a column holds, and its names, best first.
COLUMNS = {
    "time": " ".join(TIME_UNITS),
    "input": "contexttokens inputlength inputtokens prompttokens requesttokens inputlen"
    " numprefilltokens prefilltokens numprompttokens numinputtokens promptlength promptlen"
    " promptsize inputtoks isl",
    "output": "generatedtokens outputlength outputtokens completiontokens responsetokens outputlen"
    " maxcompletiontokens maxtokens numdecodetokens decodetokens numoutputtokens"
    " numgeneratedtokens tokensize outputtoks osl",
    "blocks": "hashids",
    "block_size": "blocksize",
    "body": "body",
    "chat": "conversations conversation messages",
    "prompt": "prompt prompts question instruction turns query text input content",
    "answer": "answer response completion output",
}
NAMES = {column: names.split() for column, names in COLUMNS.items()}
SET_BY_US = {"model", "prompt", "messages", "n", "max_tokens", "max_completion_tokens"}
SET_BY_US |= {"stream", "stream_options"}
TOOL_FIELDS = ("tool_calls", "function_call", "tool_call_id")
ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("functioncall", "toolcall"), "assistant"),
    **dict.fromkeys(("tool", "observation", "function", "ipython"), "tool"),
    **dict.fromkeys(("toolresponse", "toolresult", "functionresponse"), "tool"),
    **{role: role for role in ("system", "developer")},
}


class Row:
    """A record's values by what they hold, whatever the file calls them."""

    def __init__(self, line: int, record: Any) -> None:
        if isinstance(record, str):
            record = {"prompt": record}
        if not isinstance(record, dict):
            raise LineError(line, f"expected an object or a string, not {record!r:.60}")
        keys = {plain_name(key): key for key in record}
        self.line, self.record = line, record
        self.is_qwen = keys.keys() >= QWEN_COLUMNS
        self.keys: dict[str, str] = {}
        for column, names in NAMES.items():
            if name := next((name for name in names if name in keys), None):
                self.keys[column] = keys[name]

    def get(self, column: str) -> Any:
        return self.record[self.keys[column]] if column in self.keys else None

    def count(self, column: str) -> int:
        if column not in self.keys:
            raise LineError(self.line, f"a trace needs {column}_tokens, and there is none")
        return whole_number(self.line, self.keys[column], self.get(column))

    def limit(self) -> int | None:
        if self.get("output") in (None, ""):
            return None
        if count := self.count("output"):
            return count
        raise LineError(self.line, f"{self.keys['output']} is 0: ask for at least one token")


def read_dataset(path: Path, most: int) -> Dataset:
    """The first `most` requests of a file, in order of time where it has times."""
    try:
        text = None if path.is_dir() else read_text(path)
        if text is None or LOGGED.search(text):
            from depthbatch.bench.requestlog import read_log  # no other format needs pydantic

            return read_log(path, text, most)
        columns = {name for names in NAMES.values() for name in names}
        layout, records = read_rows(text, path.suffix.lower(), columns)
        rows = itertools.starmap(Row, records)
        if (first := next(rows, None)) is None:
            raise BenchError("holds no requests")
        dataset = Dataset(_kind(first, layout))
        found = (
            (row, sample)
            for row in itertools.chain([first], rows)
            for sample in _samples(row, dataset.notes)
        )
        stamps = []
        for row, sample in itertools.islice(found, most):
            dataset.samples.append(sample)
            stamps.append((row.line, row.get("time")))
        if not dataset.samples:
            raise BenchError("holds no requests")
        if "time" in first.keys:
            usual = 0.001 if dataset.kind == "Mooncake trace" else 1
            times = offsets(stamps, TIME_UNITS[plain_name(first.keys["time"])] or usual)
            for sample, offset in zip(dataset.samples, times, strict=True):
                sample.offset = offset
            dataset.samples.sort(key=lambda sample: sample.offset or 0)
    except BenchError as error:
        raise BenchError(f"{path}{',' if isinstance(error, LineError) else ''} {error}") from None
    return dataset


def _kind(row: Row, layout: str) -> str:
    length_name = plain_name(row.keys.get("input", ""))
    if isinstance(row.get("body"), dict):
        return "OpenAI batch"
    if "chat" in row.keys:
        return "conversations"
    if "prompt" in row.keys:
        return f"prompts ({layout})"
    if row.is_qwen:
        return "Qwen trace"
    if "blocks" in row.keys or (length_name == "inputlength" and "time" in row.keys):
        return "Mooncake trace"
    return "Azure trace" if length_name == "contexttokens" else f"trace ({layout})"


def _samples(row: Row, notes: set[str]) -> Iterator[Sample]:
    if isinstance(row.get("body"), dict):
        yield _batch_line(row)
    elif "chat" in row.keys:
        yield from _conversation(row, notes)
    elif "prompt" in row.keys:
        yield _answered(_prompt(row), row.get("answer"), row, notes)
    elif "input" in row.keys:
        lengths = row.count("input"), row.count("output")
        if all(lengths):
            yield _with_blocks(Sample(None, *lengths), row, notes)
        else:
            notes.add("rows with no input or no output tokens are left out")
    else:
        found = ", ".join(map(str, row.record))
        raise LineError(row.line, f"has no prompt, messages or input_tokens, only: {found:.200}")


def _answered(prompt: str | Messages | list[int], answer: Any, row: Row, notes: set[str]) -> Sample:
    sample = Sample(prompt, output_tokens=row.limit())
    if answer and isinstance(answer, str):
        sample.answer = answer
        if sample.output_tokens is None:
            sample.output_tokens = math.ceil(len(answer) / CHARACTERS_PER_TOKEN)
            rate = f"{CHARACTERS_PER_TOKEN} characters a token"
            notes.add(f"answers give the output lengths, at {rate}")
    return sample


def _prompt(row: Row) -> str | list[int]:
    name, prompt = row.keys["prompt"], row.get("prompt")
    if isinstance(prompt, list) and prompt:
        if all(type(token) is int for token in prompt):
            return prompt
        if len(prompt) == 1 or plain_name(name) == "turns":
            prompt = prompt[0]
    if not isinstance(prompt, str) or not prompt.strip():
        raise LineError(row.line, f"{name} is {prompt!r:.60}, not one prompt's text or token ids")
    if plain_name(name) == "instruction" and row.record.get("input"):  # as Alpaca splits a prompt
        return f"{prompt}\n\n{row.record['input']}"
    return prompt


def _with_blocks(sample: Sample, row: Row, notes: set[str]) -> Sample:
    blocks = row.get("blocks") or []
    if isinstance(blocks, str):  # a cell of a table
        with contextlib.suppress(ValueError, RecursionError):
            blocks = json.loads(blocks)
    if not isinstance(blocks, list):
        raise LineError(row.line, f"{row.keys['blocks']} is {blocks!r:.60}, not a list")
    sample.blocks = tuple(whole_number(row.line, "a block's id", each, math.inf) for each in blocks)
    size = QWEN_BLOCK_TOKENS if row.is_qwen else BLOCK_TOKENS
    if blocks and row.get("block_size"):
        size = row.count("block_size") or size
    if (len(blocks) - 1) * size > (sample.input_tokens or 0):
        notes.add(f"rows list more blocks of {size} tokens than they fill: add a block_size column")
    sample.block_tokens = size
    return sample


def _batch_line(row: Row) -> Sample:
    url = str(row.record.get("url", "/completions"))
    body = Row(row.line, row.get("body"))
    if not url.endswith("/completions") or not body.keys.keys() & {"chat", "prompt"}:
        raise LineError(row.line, "is not a completion or chat request with a prompt or messages")
    prompt = body.get("chat") if "chat" in body.keys else _prompt(body)
    if "chat" in body.keys:
        _turns(body)
    rest = {key: value for key, value in body.record.items() if key not in SET_BY_US}
    return Sample(prompt, output_tokens=body.limit(), body=rest)


def _turns(row: Row) -> Messages:
    turns = row.get("chat")
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise LineError(row.line, f"{row.keys['chat']} is not a list of messages")
    return turns


def _conversation(row: Row, notes: set[str]) -> Iterator[Sample]:
    """A request for each of the user's turns that is answered or last, with all that led to it."""
    system = row.record.get("system")  # ShareGPT keeps it beside the turns
    messages: Messages = [{"role": "system", "content": system}] if system else []
    if row.record.get("tools") not in (None, "", [], "[]"):
        notes.add("the definitions of tools are not sent")
    for number, turn in enumerate(_turns(row), 1):
        speaker = turn.get("from", turn.get("role"))
        content = turn.get("value", turn.get("content"))
        if (role := ROLES.get(plain_name(str(speaker)))) is None:
            raise LineError(row.line, f"message {number} is from {speaker!r:.60}, an unknown role")
        tools = {key: turn[key] for key in TOOL_FIELDS if turn.get(key)}
        if isinstance(content, dict):  # a call or its result, saved as an object
            content = json.dumps(content, ensure_ascii=False)
        if not isinstance(content, str | list) and not turn.keys() & TOOL_FIELDS:
            raise LineError(row.line, f"message {number} of this conversation has no text")
        if role == "assistant" and messages and messages[-1]["role"] == "user":
            yield _answered(messages[:], content, row, notes)
        messages.append({"role": role, "content": content, **tools})
    if messages and messages[-1]["role"] == "user":
        yield Sample(messages, output_tokens=row.limit())
    elif not any(message["role"] == "user" for message in messages):
        notes.add("conversations in which the user says nothing are left out")
