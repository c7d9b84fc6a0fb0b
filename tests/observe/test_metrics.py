"""`/metrics`, and the Grafana dashboard that reads it."""

import json
import re
import shutil
import subprocess
import time
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from depthbatch.core.protocol import Finished, Output
from depthbatch.core.timings import Timings
from depthbatch.server.monitoring.counts import Counts
from tests.observe.helpers import (
    KEY,
    MODEL,
    bearer,
    body,
    complete,
    explain,
    explanation,
    fresh_prompt,
    held,
    samples,
    value,
)
from tests.server.running import wait_for

GRAFANA = json.loads((Path(__file__).parents[2] / "deploy/grafana.json").read_text())
QUERIES = [target["expr"] for panel in GRAFANA["panels"] for target in panel["targets"]]


def promtool(*arguments, text=None):
    if not shutil.which("promtool"):
        pytest.skip("promtool is not installed")
    return subprocess.run(["promtool", *arguments], input=text, capture_output=True, text=True)


def test_the_counts_are_those_of_the_replies(server):
    asked = body(prompt=fresh_prompt(40), max_tokens=9, exit_threshold=0.3, workload="counted")
    before = samples(server)
    replies = [server.post("completions", asked | {"return_token_ids": True}) for _ in range(2)]
    explanation(server, complete(server, workload="counted", max_tokens=5000))
    after = samples(server)
    depths = [depth for reply in replies for depth in reply.json()["choices"][0]["depths"]]
    timings = [reply.json()["timings"] for reply in replies]

    def ours(name, **labels):
        return value(after, f"depthbatch_{name}", workload="counted", **labels)

    def growth(name):
        return value(after, f"vllm:{name}") - value(before, f"vllm:{name}")

    assert (ours("requests_total", status="ok"), ours("refusals_total", code="400")) == (2, 1)
    assert (ours("prompt_tokens_total"), ours("cached_prompt_tokens_total")) == (80, 32)
    assert (ours("output_tokens_total"), ours("token_gap_seconds_count")) == (18, 16)
    assert ours("token_depth_sum") == sum(depths) < 4 * 18
    assert ours("token_depth_bucket", le="3.0") == sum(depth <= 3 for depth in depths)
    assert ours("batch_size_bucket", le="1.0") == 2
    first_tokens = pytest.approx(sum(each["ttft_ms"] for each in timings) / 1000)
    assert ours("time_to_first_token_seconds_sum") == first_tokens
    assert growth("time_to_first_token_seconds_sum") == first_tokens
    decoding = pytest.approx(sum(each["decode_ms"] for each in timings) / 1000)
    assert growth("request_decode_time_seconds_sum") == decoding
    assert [growth(f"gpu_prefix_cache_{name}_total") for name in ("queries", "hits")] == [80, 32]


def test_vllms_counters_count_each_choice_as_a_request(server):
    prompt, before = fresh_prompt(40), samples(server)
    first = server.post("completions", body(prompt=prompt, max_tokens=5, return_token_ids=True))
    token = first.json()["choices"][0]["token_ids"][0]
    complete(server, prompt=prompt, n=3, max_tokens=4)
    complete(server, stop_token_ids=[token], logit_bias={token: 100}, ignore_eos=False)
    complete(server, max_tokens=5000)  # refused, so in none of these
    after = samples(server)

    def growth(name, **labels):
        labels |= {"model_name": MODEL, "engine": "0"}
        return value(after, f"vllm:{name}", **labels) - value(before, f"vllm:{name}", **labels)

    assert growth("prompt_tokens_total") == growth("prefix_cache_queries_total") == 4 * 40 + 1
    assert growth("prefix_cache_hits_total") == 3 * 32
    assert growth("generation_tokens_total") == 5 + 3 * 4 + 1
    assert growth("inter_token_latency_seconds_count") == 4 + 3 * 3
    reasons = "length", "stop", "abort", "error"
    assert [growth("request_success_total", finished_reason=r) for r in reasons] == [4, 1, 0, 0]


def test_vllms_counters_move_while_a_request_runs(server):
    before = samples(server)

    def growth(name, **labels):
        name = f"vllm:{name}_total"
        return value(samples(server), name, **labels) - value(before, name, **labels)

    with held(server, workload="single", prompt=[5, 6, 7], n=60, max_tokens=1000):
        wait_for(lambda: growth("generation_tokens"))
        assert growth("prompt_tokens") >= 3
    server.wait_until_idle()
    ended = [growth("request_success", finished_reason=each) for each in ("abort", "length")]
    assert sum(ended) == 60 > ended[1]
    assert growth("prefix_cache_queries") == growth("prompt_tokens") < 3 * 60  # not the queued


def test_drafts_of_one_step_are_one_gap_and_every_choices_preemptions_count(monkeypatch):
    def choice(stopped):
        request = SimpleNamespace(workload="w", prompt=[5])
        return SimpleNamespace(request=request, stopped=stopped)

    counts, choices = Counts(), {1: choice(stopped=True), 2: choice(stopped=False)}
    monkeypatch.setattr("depthbatch.server.monitoring.counts.time", clock := SimpleNamespace())
    for now, ids in ((10.0, [1]), (10.25, [1, 1, 1])):
        clock.monotonic = partial(float, now)
        counts.add_step(Output(np.array(ids), depths=np.array(ids)), choices)
    ended = [Finished(id, "abort", Timings(preemptions=id), 0) for id in choices]
    counts.add_step(Output(finished=ended), choices)
    assert (sum(counts.inter_token.counts), counts.inter_token.total) == (1, 0.25)
    assert (counts.total("output_tokens"), counts.total("preemptions")) == (4, 3)
    assert counts.finish_reasons == {"stop": 1, "abort": 1}


def test_refusals_are_grouped_by_reason_in_the_metrics_the_page_and_the_command(server):
    before, since = samples(server), time.time()
    complete(server, key="wrong")
    for n in range(2):
        complete(server, key="ann's", model=f"other-{n}")
    explanation(server, complete(server, "too-long", "bob's", max_tokens=5000))
    after, name = samples(server), "depthbatch_errors_total"
    for workload, reason, count in [
        ("", "invalid_api_key", 1),
        ("", "model_not_found", 2),
        ("interactive", "context_length_exceeded", 1),
    ]:
        labels = {"workload": workload, "reason": reason}
        assert value(after, name, **labels) - value(before, name, **labels) == count
    url = f"--url=127.0.0.1:{server.port}"
    summary = explain(url, f"--api-key={KEY}", f"--since={since}").stdout
    assert "(no workload): 3 refused\nNot ok: 2 model_not_found, 1 invalid_api_key\n" in summary
    assert "Slowest: too-long" in summary

    def on_page(key):
        errors = server.http.get("/dashboard/data", headers=bearer(key)).json()["errors"]
        return {each["reason"]: each["latest"]["id"] for each in errors}

    assert on_page("bob's") == {"context_length_exceeded": "too-long"}
    assert {"invalid_api_key", "model_not_found"} <= on_page(KEY).keys()


def test_what_routers_read(server):
    with held(server, workload="few", n=6, max_tokens=900):
        wait_for(lambda: server.load()["cache_used_bytes"])
        busy = samples(server)
    assert value(busy, "vllm:num_requests_running", model_name=MODEL) == 4
    assert value(busy, "vllm:num_requests_waiting") == 2
    assert value(busy, "depthbatch_requests_waiting", workload="few") == 2
    assert (
        0 < value(busy, "vllm:kv_cache_usage_perc") == value(busy, "vllm:gpu_cache_usage_perc") < 1
    )
    assert value(busy, "vllm:cache_config_info", block_size="16", num_gpu_blocks="256") == 1
    assert value(busy, "depthbatch_engine_idle_ratio") < 1
    plain = [s for s in busy if not {"le", "finished_reason"} & s.labels.keys()]
    theirs = Counter(s.name for s in plain if s.name.startswith("vllm:"))
    assert set(theirs.values()) == {1}
    parts = (f"request_{part}_time" for part in ("queue", "prefill", "decode"))
    for name in ("time_to_first_token", "e2e_request_latency", *parts):
        assert f"vllm:{name}_seconds_count" in theirs
    assert "vllm:gpu_prefix_cache_hit_rate" in theirs


def test_no_request_adds_a_series(server):
    before = len(samples(server))
    for n in range(5):
        explanation(server, complete(server, f"id-{n}", workload=f"made-up-{n}"))
        explanation(server, complete(server, model=f"made-up-{n}"))
    assert len(samples(server)) == before


def test_promtool_objects_only_to_the_colon_in_vllms_names(server):
    text = server.http.get("/metrics").text
    complaints = promtool("check", "metrics", text=text).stderr.splitlines()
    assert {re.sub(r"^vllm:\w+ ", "", line) for line in complaints} == {
        "metric names should not contain ':'"
    }
    assert promtool("check", "metrics", text=text.replace("vllm:", "vllm_")).returncode == 0


def test_grafana_names_real_metrics_and_labels(server):
    labels = {sample.name: {*sample.labels, "instance"} for sample in samples(server)}
    for query in QUERIES:
        used = re.findall(r"(\w+)\{(.*?)\}", query)
        assert len(used) == query.count("depthbatch_") > 0
        grouped = re.findall(r"\w+", " ".join(re.findall(r"by \((.*?)\)", query)))
        for name, selector in used:
            assert {*re.findall(r"(\w+)=", selector), *grouped} <= labels[name], query
    for variable in GRAFANA["templating"]["list"][1:]:
        name, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", variable["query"]).groups()
        assert label in labels[name]


def test_grafanas_queries_are_valid(tmp_path):
    filled = [re.sub(r"\$\w+", ".*", each.replace("$__rate_interval", "1m")) for each in QUERIES]
    rules = [{"record": f"panel_{n}", "expr": query} for n, query in enumerate(filled)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "all", "rules": rules}]}))
    result = promtool("check", "rules", tmp_path / "rules.yml")
    assert f"SUCCESS: {len(QUERIES)} rules" in result.stdout, result.stderr
