"""Writes rows as the device reads them. It is compiled, since a step has three such batches."""

from depthbatch.engine.runner.rules.jit import Int32Grid, Int64Grid, Int64s
from depthbatch.engine.runner.rules.state import Rows


def find_runs(rows: Rows, by_loop: bool, runs: Int64Grid) -> tuple[int, int]:
    """List runs of one seat as [first row | length, run]. Returns their number, and the longest."""
    count = longest = 0
    for index, row in enumerate(rows):
        last = rows[max(0, index - 1)]
        if not index or row.seat != last.seat or (by_loop and row.loops != last.loops):
            runs[0, count], runs[1, count] = index, 0
            count += 1
        runs[1, count - 1] += 1
        longest = max(longest, runs[1, count - 1])
    return count, longest


def describe(
    rows: Rows, long_context: Int64s, loops: int, in_core: bool, words: Int64s, records: Int32Grid
) -> None:
    """`words` say where each value goes. They are passed, so the cached code can't outlive them."""
    for index, row in enumerate(rows):
        line = row.loops if in_core else 0
        source, target = row.source * loops + line, row.target * loops + line
        values = (
            row.seat, row.position, row.hidden, row.loops, row.depth, source, target,
            row.least_loop, long_context[row.seat],
        )  # fmt: skip
        for column, value in enumerate(values):
            records[index, words[column]] = value
