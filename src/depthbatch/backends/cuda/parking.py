"""Where rows keep their values between two groups of layers.

A value is kept as it is: in its own type, and with what was put off still put off. So the next
group launches the very kernels that a whole stage does. Another variant of a kernel might sum in
another order.
"""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

from torch import Tensor

from depthbatch.backends.cuda.backend import Later
from depthbatch.backends.interface import Value


class Parking:
    def __init__(self, hidden_states: int) -> None:
        self._hidden_states = hidden_states
        # A row waits before one group at a time, so all groups use the same pools. Each is made
        # at its first use, which on a GPU is the run before the capture.
        self.pools: dict[Hashable, Tensor] = {}
        self._values: dict[int, list[Value]] = {}  # by group, with pools in place of their tensors

    def put(self, group: int, hidden: Tensor, values: Sequence[Value]) -> None:
        taken: Counter[Hashable] = Counter()

        def keep(x: Tensor) -> Tensor:
            kind = x.shape[1:], x.dtype
            taken[kind] += 1
            if (key := (kind, taken[kind])) not in self.pools:
                self.pools[key] = x.new_zeros(self._hidden_states, *x.shape[1:])
            return self.pools[key].index_copy_(0, hidden, x)

        self._values[group] = _with_tensors(values, keep)

    def take(self, group: int, hidden: Tensor) -> list[Value]:
        return _with_tensors(self._values[group], lambda pool: pool.index_select(0, hidden))


def _with_tensors(values: Sequence[Value], change: Callable[[Tensor], Tensor]) -> list[Value]:
    """Copies with each tensor changed. What the values share, their copies share too."""
    copies: dict[int, Value] = {id(None): None}
    return [_copy(value, change, copies) for value in values]


# Not a closure: a recursive one is a cycle, which would hold its tensors through a whole capture.
def _copy(value: Value, change: Callable[[Tensor], Tensor], copies: dict[int, Value]) -> Value:
    if id(value) in copies:
        return copies[id(value)]
    if isinstance(value, Later):
        parts = value.result, value.add, value.operand
        result, add, operand = (_copy(part, change, copies) for part in parts)
        # Once it is worked out, it needs no `x`.
        x = _copy(value.x, change, copies) if result is None else result
        copies[id(value)] = replace(value, x=x, add=add, result=result, operand=operand)
    else:
        copies[id(value)] = change(value)
    return copies[id(value)]
