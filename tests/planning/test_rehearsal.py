from dataclasses import replace

import numpy as np
import pytest

from depthbatch.core.errors import EngineError
from depthbatch.planning import rehearsal
from depthbatch.planning.simulation import Simulation
from tests.planning.helpers import machine


def fitted(monkeypatch, probed, true_costs):
    def send(server, traffic):
        records = Simulation(server, traffic).run()
        for record in records:
            seen = 1000 * (record.ended - record.scheduled - true_costs.transit)
            parts = "window_ms", "queue_ms", "prefill_ms", "decode_ms"
            record.timings = dict.fromkeys(parts, seen / 4)
        return records

    monkeypatch.setattr(rehearsal, "send", send)
    return rehearsal.rehearse(probed, replace(probed, costs=true_costs), seconds=0)


@pytest.mark.parametrize(("loops", "outer"), [(1, 0), (3, 1)])
def test_what_a_server_adds_to_the_stages_is_found(monkeypatch, loops, outer):
    probed = machine(loops, outer)
    true = probed.costs.served(1.2, 0.003, 0.0005)._replace(transit=0.004)
    assert true.by_rows[-1, 10] == pytest.approx(1.2 * probed.costs.by_rows[-1, 10])
    for found, expected in zip(fitted(monkeypatch, probed, true), true, strict=True):
        np.testing.assert_allclose(found, expected, rtol=0.01)


def test_noise_never_makes_a_cost_negative(monkeypatch):
    probed = machine()
    costs = fitted(monkeypatch, probed, probed.costs.served(1, -0.004, -0.0001))
    assert costs.host == 0
    assert costs.by_rows[[1, 3], 1:].min() > 0


def test_a_server_that_does_not_start_gives_its_reason(tmp_path):
    with (
        pytest.raises(EngineError, match=r"did not start: .*config\.json"),
        rehearsal.serving(str(tmp_path), machine()),
    ):
        pass
