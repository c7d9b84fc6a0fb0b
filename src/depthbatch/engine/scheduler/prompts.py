"""How prompts share the rows that a step has for them."""

from collections.abc import Collection

import numpy as np

from depthbatch.engine.scheduler.sequence import Sequence

_WORTH_SHARING = 128  # tokens


def share_rows(
    seqs: list[Sequence], rows: int, timely: Collection[Sequence] = ()
) -> dict[Sequence, int]:
    """Shortest first, so that none waits behind a long one; but the oldest may always take half.

    Those that can still meet a deadline go before them, in the order given. Of the others, only the
    oldest then runs, with an eighth. Those that a window gathered start together.
    """
    shares = dict.fromkeys(_gathered(seqs)[:rows], 1)
    rows -= len(shares)
    others = [seq for seq in seqs if seq not in timely]
    oldest = sorted(others, key=lambda seq: (seq.timeline.arrived, seq.request.id))[:1]
    turns = [(seq, -(-rows // (8 if timely else 2))) for seq in oldest]
    turns += [(seq, rows) for seq in timely]
    if not timely:
        turns += [(seq, rows) for seq in sorted(others, key=lambda seq: seq.unplanned)]
    for seq, most in turns:
        if rows <= 0:
            break
        extra = min(seq.longest_chunk - shares.get(seq, 0), most, rows)
        shares[seq] = shares.get(seq, 0) + extra
        rows -= extra
    return shares


def _gathered(seqs: list[Sequence]) -> list[Sequence]:
    """Of those that begin with the same long text, one starts and the others then reuse it."""
    started = [seq for seq in seqs if seq.joined]
    known = len(started)
    for seq in seqs:
        if seq.starts_at_once:
            part = slice(seq.cursor, seq.cursor + _WORTH_SHARING)
            if seq.unplanned <= _WORTH_SHARING or not any(
                np.array_equal(seq.tokens[part], other.tokens[part]) for other in started
            ):
                started.append(seq)
    return started[known:]
