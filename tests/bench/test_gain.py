import pytest

from depthbatch.bench.gain import possible_gain


def stages(depth, outer, tokens=400):
    """Four streams in step, where a loop takes a second."""
    passes = tokens / 4
    return {
        "prelude": {"rows": tokens, "passes": passes, "seconds": passes * outer / 4},
        "core": {"rows": tokens * depth, "passes": passes * depth, "seconds": passes * depth},
        "head": {"rows": tokens, "passes": passes, "seconds": passes * outer * 3 / 4},
    }


@pytest.mark.parametrize(
    ("full", "depth", "outer", "bound", "attainable"),
    [
        (4, 2.5, 0.08, 4.08 / 2.58, 4.08 / (2.5 * 1.08)),
        (32, 16, 1.2, 33.2 / 17.2, 33.2 / (18.5 * 1.2)),  # the coda every 6 steps
    ],
)
def test_bound_and_attainable(full, depth, outer, bound, attainable):
    gain = possible_gain(stages(full, outer), stages(depth, 99))
    assert (gain["bound"], gain["attainable"]) == pytest.approx((bound, attainable))


def test_nothing_is_claimed_without_exits_or_without_decoding():
    assert possible_gain(stages(4, 1), stages(4, 1)) is None
    assert possible_gain(stages(4, 1), stages(2, 1, tokens=0)) is None
