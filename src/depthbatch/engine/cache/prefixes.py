"""Names for prefixes: a chain of hashes, with a link for each block of tokens."""

import hashlib
from collections.abc import Hashable

from depthbatch.core.arrays import Ints
from depthbatch.core.protocol import BLOCK_TOKENS


class PrefixKeys:
    """Those of one sequence, whose tokens only grow. SHA-256, so that nobody can forge a hit."""

    def __init__(self, kind: Hashable) -> None:
        """Only sequences of one `kind` compute the same keys and values from the same tokens."""
        self._keys = [hashlib.sha256(ascii(kind).encode()).digest()]

    def __call__(self, tokens: Ints, blocks: int) -> bytes:
        """The key of the first `blocks` blocks."""
        keys = self._keys
        while len(keys) <= blocks:
            block = tokens[(len(keys) - 1) * BLOCK_TOKENS : len(keys) * BLOCK_TOKENS]
            keys.append(hashlib.sha256(keys[-1] + block.tobytes()).digest())
        return keys[blocks]
