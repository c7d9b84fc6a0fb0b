"""What a step costs, learned from the steps that have run."""

from bisect import bisect_right
from typing import NamedTuple

import numpy as np

from depthbatch.core.arrays import Floats
from depthbatch.engine.scheduler.means import Mean

_REFIT_STEPS, _REFIT_SECONDS = 128, 1.0  # both must have passed, since a fit takes a millisecond
_MEMORY = 16  # steps of one kind
_GUESS_WEIGHT = 0.03


class Work(NamedTuple):
    decodes: int = 0  # rows that decode, drafts included
    prompt_rows: int = 0
    decode_context: int = 0  # the positions that those rows attend to, in all
    prompt_context: int = 0

    @property
    def rows(self) -> int:
        return self.decodes + self.prompt_rows

    def with_decodes(self, rows: int, context: int) -> "Work":
        return Work(self[0] + rows, self[1], self[2] + context, self[3])

    def with_prompt(self, rows: int, first_position: int) -> "Work":
        context = rows * first_position + rows * (rows + 1) // 2
        return Work(self[0], self[1] + rows, self[2], self[3] + context)


class StepCosts:
    """A sum of terms that are never negative, so more work never looks cheaper.

    Each kind of step keeps its own recent mean, and all kinds are fitted together. So an hour of
    bulk work does not erase what a step of one row costs.
    """

    def __init__(self, expert_share: float = 1.0) -> None:
        self.steps = 0
        self.host_seconds = Mean()  # between steps, which no prediction includes
        self._missed = 1 - expert_share  # the chance that a row leaves a given expert unread
        self._unfitted_steps, self._unfitted_seconds = 0, 0.0
        self._kinds: dict[tuple[int, ...], list[float]] = {}  # count, seconds, then the work
        self._prices = [0.001, 0.0, 0.0002, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0]  # a CPU's shape
        self._prices.append(0.001 * self._missed / expert_share)
        self._guesses = [Work(1), Work(4), Work(16), Work(0, 16), Work(0, 64), Work(0, 256)]
        self._guess_prices = np.array(self._prices)

    def predict(self, work: Work) -> float:
        """`_terms` times the prices, written out for speed."""
        decodes, prompt_rows, decode_context, prompt_context = work
        rows, price = decodes + prompt_rows, self._prices
        seconds = price[0] + price[1] * rows + price[7] * decode_context + price[8] * prompt_context
        if self._missed:
            seconds += price[9] * (self._missed - self._missed ** max(rows, 1))
        if decodes:
            seconds += price[5] + price[6] * decodes
        if rows > 4:
            seconds += price[2] * (rows - 4)
            seconds += price[3] * max(0, rows - 16) + price[4] * max(0, rows - 128)
        return seconds

    def most_prompt_rows(self, work: Work, position: int, rows: int, seconds: float) -> int:
        """How many of `rows` can be added to a step that is to last `seconds` at most."""
        counts = range(1, rows + 1)
        return bisect_right(
            counts, seconds, key=lambda n: self.predict(work.with_prompt(n, position))
        )

    def most_decodes(self, work: Work, contexts: list[int], seconds: float) -> int:
        """The same for decodes, given the running sum of their contexts."""
        counts = range(1, len(contexts) + 1)
        return bisect_right(
            counts, seconds, key=lambda n: self.predict(work.with_decodes(n, contexts[n - 1]))
        )

    def observe(self, work: Work, seconds: float) -> None:
        if seconds <= 0:
            return
        self.steps += 1
        self._unfitted_steps += 1
        self._unfitted_seconds += seconds
        decodes, prompt_rows, decode_context, prompt_context = work
        context = (decode_context + prompt_context) // max(1, work.rows) >> 8
        key = decodes.bit_length(), prompt_rows.bit_length(), context.bit_length()
        if (mean := self._kinds.get(key)) is None:
            self._kinds[key] = [1, seconds, *work]
        else:
            mean[0] += 1
            rate = 1 / min(mean[0], _MEMORY)
            # A step that lost its core to another process says little.
            for index, value in enumerate((min(seconds, 3 * mean[1]), *work), 1):
                mean[index] += rate * (value - mean[index])
        is_due = self._unfitted_steps >= _REFIT_STEPS and self._unfitted_seconds >= _REFIT_SECONDS
        if mean is None or mean[0] in (4, _MEMORY) or is_due:
            self._unfitted_steps, self._unfitted_seconds = 0, 0.0
            self._fit()

    def observe_host(self, seconds: float) -> None:
        """A far longer pause had some other cause, such as a lost core."""
        self.host_seconds.add(min(max(0.0, seconds), 2 * self.predict(Work(1))), 1)

    def _fit(self) -> None:
        """Least squares of relative errors. A faint guess settles what no step has shown yet."""
        kinds = np.array(list(self._kinds.values()))
        terms, guesses = (
            _terms(work, self._missed) for work in (kinds[:, 2:], np.array(self._guesses))
        )
        scale = np.median(kinds[:, 1] / (terms @ self._guess_prices))
        seconds = np.append(kinds[:, 1], guesses @ self._guess_prices * scale)
        weights = np.append(np.sqrt(kinds[:, 0].clip(max=_MEMORY)), [_GUESS_WEIGHT] * len(guesses))
        system = np.vstack([terms, guesses]) * (weights / seconds)[:, None]
        norms = np.linalg.norm(system, axis=0) + 1e-30
        system /= norms
        normal, target = system.T @ system + 1e-9 * np.eye(len(norms)), system.T @ weights
        free = np.ones(len(norms), np.bool_)
        while True:
            prices = np.zeros(len(norms))
            prices[free] = np.linalg.solve(normal[np.ix_(free, free)], target[free])
            if prices.min() >= 0:
                break
            free[prices.argmin()] = False
        self._prices = (prices / norms).tolist()
        self._prices[0] += 1e-9


def _terms(work: Floats, missed: float) -> Floats:
    """Rows are free while memory is the limit, and where that ends depends on the device."""
    decodes, prompt_rows, decode_context, prompt_context = work.T
    rows = decodes + prompt_rows
    knees = [np.maximum(0, rows - knee) for knee in (0, 4, 16, 128)]
    terms = [np.ones_like(rows), *knees, decodes > 0, decodes, decode_context, prompt_context]
    # The share of the experts that rows after the first add to what a step reads.
    return np.stack([*terms, missed - missed ** np.maximum(rows, 1)], axis=1)
