"""When `auto` drafts, on the fake model. Drafts hold for odd seeds, and not for even ones."""

import pytest

from tests.scheduler.fakes import Rig, layout


def seconds(mode, streams, seed, loops, outer_cost):
    shape = layout(seats=16, rows=256, max_length=900, loops=loops, cache_tokens=20_000)
    rig = Rig(shape, outer_cost=outer_cost, row_cost=0.1, speculation=mode)
    for index in range(streams):
        rig.submit([index], 800 if streams == 1 else 400, seed=seed)
    rig.drain()
    return rig.clock()


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    ("loops", "streams", "outer_cost"),
    [(1, 1, 0.1), (1, 4, 0.1), (1, 16, 0.1), (4, 1, 0.1), (4, 1, 1.5), (4, 4, 0.1)],
)
def test_auto_keeps_up_with_the_better_of_on_and_off(loops, streams, outer_cost, seed):
    off, auto, on = (
        seconds(mode, streams, seed, loops, outer_cost) for mode in ("off", "auto", "on")
    )
    assert auto < 1.03 * min(off, on)
