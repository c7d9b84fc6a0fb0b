import asyncio
import resource
import subprocess
import sys

import pytest

from depthbatch.core.config import Settings
from depthbatch.core.errors import ConfigError
from depthbatch.server.batches.feeder import Feeder
from depthbatch.server.batches.offline import open_job
from tests.batches.support import CHAT, Echo, ids, jsonl, numbered, parse, request
from tests.server.running import wait_for
from tests.support import HI, OURO_MINI, run_command


@pytest.fixture
def paths(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def run_on_echo(paths, model="mini", config=None, **flags):
    """The custom_ids that had to run."""
    engine = Echo()
    with open_job(*paths, model, Settings.gather(config, flags)) as job:
        asyncio.run(Feeder(engine).feed("", job))
        job.journal.put_in_order()
    return sorted(engine.started)


def test_it_resumes_after_kill_9_with_the_model_that_the_lines_name(paths):
    source, target = paths
    body = {"model": str(OURO_MINI), "max_tokens": 30, "ignore_eos": True}
    requests = numbered(60, **body)
    requests += [request("chat", CHAT, messages=HI, **body), request("bad", prompt=7)]
    source.write_bytes(jsonl(requests))
    command = [sys.executable, "-m", "depthbatch", "run-batch", "-i", source, "-o", target]
    command += ["--max-num-seqs", "2", "--depth", "2", "--threads", "1"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as first:
        wait_for(lambda: first.poll() or (target.exists() and target.read_bytes().count(b"\n") > 2))
        first.kill()
    kept = target.read_bytes().splitlines()
    assert 2 < len(kept) < 62
    second = subprocess.run(command, capture_output=True, text=True, check=True)
    assert f"{len(kept)} of 62 results are there already" in second.stderr
    assert "62/62" in second.stderr
    assert "61 completed, 1 failed" in second.stderr
    assert set(kept) < set(target.read_bytes().splitlines())
    *good, bad = lines = parse(target.read_bytes())
    assert (ids(lines), bad["response"]["status_code"]) == (ids(requests), 400)
    assert {line["response"]["body"]["timings"]["mean_depth"] for line in good} == {2}


def test_an_output_cut_at_any_byte_is_finished(paths):
    source, target = paths
    source.write_bytes(jsonl(numbered(3)))
    run_on_echo(paths)
    whole = target.read_bytes()
    for size in [*range(0, len(whole), 13), len(whole) - 1, len(whole)]:
        target.write_bytes(whole[:size])
        assert run_on_echo(paths) == ["n0", "n1", "n2"][whole[:size].count(b"\n") :]
        assert target.read_bytes() == whole


def test_only_new_lines_run(paths):
    paths[0].write_bytes(jsonl(numbered(5)[2:]))
    run_on_echo(paths)
    paths[0].write_bytes(jsonl(numbered(5)))
    assert run_on_echo(paths, max_num_seqs=3) == ["n0", "n1"]
    assert ids(parse(paths[1].read_bytes())) == ids(numbered(5))


@pytest.mark.parametrize(
    ("requests", "settings", "cause"),
    [
        (numbered(2, seed=1), {}, "line 1 is for 'n0', but with another request"),
        (numbered(2), {"model": "other"}, "another request, model or settings"),
        (numbered(2), {"depth": 2}, "another request, model or settings"),
        (numbered(1), {}, "line 2 is for 'n1', which is repeated or not in the input"),
    ],
)
def test_results_of_another_job_are_neither_reused_nor_lost(paths, requests, settings, cause):
    paths[0].write_bytes(jsonl(numbered(2)))
    run_on_echo(paths)
    before = paths[1].read_bytes()
    paths[0].write_bytes(jsonl(requests))
    with pytest.raises(ConfigError, match=cause):
        run_on_echo(paths, **settings)
    assert paths[1].read_bytes() == before


def test_another_template_or_workload_depth_is_another_job(paths, tmp_path):
    paths[0].write_bytes(jsonl(numbered(1)))
    (template := tmp_path / "chat.jinja").write_text("a")
    (config := tmp_path / "config.toml").write_text("[workloads.background]\ndepth = 2")
    assert run_on_echo(paths, chat_template=template) == ["n0"]
    assert run_on_echo(paths, chat_template=template) == []
    with pytest.raises(ConfigError, match="or settings"):
        run_on_echo(paths, chat_template=template, config=config)
    template.write_text("b")
    with pytest.raises(ConfigError, match="or settings"):
        run_on_echo(paths, chat_template=template)


@pytest.mark.parametrize("content", [b"my notes", b"my notes\n", jsonl(numbered(1))])
def test_a_file_that_is_not_ours_is_left_alone(paths, content):
    paths[0].write_bytes(jsonl(numbered(1)))
    paths[1].write_bytes(content)
    with pytest.raises(ConfigError, match="line 1 is not a result"):
        run_on_echo(paths)
    assert paths[1].read_bytes() == content


def test_two_runs_cannot_share_an_output(paths):
    paths[0].write_bytes(jsonl(numbered(1)))
    settings = Settings.gather(None, {})
    with open_job(*paths, "mini", settings), pytest.raises(ConfigError, match="another run"):
        run_on_echo(paths)


def test_a_disk_that_fills_leaves_whole_lines(paths):
    paths[0].write_bytes(jsonl(numbered(20)))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1500, before[1]))
    try:
        with pytest.raises(ValueError, match="the disk failed: File too large"):
            run_on_echo(paths)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert len(parse(paths[1].read_bytes())) == 6
    assert len(run_on_echo(paths)) == 14


@pytest.mark.parametrize(
    ("data", "output", "cause"),
    [
        (jsonl(numbered(1)) + b"[1]\n", "out", "line 2: each line must hold"),
        (jsonl(numbered(1)), "out", "names no model: choose one with --model"),
        (
            jsonl([request("a", model="x"), request("b", model="y")]),
            "out",
            "names 'x' on line 1 and 'y' on line 2",
        ),
        (jsonl(numbered(1, model="/no/model")), "out", "/no/model does not exist"),
        (jsonl(numbered(1, model="x")), "in.jsonl", "the output file is the input file"),
        (jsonl(numbered(1, model="x")), "no/out", "cannot write"),
        (jsonl(numbered(1, model="x")), ".", "must be an ordinary file"),
        (None, "out", "cannot read"),
    ],
    ids=lambda value: "file" if isinstance(value, bytes) else None,
)
def test_bad_input_is_refused_before_any_model_loads(paths, data, output, cause):
    source = paths[0]
    if data:
        source.write_bytes(data)
    result = run_command("run-batch", "-i", source, "-o", source.parent / output, exit_code=1)
    assert cause in result.output
