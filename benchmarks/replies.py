"""A reply in any dialect, whole or streamed, as what it says: for each choice, an `Answer`."""

import json
from dataclasses import dataclass, field
from typing import Any

Json = dict[str, Any]

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"


@dataclass
class Answer:
    text: str = ""  # with any reasoning before it
    tokens: int = 0
    finish: str | None = None
    # These only where the dialect has them.
    token_ids: list[int] = field(default_factory=list)
    depths: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)


def read_whole(route: str, reply: Json) -> dict[int, Answer]:
    if route == RESPONSES:
        return _response([part for item in reply["output"] for part in item["content"]], reply)
    if route == MESSAGES:
        return _message(reply["content"], reply["usage"], reply["stop_reason"])
    return _choices([reply])


def read_stream(route: str, data: bytes) -> tuple[int, Any]:
    """200 and the answers, or 503 and the error. Raises if the stream just stops."""
    lines = [line[6:] for line in data.splitlines() if line.startswith(b"data: ")]
    events = [json.loads(line) for line in lines if line != b"[DONE]"]
    if errors := [each for each in events if "error" in each or each.get("type") == "error"]:
        return 503, errors[0]
    if route == RESPONSES:
        deltas = [each for each in events if each["type"].endswith("_text.delta")]
        parts = [each | {"text": each["delta"]} for each in deltas]
        return 200, _response(parts, events[-1]["response"])
    if route == MESSAGES:
        deltas = [each["delta"] for each in events if each["type"] == "content_block_delta"]
        return 200, _message(deltas, events[-2]["usage"], events[-2]["delta"]["stop_reason"])
    if lines[-1] != b"[DONE]":
        raise ValueError("a stream never ended")
    return 200, _choices(events)


def _response(parts: list[Json], response: Json) -> dict[int, Answer]:
    text, tokens = "".join(part["text"] for part in parts), response["usage"]["output_tokens"]
    logprobs = [entry["logprob"] for part in parts for entry in part.get("logprobs", [])]
    return {0: Answer(text, tokens, response["status"], logprobs=logprobs)}


def _message(blocks: list[Json], usage: Json, finish: str) -> dict[int, Answer]:
    text = "".join(block.get("thinking", "") + block.get("text", "") for block in blocks)
    return {0: Answer(text, usage["output_tokens"], finish)}


def _choices(chunks: list[Json]) -> dict[int, Answer]:
    answers: dict[int, Answer] = {}
    for piece in (piece for chunk in chunks for piece in chunk["choices"]):
        answer = answers.setdefault(piece["index"], Answer())
        if answer.finish:
            raise ValueError("a choice went on after its finish")
        message, logprobs = piece.get("delta") or piece.get("message") or {}, piece.get("logprobs")
        answer.text += message.get("reasoning_content") or ""
        answer.text += piece.get("text") or message.get("content") or ""
        answer.tokens += len(piece["token_ids"])
        answer.token_ids += piece["token_ids"]
        answer.depths += piece["depths"]
        if logprobs:
            answer.logprobs += logprobs.get("token_logprobs", [])
            answer.logprobs += [entry["logprob"] for entry in logprobs.get("content", [])]
        answer.finish = piece["finish_reason"]
    if not all(answer.finish for answer in answers.values()):
        raise ValueError("a choice never finished")
    return answers
