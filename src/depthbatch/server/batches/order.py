"""What feeding needs to know of a request before it has been checked or tokenized."""

import json
import zlib
from typing import Any

_PIECE_BYTES = 64  # about one block of the prefix cache
_MAX_PIECES = 4096
_MAX_SEQUENCES = 1 << 20

# In the order in which they decide whether two requests can share keys and values.
_PROMPT_FIELDS = (
    "depth",
    "initial_state",
    "chat_template_kwargs",
    "tools",
    "instructions",
    "previous_response_id",
    "prompt",
    "messages",
    "input",
)


def prefix_key(body: dict[str, Any]) -> bytes:
    """Sorted by this, prompts that begin alike are neighbours. It is 1/32 of a prompt's size."""
    prompt = [body.get(name) for name in _PROMPT_FIELDS]
    # Sorted keys put a message's content ahead of its role, however the file spells it.
    text = json.dumps([part for part in prompt if part is not None], sort_keys=True).encode()
    key, checksum = bytearray(), 0
    for start in range(0, min(len(text), _MAX_PIECES * _PIECE_BYTES), _PIECE_BYTES):
        checksum = zlib.crc32(text[start : start + _PIECE_BYTES], checksum)
        key += (checksum & 0xFFFF).to_bytes(2)
    return bytes(key)


def count_prompts(given: Any) -> int:
    """A list of token ids is one."""
    return len(given) if isinstance(given, list) and given and not isinstance(given[0], int) else 1


def count_sequences(body: dict[str, Any]) -> int:
    n = body.get("n")
    count = count_prompts(body.get("prompt")) * (n if isinstance(n, int) and n > 0 else 1)
    return min(count, _MAX_SEQUENCES)
