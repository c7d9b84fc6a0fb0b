"""A mean that slowly forgets."""


class Mean:
    def __init__(self, decay: float = 0.98) -> None:
        self._decay = decay
        self._total = self._count = 0.0

    def add(self, total: float, count: float) -> None:
        self._total = self._total * self._decay + total
        self._count = self._count * self._decay + count

    def fade(self, share: float) -> None:
        """Make what has been added so far count for less."""
        self._total, self._count = self._total * share, self._count * share

    @property
    def value(self) -> float:
        """0 until something is added."""
        return self._total / self._count if self._count else 0.0
