"""Where a recorded stage may be stopped, and what its rows then have to keep.

It is worked out from the record, so no model has to say where its layers end.
"""

from collections.abc import Hashable, Sequence
from typing import Any, TypeVar

from depthbatch.backends.cpu import program

_Operation = dict[str, Any]
_Value = TypeVar("_Value", bound=Hashable)


def cut(
    operations: Sequence[_Operation], weight_bytes: dict[int, int]
) -> tuple[list[int], tuple[float, ...]]:
    """The bounds of sublayers, as operations and as shares of the weights.

    They are the residual sums on either side of each attention, since few values are in use there.
    """
    sums = [index + 1 for index, operation in enumerate(operations) if "add" in operation]
    cuts = set()
    for index, operation in enumerate(operations):
        if operation["kind"] in (program.ATTENTION, program.DELTA, program.PACKED_ATTENTION):
            cuts.update([end for end in sums if end <= index][-1:])
            cuts.update([end for end in sums if end > index][:1])
    total = sum(weight_bytes.values()) or 1
    by_share = {
        sum(size for index, size in weight_bytes.items() if index < end) / total: end
        for end in sorted(cuts)
    }
    by_share |= {0.0: 0, 1.0: len(operations)}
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


def standing_alone(operations: Sequence[_Operation]) -> list[_Operation]:
    """A whole stage groups its rows for attention once. A sublayer may have other rows."""
    attention = [each for each in operations if each["kind"] == program.ATTENTION]
    return [each | {"kind": program.GROUPING} for each in attention[:1]] + [*operations]
