import json
from dataclasses import replace
from pathlib import Path

import pytest

from depthbatch.core.config import Settings
from depthbatch.core.workloads import BUILT_IN, Workload
from depthbatch.observe.record import Record
from depthbatch.planning.config import config_lines
from depthbatch.planning.findings import describe
from depthbatch.planning.fleet import Sizing, deal
from depthbatch.planning.machine import Candidate, Target
from depthbatch.planning.planner import POLICIES, Planner
from depthbatch.planning.report import build_report
from depthbatch.planning.search import Curve
from depthbatch.planning.workers import workers
from tests.planning.helpers import machine, study, traffic
from tests.support import OURO_MINI, run_command

SHORT = {"input_tokens": "8", "output_tokens": "10"}


def planned(server, *streams, windows=(0,), replicas=None):
    own = study(server, *streams, sample=30)
    with workers(own, 1) as run:
        planner = Planner(own, own.demand.arrivals(), windows, run, lambda line: None, replicas)
        planner.plan()
    settings = {"model": "m", "engine": "e", "attainment": 0.9, "price_per_hour": 3.6}
    report = build_report(planner, settings | {"replicas": replicas})
    return planner, report, describe(report, [], [])


def sizing_of(stream):
    own = study(machine(), stream)
    with workers(own, 1) as run:
        return Sizing(own, Candidate("depth"), own.demand.arrivals(), run, lambda line: None)


def run_plan(words, *arguments, exit_code=0):
    return run_command("plan", OURO_MINI, *words.split(), *arguments, exit_code=exit_code)


def test_the_fleet_meets_the_targets_and_its_cost_follows_from_its_size():
    stream = traffic(rate=100, requests=600, slo="ttft=80ms", **SHORT)
    planner, report, findings = planned(machine(), stream, windows=(0, 200))
    capacity = {policy: planner.best_of(policy).capacity for policy in POLICIES}
    assert capacity["depth"] > 2 * max(capacity["none"], capacity["static"], capacity["dynamic"])
    assert planner.winner.candidate.policy == "depth"
    fleet = report["fleet"]
    assert fleet["replicas"] >= 100 / capacity["depth"] > 1
    assert (fleet["ok"], fleet["met"] >= 0.9) == (600, True)
    # A replica costs 0.001 a second, and they make 1,000 tokens a second together.
    assert fleet["cost_per_million"]["output_tokens"] == pytest.approx(fleet["replicas"])
    assert f"need {fleet['replicas']} replicas" in findings.advice[0]
    ttft = {(w["policy"], w["window_ms"]): w["ttft_ms"]["p50"] for w in report["windows"]}
    assert ttft["depth", 200] > ttft["depth", 0] + 50


def test_a_peak_that_the_sample_missed_gets_more_replicas(tmp_path):
    times = [n / 2 for n in range(100)] + [50 + n / 100 for n in range(300)]
    rows = "".join(f"{time},8,10\n" for time in times)
    (tmp_path / "trace.csv").write_text("timestamp,input_tokens,output_tokens\n" + rows)
    sizing = sizing_of(traffic(dataset=tmp_path / "trace.csv", slo="ttft=200ms"))
    fleet = sizing.smallest(1)
    assert fleet.replicas >= 3
    assert fleet.figures["passes"]
    assert not sizing.simulate(fleet.replicas - 1).figures["passes"]


def test_a_large_fleet_is_judged_on_replicas_that_get_a_long_run_of_requests():
    """Each can take about 33 requests a second, and one request each would show no queue."""
    sizing = sizing_of(traffic(rate=40_000, requests=400, slo="ttft=200ms", **SHORT))
    assert not sizing.simulate(500).figures["passes"]
    fleet = sizing.simulate(4000)
    assert (fleet.simulated, fleet.figures["passes"]) == (2, True)
    assert fleet.figures["requests_per_s"] == pytest.approx(2 * 10, rel=0.02)
    assert fleet.hours_per_million_tokens()["output_tokens"] == pytest.approx(1e6 / 100 / 3600)


def test_too_few_replicas_are_said_to_be_so():
    stream = traffic(rate=100, requests=100, slo="ttft=80ms", **SHORT)
    _, report, findings = planned(machine(), stream, replicas=1)
    assert (report["fleet"]["replicas"], report["fleet"]["passes"]) == (1, False)
    assert "On 1 replica" in findings.advice[1]
    assert "Leave out --replicas" in findings.advice[2]


def test_a_gap_limit_becomes_the_schedulers_target():
    lengths = {"input_tokens": "120", "output_tokens": "60"}
    stream = traffic(rate=2, requests=100, slo="ttft=5s,gap=40ms,tpot=45ms", **lengths)
    planner, report, _ = planned(machine(max_num_batched_tokens=128), stream)
    picked = planner.winner.candidate
    assert picked == Candidate("depth", targets=(Target("interactive", 5000, 40),))
    assert {curve["max_num_batched_tokens"] for curve in report["curves"]} == {16, 32, 128}
    lines = config_lines(planner.study.configured(picked), ["interactive"])
    assert {"target_ttft_ms = 5000.0", "target_gap_ms = 40.0"} <= set(lines)


@pytest.mark.parametrize(("capacity", "wins"), [(1.99, False), (2, True)])
def test_targets_replace_knobs_only_if_they_are_as_good(capacity, wins):
    planner = Planner(study(machine(), traffic(rate=1, **SHORT)), [], (), None, print)
    knobs, told = Candidate("depth", rows=16), Candidate("depth", targets=(Target("a", 1, 1),))
    planner.curves = [
        Curve(candidate, {}, [{"rate": rate, "passes": True}])
        for candidate, rate in [(Candidate("depth"), 1), (knobs, 2), (told, capacity)]
    ]
    assert planner.winner.candidate == (told if wins else knobs)


def test_targets_that_nothing_meets_are_said_to_be_so():
    _, report, findings = planned(machine(), traffic(requests=60, slo="ttft=1ms", **SHORT))
    assert report["fleet"] is None
    assert "nothing that was tried meets the targets" in findings.advice[0]
    assert "ttft 16.0 ms" in findings.advice[1]


def test_dealing_gives_each_request_to_one_replica():
    arrivals = study(machine(), traffic(requests=100)).sample
    parts = deal(arrivals, 3, longest=20)
    assert sorted(arrival for part in parts for arrival in part) == arrivals
    assert max(map(len, parts)) <= 20


@pytest.mark.parametrize(
    "candidate", [Candidate("depth"), Candidate("static", 30), Candidate("dynamic", 0, 16)]
)
def test_the_configuration_reads_back_as_what_was_simulated(candidate, tmp_path):
    own = {"a.b": Workload(priority=3, window_ms=5, adaptive_window=True), "plain": Workload()}
    server = machine(4, workloads=BUILT_IN | own, prefix_caching=False, replay_depths=(1, 2))
    server = server.configured(candidate, ["interactive"])
    (tmp_path / "plan.toml").write_text("\n".join(config_lines(server, ["interactive"])))
    settings = Settings.gather(tmp_path / "plan.toml", {})
    assert (settings.engine, settings.file.workloads) == (server.options, server.info.workloads)


def test_the_configuration_keeps_all_that_it_started_from(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BOBS", "b")
    (tmp_path / "secret").write_text("c")
    (tmp_path / "now.toml").write_text(
        'api_key = "a\\u007f"\nport = 1\ncors_origin = ["*"]\nstate_dir = "state"\ndevice = "cpu"\n'
        'max_num_batched_tokens = 512\n[keys.bob]\nsecret_env = "BOBS"\n'
        'workloads = ["background"]\n[keys."c.d"]\nsecret_file = "secret"\n'
    )
    start, server = (
        Settings.gather(Path("now.toml"), {}),
        machine().configured(Candidate("static", None, 256), []),
    )
    (new := tmp_path / "other/plan.toml").parent.mkdir()
    new.write_text("\n".join(config_lines(server, [], start)))
    kept = Settings.gather(new, {})
    assert kept.server == replace(start.server, state_dir=tmp_path / "state")
    assert (kept.engine, kept.file.flags["device"]) == (server.options, "cpu")
    keys = {name: (key.secret, key.workloads) for name, key in kept.file.keys.items()}
    assert keys == {"bob": ("b", ("background",)), "c.d": ("c", ())}
    assert 'secret_env = "BOBS"' in new.read_text() and "secret =" not in new.read_text()


@pytest.mark.parametrize(("continuous", "pick"), [(2, "depth"), (2.1, "depth"), (3, "continuous")])
def test_a_tie_goes_to_depth(continuous, pick):
    planner = Planner(study(machine(), traffic(rate=1, **SHORT)), [], (), None, print)
    planner.curves = [
        Curve(candidate, {}, [{"rate": rate, "passes": True}])
        for candidate, rate in [
            (Candidate("depth"), 1),
            (Candidate("continuous", 20), continuous),
            (Candidate("depth", 20), 2),
        ]
    ]
    assert planner.winner.candidate == Candidate(pick, 20)


def test_the_command_plans_from_a_request_log(tmp_path):
    head = {"id": "x", "status": "ok", "completion_tokens": 6, "total_ms": 1}
    lines = [
        head | {"time": n, "workload": "night" if n % 3 else "interactive", "prompt_tokens": 20}
        for n in range(30)
    ]
    lines.append(lines[0] | {"prompt_tokens": 5000})
    (tmp_path / "requests").mkdir()
    log = b"".join(Record(**line).to_line() for line in lines)
    (tmp_path / "requests/00000001.jsonl").write_bytes(log)
    (tmp_path / "now.toml").write_text(
        "[workloads.night]\npriority = 5\nexit_threshold = 0.2\n[keys.ann]\nsecret = 'sesame'\n"
    )
    files = {kind: tmp_path / f"plan.{kind}" for kind in ("json", "html", "svg", "toml")}
    result = run_plan(
        "--slo ttft=30s --windows 0 --measure-seconds 0 --set max_num_batched_tokens=32 --dataset",
        *(tmp_path, "--config", tmp_path / "now.toml"),
        *(word for kind, path in files.items() for word in (f"--{kind}", path)),
    )
    report = json.loads(files["json"].read_text())
    groups = [(group["workload"], group["ok"]) for group in report["fleet"]["groups"]]
    assert groups == [("interactive", 10), ("night", 20)]
    assert {curve["policy"] for curve in report["curves"]} == set(POLICIES)
    assert 1 < report["exits"][0]["mean_depth"] < 4
    core = report["costs"]["stages"]["core"]["ms_by_rows"]
    assert list(core) == ["1", "4", "16", "32"]
    assert min(core.values()) > 0
    for words in ("A simulation", "do not apply to night", "1 requests are left out", "(picked)"):
        assert words in result.stdout
        assert words in files["html"].read_text()
    assert files["svg"].read_text().count("<polyline") == 18
    written = Settings.gather(files["toml"], {}).file
    assert (written.workloads["night"].exit_threshold, written.keys["ann"].secret) == (
        0.2,
        "sesame",
    )
    assert files.pop("toml").stat().st_mode & 0o777 == 0o600
    assert "sesame" not in result.output + "".join(path.read_text() for path in files.values())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--rate 1,2", "a plan is for one load"),
        ("--burst 4 --requests 4", "need a rate"),
        ("--windows 5,soon", "--windows must be a number, not 'soon'"),
        ("--windows -1", "from 0 to 600,000 ms"),
        ("--attainment 90", "at most 1"),
        ("--set polcy=none", "did you mean policy?"),
        ("--config absent.toml", "absent.toml: cannot be read"),
        ("--workload bulk", "there is no workload 'bulk'; known: interactive, background"),
    ],
)
def test_bad_input_is_refused_by_name(flags, message):
    assert message in run_plan(flags, exit_code=2).stderr
