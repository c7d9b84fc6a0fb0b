"""Draws docs/mixed-depths.svg from a real run at Dory-4B's shape, with random weights.

Usage: draw_mixed_depths.py FOLDER, which keeps the weights as for mixed_depths.py.
"""

import sys

from draw_depth_batching import CELL, LEFT, ROOT
from mixed_depths import DEPTHS, STREAMS
from random_dory import random_dory

from depthbatch import LLM, SamplingParams

TOKENS, STEPS, TOP = 6, 48, 34
COLOURS = dict(zip(DEPTHS, ("#fde725", "#35b779", "#3b528b"), strict=True))


def record(model):
    """Each step, as the request's depth and the loop that ran at each seat."""
    llm = LLM(model, max_num_seqs=STREAMS, kv_cache_tokens=1024, speculation="off")
    stages, steps = llm._loaded.stages, []

    def watched(run):
        def call(rows, *others):
            loops = zip(rows.depths.tolist(), rows.loops.tolist(), strict=True)
            steps.append(dict(zip(rows.seats.tolist(), loops, strict=True)))
            return run(rows, *others)

        return call

    stages.core, stages.sublayers = watched(stages.core), watched(stages.sublayers)
    depths = DEPTHS * (STREAMS + 4)
    params = [SamplingParams(max_tokens=TOKENS, depth=each, ignore_eos=True) for each in depths]
    llm.generate([[token] for token in range(len(depths))], params, progress=False)
    return steps[:STEPS]


def cell(x, y, depth, label=""):
    square = f'<rect x="{x}" y="{y}" width="{CELL - 1}" height="{CELL - 1}" rx="2"'
    ink = "#fff" if depth == DEPTHS[-1] else "#000"
    place = f'x="{x + 7.5}" y="{y + 11}" text-anchor="middle" font-size="10" fill="{ink}"'
    return f'{square} fill="{COLOURS.get(depth, "#eee")}"/><text {place}>{label}</text>'


def main(folder):
    parts, steps = [], record(random_dory(folder))
    for index, depth in enumerate((*DEPTHS, None)):
        x, name = LEFT + 150 * index, f"request at depth {depth}" if depth else "waits for the coda"
        parts += [cell(x, 9, depth), f'<text x="{x + 20}" y="21">{name}</text>']
    for column, rows in enumerate(steps):
        for seat in range(STREAMS):
            depth, loop = rows.get(seat, (None, None))
            parts.append(
                cell(LEFT + column * CELL, TOP + seat * CELL, depth, loop + 1 if depth else "")
            )
    bottom = TOP + STREAMS * CELL
    key = "Time across, seats down. A number is a loop, and repeats if that ran in parts."
    parts.append(f'<text x="{LEFT}" y="{bottom + 16}" fill="#555">{key}</text>')
    size = f"{2 * LEFT + STEPS * CELL} {bottom + 26}"
    (ROOT / "docs/mixed-depths.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {size}"'
        ' font-family="sans-serif" font-size="13"><rect width="100%" height="100%" fill="#fff"/>\n'
        + "".join(parts)
        + "\n</svg>\n"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
