"""When `auto` drafts, on the fake model. Drafts hold for odd seeds, and not for even ones."""

import pytest

from tests.scheduler.fakes import Rig, layout


def seconds_and_drafts(mode, decodes, seed, loops, outer_cost):
    shape = layout(seats=32, rows=256, max_length=400, loops=loops, cache_tokens=20_000)
    rig = Rig(shape, outer_cost=outer_cost, row_cost=0.25, speculation=mode)
    for index in range(decodes):
        rig.submit([index], 300 if decodes == 1 else 40, seed=seed)
    rig.drain()
    return rig.clock(), sum(end.timings.drafts.made for end in rig.finished.values())


@pytest.mark.parametrize(("loops", "gain"), [(4, 1.4), (1, 1.15)])
def test_it_speeds_up_a_lone_stream_and_is_gone_in_a_full_batch(loops, gain):
    off, auto = (seconds_and_drafts(mode, 1, 1, loops, 0.08)[0] for mode in ("off", "auto"))
    assert off / auto > gain
    assert seconds_and_drafts("auto", 32, 1, loops, 0.08)[1] == 0


def test_it_gives_up_on_drafts_that_do_not_hold():
    off, auto, on = (seconds_and_drafts(mode, 1, 0, 4, 0.4)[0] for mode in ("off", "auto", "on"))
    assert auto < 1.03 * off < 0.9 * on
