"""A back end that quantizes each matrix on its way to another."""

from dataclasses import dataclass
from typing import Any

from depthbatch.backends.interface import Backend, Gain, Matrix
from depthbatch.weights.quantizing import to_few_bits, to_fp8_rows
from depthbatch.weights.weight import Weight

_VOCABULARY_BITS = 6  # the embedding and the head suffer most from rounding


@dataclass(frozen=True)
class QuantizingBackend:
    inner: Backend
    kind: str  # int4 or fp8
    vocabulary: int

    def matrix(
        self, weight: Weight, bias: Weight | None = None, gain: Gain = None, precise: bool = False
    ) -> Matrix:
        stays = precise or weight.shape[0] == 1  # such as an exit gate
        return self.inner.matrix(weight if stays else self._rounded(weight), bias, gain, precise)

    def gated_matrix(self, gate: Weight, up: Weight, *others: Any) -> Matrix:
        return self.inner.gated_matrix(self._rounded(gate), self._rounded(up), *others)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.inner, name)

    def _rounded(self, weight: Weight) -> Weight:
        if self.kind == "fp8":
            return to_fp8_rows(weight)
        return to_few_bits(weight, _VOCABULARY_BITS if weight.shape[0] == self.vocabulary else 4)
