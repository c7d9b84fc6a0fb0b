"""Where a recorded stage may be stopped, and what its rows then have to keep.

It is worked out from the record, so no model has to say where its layers end.
"""

from collections.abc import Hashable, Sequence
from typing import TypeVar

_Value = TypeVar("_Value", bound=Hashable)


def cut(
    attends: Sequence[bool], adds: Sequence[bool], weight_bytes: dict[int, int]
) -> tuple[list[int], tuple[float, ...]]:
    """The bounds of sublayers, as operations and as shares of the weights.

    They are the residual sums on either side of each attention, since few values are in use there.
    The flags say which operations are an attention (or stand in for one), and which such a sum.
    """
    sums = [index + 1 for index, is_sum in enumerate(adds) if is_sum]
    cuts = set()
    for index, is_attention in enumerate(attends):
        if is_attention:
            cuts.update([end for end in sums if end <= index][-1:])
            cuts.update([end for end in sums if end > index][:1])
    total = sum(weight_bytes.values()) or 1
    by_share = {
        sum(size for index, size in weight_bytes.items() if index < end) / total: end
        for end in sorted(cuts)
    }
    by_share |= {0.0: 0, 1.0: len(adds)}
    return sorted(by_share.values()), tuple(sorted(by_share))


def live(
    uses: Sequence[Sequence[_Value]],
    cuts: Sequence[int],
    inputs: Sequence[_Value],
    outputs: Sequence[_Value],
) -> list[list[_Value]]:
    """At each cut, the values that were made before it and are wanted after it."""
    first = {value: index for index in reversed(range(len(uses))) for value in uses[index]}
    last = {value: index for index, used in enumerate(uses) for value in used}
    first |= dict.fromkeys(inputs, -1)
    last |= dict.fromkeys(outputs, len(uses))
    return [[value for value in last if first[value] < cut <= last[value]] for cut in cuts]
