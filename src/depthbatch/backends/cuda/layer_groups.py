"""A stage cut into groups of layers, each of which can be a graph.

The stage's calls of `Ops` are recorded once, and a group replays its part of them. So no model has
to say where its layers end.
"""

import inspect
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from depthbatch.backends import interface, sublayers
from depthbatch.backends.interface import ScoreBias, Value


class _Name:
    """Stands for a value in the record."""


class _Call(NamedTuple):
    operation: str
    arguments: dict[str, Any]
    result: _Name

    @property
    def names(self) -> list[_Name]:
        found = [self.result]
        for argument in self.arguments.values():
            _substitute(argument, found.append)
        return found

    @property
    def weight_bytes(self) -> int:
        """That a row reads."""
        if experts := self.arguments.get("experts"):
            return int(experts.top_k * (experts.gate_up.nbytes + experts.down.nbytes))
        return int(self.arguments["matrix"].nbytes) if self.operation == "linear" else 0


class _Recorder:
    """`Ops` that only note their calls."""

    def __init__(self) -> None:
        self.calls: list[_Call] = []

    def __getattr__(self, operation: str) -> Callable[..., _Name]:
        signature = inspect.signature(getattr(interface.Ops, operation))

        def record(*arguments: Any, **keywords: Any) -> _Name:
            _, *given = signature.bind(self, *arguments, **keywords).arguments.items()
            # Copied, since a model may go on to change a list that it has passed.
            copied = {key: _substitute(value, lambda name: name) for key, value in given}
            self.calls.append(_Call(operation, copied, _Name()))
            return self.calls[-1].result

        return record


class LayerGroups:
    def __init__(self, stage: Callable[..., Sequence[Value]], inputs: int, most: int) -> None:
        """At most `most` groups of whole sublayers, with about equal shares of the weights."""
        recorder, given = _Recorder(), [_Name() for _ in range(inputs)]
        results, calls = list(stage(recorder, *given)), recorder.calls
        cuts, shares = sublayers.cut(
            [call.operation in ("attention", "delta_rule") for call in calls],
            [call.arguments.get("add") is not None for call in calls],
            {index: call.weight_bytes for index, call in enumerate(calls)},
        )
        nearest = {
            min(range(len(cuts)), key=lambda index: abs(shares[index] - group / most))
            for group in range(most + 1)
        }
        self.bounds = tuple(shares[index] for index in sorted(nearest))
        cuts = [cuts[index] for index in sorted(nearest)]

        uses = [call.names for call in calls]
        self._carried = [given, *sublayers.live(uses, cuts[1:-1], given, results), results]
        self._groups = [calls[first:end] for first, end in itertools.pairwise(cuts)]

    def __len__(self) -> int:
        return len(self._groups)

    def run(self, group: int, ops: interface.Ops, carried: Sequence[Value]) -> list[Value]:
        """From what the group before gave, or the stage's inputs, to what the next one takes."""
        calls, wanted = self._groups[group], self._carried[group + 1]
        values = dict(zip(self._carried[group], carried, strict=True))
        last_use = {name: call for call in calls for name in call.names if name not in wanted}
        for call in calls:
            arguments = {k: _substitute(v, values.__getitem__) for k, v in call.arguments.items()}
            values[call.result] = getattr(ops, call.operation)(**arguments)
            # Let go of dead values, so that their memory is used again.
            values = {name: x for name, x in values.items() if last_use.get(name) is not call}
        return [values[name] for name in wanted]


def _substitute(argument: Any, value_of: Callable[[_Name], Any]) -> Any:
    if isinstance(argument, ScoreBias):
        return ScoreBias(*map(value_of, argument))
    if type(argument) in (list, tuple):  # but not their subclasses, which are matrices or settings
        return [_substitute(each, value_of) for each in argument]
    return value_of(argument) if isinstance(argument, _Name) else argument
