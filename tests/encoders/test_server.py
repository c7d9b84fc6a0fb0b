"""A chat model, an embedder and a reranker in one real server."""

import io
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from depthbatch import LLM
from depthbatch.bench.requestlog import read_log
from depthbatch.bench.settings import BenchError
from depthbatch.core.config import Settings
from depthbatch.core.errors import ConfigError
from depthbatch.core.messages import Start
from depthbatch.core.options import EngineOptions
from depthbatch.core.workloads import BUILT_IN
from depthbatch.engine.served import ServedModels
from depthbatch.server.batches.reader import read_lines
from depthbatch.weights.opening import open_checkpoint
from tests.encoders.tiny import scores, texts, tiny_encoder, vectors
from tests.server.running import serving, wait_for
from tests.support import OURO_MINI, run_command

TEXTS = texts(3, 50, 1, 200, 12)
CONFIG = """
[models.embedder]
model = "{0}/embedder"
[models.reranker]
model = "{0}/reranker"
dtype = "float32"
[workloads.held]
window_ms = 60_000
max_queue = 0
[workloads.hasty]
window_ms = 60_000
queue_timeout_ms = 20
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    tiny_encoder(folder / "embedder")
    tiny_encoder(folder / "reranker", head="ModelForSequenceClassification", num_labels=1)
    (folder / "config.toml").write_text(CONFIG.format(folder))
    return folder


@pytest.fixture(scope="module")
def server(folder):
    flags = "--served-model-name", "chat", "--config", folder / "config.toml", "--max-num-seqs", "2"
    with serving(OURO_MINI, *flags) as running:
        yield running


@pytest.fixture(scope="module")
def expected(folder):
    return vectors(LLM(folder / "embedder", policy="none").embed(TEXTS))


def sent(reply):
    return np.array([each["embedding"] for each in reply["data"]], np.float32)


def test_every_form_of_input_and_output_gives_the_same_bits(server, expected):
    create, ids = server.openai.embeddings.create, [[0, 7, 2], [0, 8, 9, 2]]
    reply = create(model="embedder", input=TEXTS).model_dump()  # in base64
    np.testing.assert_array_equal(sent(reply), expected)
    assert [each["index"] for each in reply["data"]] == [0, 1, 2, 3, 4]
    assert (reply["model"], reply["usage"]["prompt_tokens"]) == ("embedder", 276)
    alone = server.post("embeddings", {"input": TEXTS[1]}).json()
    np.testing.assert_array_equal(sent(alone), expected[1:2])
    by_text, by_ids, one = (
        sent(server.post("embeddings", {"input": given}).json())
        for given in (["w1", "w2 w3"], ids, ids[1])
    )
    np.testing.assert_array_equal(by_text, by_ids)
    np.testing.assert_array_equal(one, by_ids[1:])


def test_neighbours_and_chat_change_no_answer(server, expected):
    def complete():
        body = {"prompt": "Once upon", "max_tokens": 40, "temperature": 0, "logprobs": 0}
        return server.post("completions", body).json()["choices"]

    def embed(body):
        return sent(server.post("embeddings", body).json())

    alone = complete()
    with ThreadPoolExecutor(12) as pool:
        bulk = pool.submit(embed, {"input": TEXTS * 300, "service_tier": "flex"})
        chats = [pool.submit(complete) for _ in range(3)]
        small = np.concatenate(list(pool.map(embed, [{"input": text} for text in TEXTS * 8])))
    np.testing.assert_array_equal(small, np.tile(expected, (8, 1)))
    np.testing.assert_array_equal(bulk.result(), np.tile(expected, (300, 1)))
    assert [chat.result() for chat in chats] == [alone] * 3


def test_reranking_and_scores(server, folder):
    wanted = scores(LLM(folder / "reranker", dtype="float32").score("w1 w2", TEXTS)).tolist()
    best = sorted(range(5), key=lambda index: -wanted[index])
    ranked = [{"index": index, "relevance_score": wanted[index]} for index in best]
    body = {"query": "w1 w2", "documents": [{"text": TEXTS[0]}, *TEXTS[1:]]}
    for route in ("/rerank", "/v1/rerank", "/v2/rerank"):
        reply = server.http.post(route, json=body | {"top_n": 2}).json()
        assert reply["model"] == "reranker"  # though the embedder comes first, and could
        assert reply["results"] == [
            r | {"document": {"text": TEXTS[r["index"]]}} for r in ranked[:2]
        ]
    assert server.post("rerank", body | {"return_documents": False}).json()["results"] == ranked
    for pair in (
        {"text_1": "w1 w2", "text_2": TEXTS},
        {"queries": ["w1 w2"] * 5, "documents": TEXTS},
    ):
        assert [x["score"] for x in server.http.post("/score", json=pair).json()["data"]] == wanted
    [logit] = server.post(
        "score", {"text_1": "w1 w2", "text_2": TEXTS[0], "use_activation": False}
    ).json()["data"]
    assert 1 / (1 + np.exp(-logit["score"])) == pytest.approx(wanted[0])
    cut = server.post("rerank", {"query": "w1", "documents": TEXTS[3:4], "max_tokens_per_doc": 5})
    assert cut.json()["usage"]["total_tokens"] == 1 + 5 + 3


@pytest.mark.parametrize(
    ("route", "body", "cause"),
    [
        ("embeddings", {}, "input: Field required"),
        ("embeddings", {"input": ""}, "input[0] is empty"),
        ("embeddings", {"input": []}, "input is an empty list"),
        ("embeddings", {"input": ["w1", []]}, "input[1] is empty"),
        ("embeddings", {"input": ["w1", None]}, "input[1] must be a text or a list of token ids"),
        ("embeddings", {"input": ["w1", "w2 " * 301]}, "is 302 tokens. input[1] has 303 tokens"),
        ("embeddings", {"input": "w2 " * 2_000_000}, "input[0] has more than"),
        ("embeddings", {"input": [[0, 100]]}, "input[0] must be integers from 0 to 99"),
        ("embeddings", {"input": [0, "w1"]}, "input[0] must be integers"),
        ("embeddings", {"input": "\ud83d"}, "surrogate"),
        ("embeddings", {"input": ["w1"] * 2049}, "the limit is 2,048"),
        ("embeddings", {"input": "w1", "dimensions": 8}, "not trained for dimensions 8"),
        ("embeddings", {"input": "w1", "encoding_format": "int8"}, "encoding_format"),
        ("embeddings", {"input": "w1", "truncate_prompt_tokens": 2}, "no text would be left"),
        ("embeddings", {"input": "w1", "prompt_name": "query"}, "no prompt named 'query'"),
        ("embeddings", {"input": "w1", "use_activation": False}, "use_activation is not impl"),
        ("embeddings", {"input": "w1", "late_chunking": True}, "late_chunking is not impl"),
        ("embeddings", {"input": "w1", "workload": "none"}, "workload"),
        ("embeddings", {"input": "w1", "model": "chat"}, "cannot embed texts: use embedder"),
        ("embeddings", {"input": "w1", "model": "reranker"}, "is a reranker, and cannot embed"),
        ("completions", {"prompt": "a", "model": "embedder"}, "cannot generate text: use chat"),
        ("rerank", {"query": "", "documents": ["w1"]}, "query[0] is empty"),
        ("rerank", {"query": "w1", "documents": []}, "documents is an empty list"),
        ("rerank", {"query": "w1", "documents": [{"image": "a"}]}, "documents[0] must be a text"),
        ("rerank", {"query": "w1", "documents": ["w1", "w1 " * 300]}, "documents[1] has 304"),
        ("embeddings", {"input": "w1", "prompt": "query: "}, "prompt is not implemented"),
        ("embeddings", {"input": "w1", "instruction": " " * 70_000}, "65,536 characters"),
        ("embeddings", {"input": ["w1"] * 2000, "instruction": " " * 20_000}, "33,554,432 char"),
        ("rerank", {"query": " " * 20_000, "documents": ["w1"] * 2000}, "33,554,432 char"),
        (
            "score",
            {"model": "embedder", "text_1": ["w1", "w1 " * 301], "text_2": ["w1"] * 2},
            "the query of text_2[1] has 303 tokens",
        ),
        ("score", {"text_1": ["w1"] * 2, "text_2": ["w1"] * 3}, "2 queries and 3 documents"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_is_refused_with_its_cause(server, route, body, cause):
    response = server.post(route, body)
    assert response.status_code == 400
    assert cause in response.json()["error"]["message"]


def test_the_queue_is_bounded_and_a_client_that_leaves_frees_its_place(server):
    body = {"input": "w1", "model": "embedder:held"}
    held = [server.send_and_hold("embeddings", body) for _ in range(2)]
    wait_for(lambda: server.load()["waiting"] == 2, 20)
    assert server.post("embeddings", body).json()["error"]["code"] == "queue_full"
    late = server.post("embeddings", {"input": "w1"}, headers={"x-workload": "hasty"})
    assert (late.status_code, late.json()["error"]["code"]) == (429, "queue_timeout")
    for connection in held:
        connection.close()
    server.wait_until_idle()


def test_the_list_the_metrics_the_log_and_the_page_know_the_model(server):
    def metrics():
        families = text_string_to_metric_families(server.http.get("/metrics").text)
        return {(s.name, *s.labels.values()): s.value for f in families for s in f.samples}

    listed = [(model.id, model.task) for model in server.openai.models.list()]
    assert listed == [("chat", "generate"), ("embedder", "embed"), ("reranker", "score")]
    with pytest.raises(openai.NotFoundError, match="has 'chat', 'embedder', 'reranker'"):
        server.openai.embeddings.create(model="other", input="w1")
    tokens = server.http.post("/tokenize", json={"model": "embedder", "prompt": "w1"}).json()
    assert tokens == {"count": 3, "max_model_len": 302, "tokens": [0, 7, 2]}

    before, reply = metrics(), server.post("embeddings", {"input": ["w1", "w2 w3"]}).json()
    record = server.http.get(f"/v1/requests/{reply['id']}").json()["record"]
    assert [record[key] for key in ("model", "status", "prompts")] == ["embedder", "ok", 2]
    assert sum(record["causes"].values()) == pytest.approx(record["total_ms"], abs=0.05)
    grown = {key: value - before.get(key, 0) for key, value in metrics().items()}
    assert grown["depthbatch_model_prompt_tokens_total", "embedder"] == 7
    assert grown["depthbatch_model_requests_total", "embedder", "ok"] == 1
    assert not any(value for key, value in grown.items() if "chat" in key)
    groups = server.http.get("/v1/requests").json()["workloads"]
    assert ("interactive", "embedder") in [(each["workload"], each["model"]) for each in groups]
    line = json.dumps(record) + "\n"
    with pytest.raises(BenchError, match="1 requests for embeddings or scores are left out"):
        read_log(Path("log"), line, 1)
    page = server.http.get("/dashboard/data").json()["models"]
    assert page[1]["name"] == "embedder" and page[1]["total_ms"] and not page[1]["ttft_ms"]


def job_file(inputs):
    line = {"method": "POST", "url": "/v1/embeddings"}
    lines = (line | {"custom_id": str(i), "body": {"input": x}} for i, x in enumerate(inputs))
    return "\n".join(map(json.dumps, lines)).encode()


def results_in(text):
    return np.concatenate(
        [sent(json.loads(line)["response"]["body"]) for line in text.splitlines()]
    )


def test_a_line_takes_places_by_the_size_of_its_reply():
    file = io.BufferedReader(io.BytesIO(job_file(["w1", [7] * 2048, ["w1"] * 2048])))
    assert [line.places for line in read_lines(file)] == [1, 1, 64]


def test_a_batch_job(server, expected):
    client = server.openai
    file = client.files.create(file=("in.jsonl", job_file([*TEXTS, ""])), purpose="batch")
    job = client.batches.create(
        input_file_id=file.id, endpoint="/v1/embeddings", completion_window="24h"
    )
    wait_for(lambda: client.batches.retrieve(job.id).status == "completed", 60)
    job = client.batches.retrieve(job.id)
    assert (job.model, job.request_counts.failed, job.usage.input_tokens) == ("embedder", 1, 276)
    np.testing.assert_array_equal(
        results_in(client.files.content(job.output_file_id).text), expected
    )


def test_run_batch_on_an_embedder_alone(folder, tmp_path, expected):
    (source := tmp_path / "in.jsonl").write_bytes(job_file(TEXTS))
    run_command("run-batch", "-i", source, "-o", tmp_path / "out", "--model", folder / "embedder")
    np.testing.assert_array_equal(results_in((tmp_path / "out").read_text()), expected)


def test_bench_counts_texts(server, tmp_path):
    flags = (
        "--send-as=embedding",
        "--texts=3",
        "--requests=4",
        "--concurrency=2",
        "--input-tokens=5",
    )
    output = run_command(
        "bench", "--url", f"127.0.0.1:{server.port}", *flags, "--json", tmp_path / "r"
    )
    figures = json.loads((tmp_path / "r").read_text())["summary"][0]["all"]
    assert figures["input_tokens"] == 4 * 3 * 7 and "texts a second" in output.output
    assert figures["texts_per_s"] == pytest.approx(12 / figures["duration_s"], rel=0.01)


def test_an_extra_model_shares_the_machines_flags_but_not_the_checkpoints():
    flags = {"threads": 3, "quantization": "int8", "depth": 2, "extra_models": ["b"]}
    settings = Settings.from_table({"models": {"c": {"model": "d", "convert": "embed"}}}, flags)
    assert [(m.source, m.names, m.options) for m in settings.models("a")[1:]] == [
        ("b", ["b"], EngineOptions(threads=3)),
        ("d", ["c"], EngineOptions(threads=3, convert="embed")),
    ]
    with pytest.raises(ConfigError, match="two models have the name 'b'"):
        settings.models("b")
    with pytest.raises(ConfigError, match=r"models\.c needs model"):
        Settings.from_table({"models": {"c": {}}}, {})


def test_a_second_generating_model_is_refused():
    model = open_checkpoint(OURO_MINI, EngineOptions()), EngineOptions()
    with pytest.raises(ConfigError, match="both generate text"):
        ServedModels(Start(*model, BUILT_IN, (model,)))
