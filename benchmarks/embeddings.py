"""Embeddings against their peers, in interleaved rounds. Servers are driven by `depthbatch bench`.

    embeddings.py throughput FILE.jsonl ...   against sentence-transformers and ONNX Runtime
    embeddings.py clients [URL ...]           64 clients: against --policy none and other servers
    embeddings.py lone                        one query at a time, against ONNX Runtime
    embeddings.py beside                      chat and queries, alone and beside an indexing job

The peers are not dependencies: pip install sentence-transformers onnxruntime
"""

import argparse
import contextlib
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import numpy as np
from serving import launched

from depthbatch.core.host import usable_cores

EMBEDDER, ONNX = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
CHAT, QUERY = "HuggingFaceTB/SmolLM2-135M-Instruct", "how many people live in the city of berlin"
WIDTHS = {"float32": "--dtype=float32", "bfloat16": "--dtype=auto", "int8": "--quantization=int8"}
BASE64 = {"encoding_format": "base64"}  # as the openai package asks
STREAMS = {
    "chat": {"rate": 1, "input_tokens": "16-64", "output_tokens": 16},
    "query": {"rate": 5, "input_tokens": "6-16", "send_as": "embedding", "body": BASE64},
    "indexing": {"concurrency": 4, "input_tokens": "32-200", "send_as": "embedding", "texts": 32}
    | {"workload": "background", "body": BASE64},
}
stack = contextlib.ExitStack()


def new_folder():
    return Path(stack.enter_context(tempfile.TemporaryDirectory()))


def server(*flags, model=EMBEDDER):
    return stack.enter_context(launched(model, new_folder(), *flags))[0]


def bench(url, seed=0, **streams):
    """Each stream's figures, and all the requests."""
    import tomlkit

    scenario, report = (folder := new_folder()) / "scenario.toml", folder / "report.json"
    scenario.write_text(tomlkit.dumps({"streams": streams}))
    flags = "--url", url, "--scenario", scenario, "--json", report, "--seed", str(seed)
    command = [sys.executable, "-m", "depthbatch", "bench", *flags]
    subprocess.run(command, check=True, capture_output=True)
    results = json.loads(report.read_text())
    [summary], [run] = results["summary"], results["runs"]
    assert not summary["all"]["errors"], summary["all"]["errors"]
    return summary["streams"], run["requests"]


def onnx_runtime(file="model.onnx"):
    """With all that sentence-transformers does: texts sorted by length, pooling and the norm."""
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = usable_cores()
    session = onnxruntime.InferenceSession(hf_hub_download(ONNX, f"onnx/{file}"), options)
    tokenizer = Tokenizer.from_pretrained(EMBEDDER)
    tokenizer.enable_truncation(256)
    tokenizer.no_padding()

    def encode(texts, batch_size):
        rows = sorted((each.ids for each in tokenizer.encode_batch_fast(texts)), key=len)
        for start in range(0, len(rows), batch_size):
            batch = rows[start : start + batch_size]
            ids = np.array([row + [0] * (len(batch[-1]) - len(row)) for row in batch])
            mask = (ids != 0).astype(np.int64)
            inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
            sums = (mask[:, None].astype("f") @ session.run(None, inputs)[0])[:, 0]
            sums /= np.linalg.norm(sums, axis=1, keepdims=True)

    return encode


def seconds(work):
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def in_turns(cases, rounds):
    results = defaultdict(list)
    for _ in range(rounds):
        for name, case in cases.items():
            results[name].append(case())
            time.sleep(0.2)  # a peer's threads spin for a while
    return results


def spread(values):
    return f"{statistics.median(values):,.2f} ({min(values):,.2f}–{max(values):,.2f})"


def throughput(arguments):
    """Of the files' texts, such as GSM8K's questions and answers and MT-Bench's turns."""
    from sentence_transformers import SentenceTransformer

    lines = [json.loads(x) for path in arguments.more for x in Path(path).read_text().splitlines()]
    texts = [x for line in lines for x in (line.get("turns") or line.values())]
    texts = np.random.default_rng(0).permutation(texts)[: arguments.texts].tolist()
    (dataset := new_folder() / "texts.jsonl").write_text(
        "".join(json.dumps({"prompt": text}) + "\n" for text in texts)
    )
    stream = {"send_as": "embedding", "dataset": str(dataset), "texts": 32, "concurrency": 2}
    stream["body"] = BASE64 | {"truncate_prompt_tokens": -1}
    peers = {"sentence-transformers float32": SentenceTransformer(EMBEDDER, device="cpu").encode}
    peers["ONNX Runtime float32"] = onnx_runtime()
    peers["ONNX Runtime int8"] = onnx_runtime("model_quantized.onnx")

    def ours(url):
        return bench(url, main=stream)[0]["main"]["texts_per_s"]

    def theirs(encode, batch_size):
        return len(texts) / seconds(lambda: encode(texts, batch_size=batch_size))

    cases = {f"ours {name}": functools.partial(ours, server(flag)) for name, flag in WIDTHS.items()}
    for name, encode in peers.items():
        encode(texts[:32], batch_size=32)
        best = max((1, 4, 8, 16, 32), key=functools.partial(theirs, encode))
        cases[f"{name}, batches of {best}"] = functools.partial(theirs, encode, best)
    rates = in_turns(cases, arguments.rounds)
    for name, values in rates.items():
        print(f"{name}: {spread(values)} texts a second")
    for width in WIDTHS:
        kind = "int8" if width == "int8" else "float32"
        same = [values for name, values in rates.items() if f"{kind}," in name]
        ratios = np.divide(rates[f"ours {width}"], np.max(same, 0))
        print(f"ours {width} to the faster peer in {kind}: {spread(ratios)}")


def clients(arguments):
    stream = {"send_as": "embedding", "input_tokens": "6-16", "concurrency": 64, "body": BASE64}
    stream["requests"] = 1000
    (config := new_folder() / "config.toml").write_text("[workloads.interactive]\nwindow_ms = 5")
    urls = {"ours": server(), "a fixed window of 5 ms": server(f"--config={config}")}
    urls |= {"--policy none": server("--policy=none"), **{url: url for url in arguments.more}}
    cases = {name: functools.partial(bench, url, main=stream) for name, url in urls.items()}
    results = in_turns(cases, arguments.rounds)
    ours = [figures["main"]["texts_per_s"] for figures, _ in results["ours"]]
    for name, runs in results.items():
        figures = [each["main"] for each, _ in runs]
        rates = [each["texts_per_s"] for each in figures]
        print(f"{name}: {spread(rates)} texts a second; ours is {spread(np.divide(ours, rates))}×")
        for key, rank in (
            ("e2e_ms", "p50"),
            ("window_ms", "mean"),
            ("window_ms", "p99"),
            ("batch_size", "mean"),
        ):
            if figures[0][key]:
                print(f"  {key} {rank}: {spread([each[key][rank] for each in figures])}")


def lone(arguments):
    """The HTTP trip is taken as that of the least that the server can be asked: GET /health."""
    import http.client

    connection, encode = (
        http.client.HTTPConnection(server().removeprefix("http://")),
        onnx_runtime(),
    )
    body, in_steps = json.dumps({"input": QUERY, **BASE64}).encode(), []

    def ask(*request):
        connection.request(*request)
        response = connection.getresponse()
        assert response.status == 200
        if timings := json.loads(response.read()).get("timings"):
            in_steps.append(timings["prefill_ms"])

    def median_ms(work):
        return 1000 * statistics.median(seconds(work) for _ in range(300))

    cases = {
        "ours": lambda: ask("POST", "/v1/embeddings", body),
        "HTTP trip": lambda: ask("GET", "/health"),
        "ONNX Runtime": lambda: encode([QUERY], 1),
    }
    times = in_turns(
        {k: functools.partial(median_ms, v) for k, v in cases.items()}, arguments.rounds
    )
    for name, values in (times | {"ours, in its step": in_steps}).items():
        print(f"{name}: {spread(values)} ms")
    allowed = np.add(times["ONNX Runtime"], times["HTTP trip"])
    print(f"ours to ONNX Runtime and the trip: {spread(np.divide(times['ours'], allowed))}")


def beside(arguments):
    url = server("--extra-model", EMBEDDER, "--no-prefix-caching", model=CHAT)
    people = {name: STREAMS[name] | {"duration": 20, "start": 1} for name in ("chat", "query")}
    indexing = STREAMS["indexing"] | {"until_others_end": True}
    latencies, rates = defaultdict(lambda: defaultdict(list)), []
    for seed in range(arguments.rounds):
        for case, streams in {"alone": people, "beside": people | {"indexing": indexing}}.items():
            figures, requests = bench(url, seed, **streams)
            rates += [figures["indexing"]["texts_per_s"]] if case == "beside" else []
            for request in requests:
                if request["stream"] == "chat":
                    latencies["chat's first token"][case].append(request["ttft_ms"])
                    latencies["chat's gap"][case] += list(1000 * np.diff(request["chunks_s"]))
                elif request["stream"] == "query":
                    latencies["query"][case].append(request["e2e_ms"])
    for name, cases in latencies.items():
        for rank in (50, 99):
            alone, loaded = (np.percentile(cases[case], rank) for case in ("alone", "beside"))
            print(
                f"{name} p{rank} of {len(cases['alone'])}: {alone:.1f} ms alone,"
                f" {loaded:.1f} beside: {loaded / alone:.2f}×"
            )
    whole = bench(url, main=STREAMS["indexing"] | {"requests": 12})[0]["main"]["texts_per_s"]
    print(f"indexing: {spread(rates)} texts a second, and {whole:.1f} alone")


if __name__ == "__main__":
    commands = {each.__name__: each for each in (throughput, clients, lone, beside)}
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("command", choices=commands)
    parser.add_argument("more", nargs="*")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--texts", type=int, default=256)
    with stack:
        given = parser.parse_args()
        commands[given.command](given)
