"""What a model's stages weigh, and what they have done."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from depthbatch.backends.interface import Experts, Matrix, Value


@dataclass
class StageMeter:
    """What a stage has done so far."""

    weight_bytes: int  # read at each pass
    bytes_an_expert: int = 0
    passes: int = 0
    rows: int = 0
    seconds: float = 0.0
    expert_bytes: int = 0


def weigh(definition: Callable[..., Sequence[Value]], inputs: int) -> tuple[int, int]:
    """The bytes of weights that a stage reads at each pass, and for each expert that it takes."""
    scale = _Scale()
    definition(scale, *[None] * inputs)
    return scale.bytes, sum(scale.expert_bytes) // max(1, len(scale.expert_bytes))


class _Scale:
    """`Ops` that only weigh the matrices that a stage multiplies by."""

    def __init__(self) -> None:
        self.bytes = 0
        self.expert_bytes: list[int] = []

    def linear(self, x: Value, matrix: Matrix, add: Value | None = None) -> None:
        self.bytes += matrix.nbytes

    def experts(self, x: Value, logits: Value, experts: Experts, add: Value | None = None) -> None:
        self.expert_bytes.append(experts.gate_up.nbytes + experts.down.nbytes)

    def __getattr__(self, other_operation: str) -> Callable[..., Any]:
        return lambda *arguments, **keywords: None
