import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from depthbatch import SamplingParams
from depthbatch.bench import inprocess, limit
from depthbatch.core import host
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.config import ConfigFile
from depthbatch.core.options import EngineOptions
from depthbatch.core.requests import make_request

MINI = Path(__file__).parents[1] / "data" / "ouro-mini"
SHORT = "--input-tokens 10 --output-tokens 6"


@pytest.fixture(autouse=True)
def quick_probe(monkeypatch):
    monkeypatch.setattr(limit, "PROBE_BYTES", 1 << 20)
    monkeypatch.setattr(limit, "PROBE_SECONDS", 0)


@pytest.fixture
def builds(monkeypatch):
    options, build = [], inprocess.build_engine
    monkeypatch.setattr(
        inprocess, "build_engine", lambda *given: options.append(given[1]) or build(*given)
    )
    return options


def test_the_bytes_to_read_follow_from_the_models_shape(bench):
    report = bench(f"--burst 3 {SHORT} --set body.depth=3 --rounds 2 --engine", MINI).report
    shape = json.loads((MINI / "config.json").read_text())
    width, layers = shape["hidden_size"], shape["num_hidden_layers"]
    core = 2 * layers * (4 * width * width + 3 * width * shape["intermediate_size"])
    head = 2 * width * shape["vocab_size"]
    [row] = report["summary"]
    decode = row["engine"]["decode"]
    # In each of two rounds, three streams decode five tokens together, at three loops each.
    assert (decode["stages"]["core"]["passes"], decode["stages"]["core"]["rows"]) == (30, 90)
    assert decode["weight_bytes_read"] == pytest.approx(2 * 5 * (3 * core + head), rel=0.01)
    assert decode["cache_bytes_read"] == 2 * 3 * 3 * sum(range(11, 16)) * (2 * 2 * layers * width)
    least = (decode["weight_bytes_read"] + decode["cache_bytes_read"]) / decode[
        "bandwidth_bytes_per_s"
    ]
    assert decode["share_of_limit"] == pytest.approx(least / decode["seconds"])
    assert row["engine"]["all"]["stages"]["core"]["passes"] == 36
    figures = row["all"]
    assert (figures["input_tokens"], figures["output_tokens"], figures["cached_tokens"]) == (
        60,
        36,
        0,
    )
    assert figures["steady_decode_tokens_per_s"] * figures["steady_decode_s"] == pytest.approx(30)
    assert figures["batch_size"]["max"] == 3


def test_the_attainable_gain_stands_beside_a_shallower_target(bench):
    variants = "--variant name=full --variant body.depth=2 --rounds 1"
    [ratio] = bench(f"--burst 2 {SHORT} {variants} --engine", MINI).report["ratios"]
    gain = ratio["possible_gain"]
    assert (gain["baseline_depth"], gain["mean_depth"]) == (4, 2)
    assert gain["attainable"] < gain["bound"] < 2


def test_a_lone_config_takes_any_option_for_each_target(bench, builds, tmp_path):
    config = shutil.copy(MINI / "config.json", tmp_path / "a shape.json")
    variants = [
        "name=full",
        "name=two body.depth=2",
        "name=one replay-depths=1,1 policy=continuous",
    ]
    arguments = [word for variant in variants for word in ("--variant", variant)]
    result = bench(f"--burst 2 {SHORT} --engine", f"{config} random_weights=true", *arguments)
    depths = {row["target"]: row["all"]["mean_depth"]["max"] for row in result.report["summary"]}
    assert (depths["full"], depths["two"]) == (4, 2)
    assert depths["one"] < 2
    assert [(each.policy, each.replay_depths) for each in builds] == [
        ("depth", None),  # the first two differ in their requests alone
        ("continuous", (1, 1)),
    ]
    assert {"full has random weights.", "one replays its exits."} <= set(result.report["notes"])


@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_engines_share_their_weights_and_nothing_else(kernels):
    engines, checkpoint = inprocess.Engines(), Checkpoint.open(MINI)
    variants = {"a": {}, "b": {"kv_cache_tokens": 50}, "c": {"dtype": "float32"}}
    for key, settings in variants.items():
        engines.load(key, checkpoint, EngineOptions(kernels=kernels, **settings), ConfigFile())
    a, b, c = engines.loaded.values()
    assert a.model is b.model is not c.model

    def tokens(loaded, prompt):
        params = SamplingParams(max_tokens=8, seed=0, ignore_eos=True)
        loaded.engine.submit(make_request(0, prompt, params, loaded.info))
        made = []
        while loaded.engine.busy:
            made += loaded.engine.step().samples.tokens.tolist()
        return made

    prompt = list(range(100, 133))
    cold = tokens(a, prompt)
    assert tokens(b, prompt[::-1]) != cold
    assert tokens(a, prompt) == tokens(b, prompt) == cold


def test_engines_that_do_not_fit_together_take_turns(bench, builds, monkeypatch):
    monkeypatch.setattr(inprocess, "ROOM_TO_LOAD", host.free_memory())
    flags = f"--burst 1 {SHORT} --variant threads=1 --variant threads=2 --rounds 2 --engine"
    assert len(bench(flags, MINI).report["runs"]) == 4
    assert [each.threads for each in builds] == [1, 2, 1, 2, 1]


def test_streams_mix_and_a_refusal_harms_no_other(bench, tmp_path):
    (tmp_path / "prompts").write_text("def add(a, b):\n" + "word " * 5000)
    (tmp_path / "mix.toml").write_text(
        "[streams.code]\ndataset = 'prompts'\nrate = 50\noutput_tokens = 3\n"
        "[streams.bulk]\nconcurrency = 2\nuntil_others_end = true\noutput_tokens = 800\n"
    )
    report = bench("--rounds 2 --engine", MINI, "--scenario", tmp_path / "mix.toml").report
    code, bulk = (report["summary"][0]["streams"][name] for name in ("code", "bulk"))
    assert (code["requests"]["ok"], code["requests"]["refused"], code["output_tokens"]) == (2, 2, 6)
    assert "maximum context length" in next(iter(code["errors"]))
    assert bulk["requests"]["cancelled"] == 4
    assert code["batch_size"]["max"] <= 3  # the first round left nothing running


def test_a_traces_prefixes_reach_the_cache(bench, tmp_path):
    line = '{{"input_length": 1024, "output_length": 8, "hash_ids": [7, {}]}}\n'
    (tmp_path / "trace").write_text(line.format(1) + line.format(2))
    flags = "--concurrency 1 --length-scale 0.125 --dataset"
    report = bench(flags, tmp_path / "trace", "--engine", MINI).report
    assert [request["cached_tokens"] for request in report["runs"][0]["requests"]] == [0, 64]


def test_a_configuration_gives_workloads_their_windows_and_timeouts(bench, builds, tmp_path):
    (tmp_path / "serve.toml").write_text(
        "default_workload = 'held'\nmax_num_seqs = 5\n[workloads.held]\nwindow_ms = 150\n"
        "[workloads.hasty]\nwindow_ms = 60000\nqueue_timeout_ms = 20\n"
    )
    (tmp_path / "mix.toml").write_text(
        "[streams.held]\nburst = 2\n[streams.hasty]\nburst = 1\nworkload = 'hasty'\n"
    )
    flags = ["--set", f"config={tmp_path}/serve.toml", "--scenario", tmp_path / "mix.toml"]
    [row] = bench(f"{SHORT} --warmup 0 --engine", MINI, *flags).report["summary"]
    held, hasty = row["streams"]["held"], row["streams"]["hasty"]
    assert held["ttft_ms"]["p50"] >= 150
    assert (hasty["requests"]["refused"], *hasty["errors"]) == (
        1,
        "engine: it timed out in the queue",
    )
    assert [(each.max_num_seqs, each.speculation) for each in builds] == [(5, "off")]


def test_speculation_may_give_a_request_several_tokens_in_a_step(bench):
    settings = "--set speculation=on --set replay_acceptance=1,1,1 --set replay_depths=1,4"
    report = bench(f"--burst 1 --output-tokens 40 {settings} --engine", MINI).report
    [request] = report["runs"][0]["requests"]
    assert request["output_tokens"] == 40
    assert len(request["chunks_s"]) == len(set(request["chunks_s"])) < 40


def test_a_slow_request_times_out(bench):
    report = bench("--concurrency 1 --requests 2 --timeout 1e-6 --engine", MINI, exit_code=1).report
    assert report["summary"][0]["all"]["errors"] == {"timeout: not finished after 1e-06 s": 2}


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("polcy=depth", "did you mean policy?"),
        ("policy=fast", "policy must be one of"),
        ("max_num_seqs=0", "max_num_seqs must be"),
        ("max_model_len=99999", "the model's context is 1024"),
        ("body.dpeth=2", "did you mean depth?"),
    ],
)
def test_a_bad_option_is_refused_by_name(bench, setting, message):
    assert message in bench(f"--set {setting} --engine", MINI, exit_code=2).stderr


def test_it_runs_where_there_is_no_web_library(tmp_path):
    absent = "aiohttp yarl uvloop fastapi starlette uvicorn pydantic httpx httpx2 requests dateutil"
    # Called past Typer's parser, which in its newer releases needs pydantic itself.
    script = (
        f"import sys, pathlib; sys.modules.update(dict.fromkeys({absent.split()}))\n"
        "from depthbatch.cli.main import bench\n"
        "bench(engine=sys.argv[1:2], burst='1', html_file=pathlib.Path(sys.argv[2]))"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, MINI, tmp_path / "page"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "Share of the physical limit" in done.stdout
