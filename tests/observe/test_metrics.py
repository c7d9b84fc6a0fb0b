"""`/metrics`, and the Grafana dashboard that reads it."""

import json
import re
import shutil
import subprocess
from collections import Counter
from pathlib import Path

import pytest

from tests.observe.helpers import (
    MODEL,
    body,
    complete,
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
    theirs = Counter(s.name for s in busy if s.name.startswith("vllm:") and "le" not in s.labels)
    assert set(theirs.values()) == {1}
    parts = (f"request_{part}_time" for part in ("queue", "prefill", "decode"))
    for name in ("time_to_first_token", "e2e_request_latency", *parts):
        assert f"vllm:{name}_seconds_count" in theirs
    assert "vllm:gpu_prefix_cache_hit_rate" in theirs


def test_no_request_adds_a_series(server):
    before = len(samples(server))
    for n in range(5):
        explanation(server, complete(server, f"id-{n}", workload=f"made-up-{n}"))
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
