"""The lines of a result file."""

import json
import uuid
from typing import Any, NamedTuple

_USAGE = b'"usage":{'


class Answer(NamedTuple):
    request_id: str
    status: int
    body: bytes  # JSON, on one line

    def usage(self) -> tuple[int, int, int, int]:
        """Tokens: of the prompt, of those cached, of the reply, and of those reasoning."""
        # Sought rather than parsed, since logprobs can make a body tens of megabytes.
        start = self.body.rfind(_USAGE)
        if self.status != 200 or start < 0:
            return 0, 0, 0, 0
        usage, _ = json.JSONDecoder().raw_decode(self.body[start + len(_USAGE) - 1 :].decode())
        is_chat = "prompt_tokens" in usage
        read, made = ("prompt", "completion") if is_chat else ("input", "output")
        cached = (usage.get(f"{read}_tokens_details") or {}).get("cached_tokens", 0)
        reasoning = (usage.get(f"{made}_tokens_details") or {}).get("reasoning_tokens", 0)
        return usage[f"{read}_tokens"], cached, usage.get(f"{made}_tokens", 0), reasoning


def answered(custom_id: str, answer: Answer, suffix: str | None = None) -> bytes:
    response = {"status_code": answer.status, "request_id": answer.request_id}
    head = _encode(_head(custom_id, suffix) | {"response": response}).removesuffix(b"}}")
    return b'%b,"body":%b},"error":null}\n' % (head, answer.body)


def not_run(custom_id: str, ending: str) -> bytes:
    """`ending` is cancelled or expired."""
    cause = "was cancelled" if ending == "cancelled" else "expired"
    error = {"code": f"batch_{ending}", "message": f"the batch {cause} before this line had run"}
    return _encode(_head(custom_id, None) | {"response": None, "error": error}) + b"\n"


def _head(custom_id: str, suffix: str | None) -> dict[str, Any]:
    return {"id": f"batch_req_{suffix or uuid.uuid4().hex}", "custom_id": custom_id}


def _encode(content: dict[str, Any]) -> bytes:
    return json.dumps(content, separators=(",", ":")).encode()
