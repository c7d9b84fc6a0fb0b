"""Draws docs/depth-batching.svg from real runs at Ouro-1.4B's shape, with replayed exits."""

from pathlib import Path

from depthbatch import LLM, SamplingParams

ROOT = Path(__file__).parents[1]
SHAPE = ROOT / "benchmarks/shapes/ouro-1.4b.json"
PLACES, TOKENS = 6, 14
CELL, LEFT, PANEL = 16, 16, 144
COLOURS = ["#fde725", "#5ec962", "#21918c", "#3b528b"]  # by loop


def record(policy):
    """Each core step after the prompts', as the loop that ran at each place."""
    llm = LLM(
        SHAPE, random_weights=True, replay_depths=[1, 2, 3, 4], policy=policy, speculation="off"
    )
    stages, steps = llm._loaded.stages, []
    core = stages.core

    def watched(rows):
        steps.append(dict(zip(rows.seats.tolist(), rows.loops.tolist(), strict=True)))
        return core(rows)

    stages.core = watched
    params = SamplingParams(max_tokens=1 + TOKENS, temperature=0)
    results = llm.generate([[place] for place in range(PLACES)], params, progress=False)
    return steps[len(COLOURS) :], [result.outputs[0].token_ids for result in results]


def cell(x, y, loop):
    square = f'<rect x="{x}" y="{y}" width="{CELL - 1}" height="{CELL - 1}" rx="2" fill='
    if loop is None:
        return square + '"#eee"/>'
    ink = "#000" if loop < 2 else "#fff"
    place = f'x="{x + 7.5}" y="{y + 11}" text-anchor="middle" font-size="10" fill="{ink}"'
    return f'{square}"{COLOURS[loop]}"/><text {place}>{loop + 1}</text>'


def main():
    runs = {policy: record(policy) for policy in ("continuous", "depth")}
    if runs["continuous"][1] != runs["depth"][1]:
        raise RuntimeError("the policies gave different tokens")
    parts = []
    for index, (policy, (steps, _)) in enumerate(runs.items()):
        top = 36 + index * PANEL
        title = f'<tspan font-weight="bold">{policy}</tspan>: {len(steps)} steps'
        parts.append(f'<text x="{LEFT}" y="{top - 10}">{title}</text>')
        parts += [
            cell(LEFT + column * CELL, top + place * CELL, loops.get(place))
            for column, loops in enumerate(steps)
            for place in range(PLACES)
        ]
    key = "Steps across, places down. A number is the loop that ran; grey is an idle place."
    parts.append(f'<text x="{LEFT}" y="{2 * PANEL + 14}" fill="#555">{key}</text>')
    width = 2 * LEFT + CELL * max(len(steps) for steps, _ in runs.values())
    (ROOT / "docs/depth-batching.svg").write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {2 * PANEL + 28}"'
        ' font-family="sans-serif" font-size="14"><rect width="100%" height="100%" fill="#fff"/>\n'
        + "".join(parts)
        + "\n</svg>\n"
    )


if __name__ == "__main__":
    main()
