"""Puts stored items into a request, and a request's items into the store."""

import json
import logging
import reprlib
from typing import Any

from depthbatch.core.errors import RequestError
from depthbatch.server.batches.disk import Disk
from depthbatch.server.bodies import MAX_BODY_BYTES, checked, parse_object
from depthbatch.server.dialects.responses.items import input_items
from depthbatch.server.dialects.responses.reply import item_id, response_of
from depthbatch.server.dialects.responses.request import PREVIOUS_ITEMS, StoreFields
from depthbatch.server.responses.store import Store
from depthbatch.server.service import spare_the_loop
from depthbatch.server.wire import Json

logger = logging.getLogger("depthbatch")

UNFINISHED = "queued", "in_progress"


class History:
    def __init__(self, store: Store, disk: Disk) -> None:
        self.store, self.disk = store, disk

    async def recall(self, owner: str, body: bytes) -> tuple[StoreFields, bytes]:
        """Gives a body that needs no store."""
        fields = await spare_the_loop(lambda: parse_object(body), len(body))
        options, items = checked(StoreFields, fields), input_items(fields.get("input"))
        if options.previous_response_id or any(map(_referred_id, items)):
            body = await self.disk.call(self._recalled, owner, fields, items)
        return options, body

    async def save(self, owner: str, body: bytes, response: bytes, events: bytes = b"") -> None:
        """`body` is from `recall`, and the dialect has accepted it."""

        def work() -> None:
            id, fields = json.loads(response)["id"], parse_object(body)
            previous = fields[PREVIOUS_ITEMS] if fields.get("previous_response_id") else []
            items = _as_listed([*previous, *input_items(fields.get("input"))], id)
            self.store.put(owner, id, response, _encode(items), events)

        await self.disk.call(work)

    async def try_to_save(
        self, owner: str, body: bytes, response: bytes, events: bytes = b""
    ) -> None:
        """An answer that has been made is sent, even if the disk is full."""
        try:
            await self.save(owner, body, response, events)
        except RequestError as error:
            logger.error("A response could not be stored, because %s.", error)

    def _recalled(self, owner: str, fields: Json, items: list[Any]) -> bytes:
        if previous := fields.get("previous_response_id"):
            fields[PREVIOUS_ITEMS] = self._conversation(owner, previous)
        wanted: dict[str, list[int]] = {}  # by response, so that each is read once
        for index, item in enumerate(items):
            if id := _referred_id(item):
                wanted.setdefault(response_of(id), []).append(index)
        size = 0
        for response_id, indexes in wanted.items():
            stored = self.store.get(owner, response_id, "response")
            output = {item["id"]: item for item in json.loads(stored)["output"]} if stored else {}
            for index in indexes:
                if not (found := output.get(id := items[index]["id"])):
                    message = f"input[{index}]: no stored response has the item {reprlib.repr(id)}"
                    raise RequestError(message, f"input[{index}]", "item_not_found", 404)
                items[index] = found
                _check_size(size := size + len(_encode(found)))
        _check_size(len(body := _encode(fields | {"input": items})))
        return body

    def _conversation(self, owner: str, id: str) -> list[Json]:
        param = "previous_response_id"
        stored, items = (self.store.get(owner, id, part) for part in ("response", "input"))
        if not (stored and items):
            raise RequestError(not_found(id), param, "previous_response_not_found")
        if (response := json.loads(stored))["status"] in UNFINISHED:
            raise RequestError(f"the response {id} has not finished", param)
        return [*json.loads(items), *response["output"]]


def not_found(id: str) -> str:
    return f"this key has no stored response {id[:80]!r}: it may have expired or been deleted"


def _referred_id(item: Any) -> str | None:
    match item:
        case {"type": "item_reference", "id": str(id)}:
            return id
    return None


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"with its stored items, the body is over the limit of {MAX_BODY_BYTES:,} bytes"
        raise RequestError(message, "input", status=413)


def _encode(content: Any) -> bytes:
    text = json.dumps(content, ensure_ascii=False, separators=(",", ":"))
    return text.encode(errors="surrogatepass")


def _as_listed(items: list[Json], response_id: str) -> list[Json]:
    """As `input_items` gives them: each with an id of its own, a status, and text in parts."""
    listed: dict[str, Json] = {}
    for index, item in enumerate(items):
        if not isinstance(id := item.get("id"), str) or id in listed:
            id = item_id("item", response_id, f"in{index}")
        item = item | {"id": id, "status": item.get("status") or "completed"}
        if item["type"] == "message":
            parts = [{"text": text}] if isinstance(text := item["content"], str) else text
            item["content"] = [_part(part, item["role"]) for part in parts]
        elif item["type"] == "reasoning":
            item["summary"] = item.get("summary") or []
        listed[id] = item
    return list(listed.values())


def _part(part: Json, role: str) -> Json:
    text = part["refusal" if part.get("type") == "refusal" else "text"]
    if role == "assistant":
        return {"type": "output_text", "text": text, "annotations": []}
    return {"type": "input_text", "text": text}
