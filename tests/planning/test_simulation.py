"""The simulation's shortcuts, held to the real runner taking one step at a time."""

import dataclasses
import json
from collections import defaultdict

import numpy as np
import pytest

from depthbatch.bench.schedule import Schedule
from depthbatch.core.protocol import ExitRule
from depthbatch.core.sampling import Samples, SamplingTable
from depthbatch.core.workloads import BUILT_IN, Workload
from depthbatch.engine.engine import Engine
from depthbatch.engine.runner.host import HostRunner
from depthbatch.engine.scheduler.cost import StepCosts
from depthbatch.engine.scheduler.scheduler import Scheduler
from depthbatch.planning.costs import CODA, CORE, HEAD, PRELUDE
from depthbatch.planning.outcomes import Outcomes
from depthbatch.planning.planner import POLICIES
from depthbatch.planning.repeats import RepeatingScheduler
from depthbatch.planning.requests import RequestMaker
from depthbatch.planning.simulation import Simulation
from tests.planning.helpers import CORE_SECONDS, HEAD_SECONDS, machine, study, traffic

LENGTHS = {"input_tokens": "5-150", "output_tokens": "1-30"}


class CostedStages:
    """Stages for the real runner that only move a clock, and exit where they are told."""

    def __init__(self, machine, depths):
        self.now, self._costs, self._depths, self._seated = 0.0, machine.costs, depths, {}
        self._shares = np.diff(machine.layout.sublayer_bounds)
        self.parts = self.stops = self.preemptions = 0
        self.table = np.zeros(machine.layout.table_shape, np.int32)
        self.sampling = SamplingTable(machine.layout.seats, machine.layout.max_length, 4096)

    def seat(self, seat, request):
        self._seated[seat] = [request.depth] * (len(request.prompt) - 1) + self._depths[request.id]

    def _spend(self, stage, rows, share=1):
        self.now += share * self._costs.by_rows[stage, len(rows)]
        self.now += share * self._costs.decode_context[stage] * rows.positions.sum()

    def prelude(self, rows):
        self._spend(PRELUDE, rows)

    def core(self, rows):
        self._spend(CORE, rows)
        return self._exits(rows)

    def sublayers(self, rows, first, end, should_stop):
        self.parts += end - first < len(self._shares)
        for reached in range(first + 1, end + 1):
            self._spend(CORE, rows, self._shares[reached - 1])
            if reached < end and should_stop and should_stop():
                self.stops += 1
                break
        return reached, self._exits(rows)

    def _exits(self, rows):
        places = zip(rows.seats, rows.positions, strict=True)
        return rows.loops + 1 >= [self._seated[seat][position] for seat, position in places]

    def coda(self, rows):
        self._spend(CODA, rows)

    def sample(self, rows):
        self._spend(HEAD, rows)
        return Samples.zeros(len(rows))._replace(tokens=np.full(len(rows), 7, np.int32))


def real_times(machine, decodes, depths):
    stages, layout = CostedStages(machine, depths), machine.served_layout
    options = dataclasses.replace(machine.options, speculation="off")
    scheduler = Scheduler(layout, options, lambda: stages.now, machine.info.workloads)
    engine = Engine(scheduler, HostRunner(layout, stages, lambda: stages.now))
    maker = RequestMaker(machine.checkpoint, machine.info)
    schedule = Schedule(decodes, 0, {}, maker, prepare_ahead=False)
    records = {}

    def listen():
        for record, request in schedule.take_due(stages.now):
            records[request.id] = record
            engine.submit(request, record.scheduled)

    engine.listen = listen
    while not schedule.done:
        listen()
        output = engine.step()
        for request_id in output.request_ids:
            records[request_id].arrivals.append(stages.now)
        for finished in output.finished:
            schedule.finish(records[finished.id], stages.now, "ok")
            stages.preemptions += finished.timings.preemptions
        if not (scheduler.running or schedule.done) and (scheduler.wake_at or not engine.busy):
            stages.now = max(stages.now, min(schedule.next_due, scheduler.wake_at or np.inf))
    return [list(record.arrivals) for record in schedule.records], stages


@pytest.fixture
def fixed_costs(monkeypatch):
    """A plan that repeats is learned from once, so costs that are learned would drift apart."""
    for method in ("observe", "observe_host"):
        monkeypatch.setattr(StepCosts, method, lambda *_: None)


@pytest.fixture
def simulate(monkeypatch):
    """Gives each request's token times, its depths, and the number of plans."""

    def run(machine, decodes, repeats=True):
        depths, plans = defaultdict(list), []

        def take_output(scheduler):
            plans.append(output := Scheduler.take_output(scheduler))
            for request_id, depth in zip(output.request_ids, output.depths, strict=True):
                depths[request_id].append(depth)
            return output

        monkeypatch.setattr(RepeatingScheduler, "take_output", take_output)
        records = Simulation(machine, decodes, repeats).run()
        return [list(record.arrivals) for record in records], depths, len(plans)

    return run


def assert_same(times, expected):
    assert list(map(len, times)) == list(map(len, expected))
    np.testing.assert_allclose(np.concatenate(times), np.concatenate(expected), rtol=1e-9)


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("loops", [1, 3])
def test_every_token_comes_when_the_real_runner_would_make_it(simulate, fixed_costs, policy, loops):
    server = machine(loops, policy=policy)
    decodes = [traffic(rate=3 / loops, requests=25, arrival="gamma:2", **LENGTHS)]
    times, depths, plans = simulate(server, decodes)
    assert_same(times, real_times(server, decodes, depths)[0])
    assert plans < 8 * len(times)


@pytest.mark.parametrize("policy", ["continuous", "depth"])
def test_so_do_early_exits_outer_layers_and_preemptions(simulate, policy):
    server = machine(4, 1, cache=170, policy=policy, replay_depths=(1, 2, 4), prefix_caching=False)
    decodes = [traffic(rate=2, requests=20, input_tokens="5-40", output_tokens="20-70")]
    stepwise, depths, _ = simulate(server, decodes, repeats=False)
    expected, stages = real_times(server, decodes, depths)
    assert stages.preemptions
    assert {depth for own in depths.values() for depth in own} == {1, 2, 4}
    assert_same(stepwise, expected)
    # The coda's rule is learned from fewer reports, so it may differ now and then.
    ends = [np.mean([own[-1] for own in run]) for run in (simulate(server, decodes)[0], expected)]
    assert ends[0] == pytest.approx(ends[1], rel=0.03)


@pytest.mark.parametrize(
    ("loops", "layout", "targets"),
    [
        (1, {}, {}),
        (1, {"expert_share": 0.1}, {"target_ttft_ms": 400, "target_gap_ms": 30}),
        (4, {}, {"target_gap_ms": 150}),
        (4, {"keeps_last_loop": True}, {}),
    ],
)
def test_so_do_parked_rows_and_mixed_depths(simulate, loops, layout, targets):
    workloads = BUILT_IN | {"interactive": Workload(window_ms=20, **targets)}
    server = machine(loops, int(loops > 1), workloads=workloads, prefix_caching=False)
    server = dataclasses.replace(server, layout=dataclasses.replace(server.layout, **layout))
    pace = {"rate": 0.6 / loops, "requests": 10, **LENGTHS}
    decodes = [
        traffic(name="quick", body={"depth": 1}, **pace),
        traffic(name="deep", **pace),
        traffic(name="bulk", workload="background", **pace | {"input_tokens": "300"}),
    ]
    stepwise, depths, steps = simulate(server, decodes, repeats=False)
    expected, stages = real_times(server, decodes, depths)
    assert stages.stops and stages.parts
    assert_same(stepwise, expected)
    repeated, _, plans = simulate(server, decodes)
    assert plans < steps
    lengths = [np.mean([own[-1] - own[0] for own in run]) for run in (repeated, expected)]
    assert lengths[0] == pytest.approx(lengths[1], rel=0.05)


def test_a_traces_shared_prefixes_are_reused(simulate, tmp_path):
    line = {"input_length": 600, "output_length": 2}
    rows = [line | {"timestamp": 9000 * n, "hash_ids": [7, n]} for n in range(2)]
    (tmp_path / "trace").write_text(json.dumps(rows))
    records = Simulation(machine(), [traffic(dataset=tmp_path / "trace")]).run()
    assert [record.cached_tokens for record in records] == [0, 512]


def test_rationed_steps_are_repeated_with_little_error(simulate):
    server = machine(max_num_seqs=16)
    chat = traffic(name="chat", rate=1, requests=30, **LENGTHS)
    filler = {"concurrency": 12, "until_others_end": True, "input_tokens": "200"}
    bulk = traffic(name="bulk", workload="background", **filler)

    def figures(repeats):
        records = Simulation(server, [chat, bulk], repeats).run()
        waits = [r.ended - r.scheduled for r in records if r.stream == "chat"]
        return np.mean(waits), sum(r.tokens for r in records if r.stream == "bulk")

    assert figures(True) == pytest.approx(figures(False), rel=0.05)


@pytest.mark.parametrize(("loops", "outer"), [(1, 0), (3, 1)])
def test_a_lone_request_has_no_added_latency(loops, outer):
    lone = traffic(rate=0.01, arrival="gamma:0", requests=10, **LENGTHS)
    own = study(machine(loops, outer), lone)
    server = own.machine
    simulation = Simulation(server, [lone])
    for record in simulation.run():
        alone = server.costs.alone(0, record.input_tokens, record.tokens, loops, loops)
        assert record.ended - record.scheduled == pytest.approx(alone)


def test_one_at_a_time_waits_as_queueing_theory_says():
    service = 5 * (CORE_SECONDS + HEAD_SECONDS)
    stream = traffic(rate=0.5 / service, requests=2000, input_tokens="1", output_tokens="5")
    own = study(machine(policy="none", context_cost=0), stream, sample=2000)
    figures = Outcomes.simulate(own.machine, own.demand, own.sample).figures(own.demand, 0.9)
    # At a load of a half, the mean wait of an M/D/1 queue is half a service.
    assert figures["added_ms"]["mean"] == pytest.approx(1000 * service / 2, rel=0.1)
    assert figures["busy_s"] / figures["duration_s"] == pytest.approx(0.5, rel=0.01)


@pytest.mark.parametrize(
    ("limit", "served", "error"),
    [({"max_queue": 3}, 5, "the queue is full"), ({"queue_timeout_ms": 50}, 2, "timed out")],
)
def test_queue_limits_refuse_as_the_server_does(limit, served, error):
    server = machine(max_num_seqs=2, workloads={"interactive": Workload(**limit)})
    records = Simulation(server, [traffic(burst=9, input_tokens="4")]).run()
    assert [record.status for record in records] == ["ok"] * served + ["refused"] * (9 - served)
    assert error in records[-1].error


def test_overload_draws_the_exits_of_the_threshold_that_it_set():
    workload = Workload(overload_queue_ms=100, overload_exit_threshold=0.2, max_batch_size=1)
    exits = {(4, ExitRule("gate-cdf", t, 1)): np.array([d]) for t, d in [(1, 4), (0.2, 1)]}
    server = dataclasses.replace(machine(4, workloads={"interactive": workload}), exits=exits)
    simulation = Simulation(server, [traffic(burst=3, input_tokens="4", output_tokens="30")])
    depths = [simulation.served[record].mean_depth for record in simulation.run()]
    assert depths == [4, 1.1, 1.1]
