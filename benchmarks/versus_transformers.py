"""Speed against Transformers, the cost of HTTP, time to ready and resident memory.

Contenders take turns within each round, on new random prompts so that no prefix is cached. A rate
is output tokens over the time for the whole batch, prefill included.
"""

import argparse
import contextlib
import http.client
import json
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil
import torch
import transformers
from serving import launched

from depthbatch import LLM, SamplingParams
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.host import usable_cores

PROMPT_TOKENS, OUTPUT_TOKENS = 128, 64
OURS, OURS_HTTP = "depthbatch", "depthbatch, HTTP"
Prompts = list[list[int]]
Contender = Callable[[Prompts], int]  # returns how many tokens it made


def offline(llm: LLM, prompts: Prompts) -> int:
    params = SamplingParams(max_tokens=OUTPUT_TOKENS, temperature=0, ignore_eos=True)
    results = llm.generate(prompts, params, progress=False)
    return sum(len(result.outputs[0].token_ids) for result in results)


def fetch(port: int, path: str, body: dict[str, Any] | None = None) -> bytes:
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, json.dumps(body) if body else None)
        return connection.getresponse().read()


def streamed(port: int, prompts: Prompts) -> int:
    def one(prompt: list[int]) -> int:
        body = {"prompt": prompt, "max_tokens": OUTPUT_TOKENS, "temperature": 0, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        last_chunk = fetch(port, "/v1/completions", body).split(b"\n\ndata: ")[-2]
        return json.loads(last_chunk)["usage"]["completion_tokens"]

    with ThreadPoolExecutor(len(prompts)) as pool:
        return sum(pool.map(one, prompts))


def generate(model: Any, prompts: Prompts) -> int:
    ids = torch.tensor(prompts)
    lengths = {"max_new_tokens": OUTPUT_TOKENS, "min_new_tokens": OUTPUT_TOKENS}
    out = model.generate(ids, attention_mask=torch.ones_like(ids), do_sample=False, **lengths)
    return out.numel() - ids.numel()


def generate_batch(model: Any, prompts: Prompts) -> int:
    config = transformers.GenerationConfig(
        max_new_tokens=OUTPUT_TOKENS, do_sample=False, eos_token_id=-1
    )
    # Left to itself it fills the machine's memory with cache, and that would be timed.
    sizes = transformers.ContinuousBatchingConfig(num_blocks=64, max_batch_tokens=512)
    results = model.generate_batch(prompts, config, sizes, progress_bar=False)
    return sum(len(result.generated_tokens) for result in results.values())


@contextlib.contextmanager
def server(model: str) -> Iterator[tuple[int, psutil.Process]]:
    began = time.perf_counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        launched(model, Path(folder), "--speculation=off") as (url, process),
    ):
        fetch(port := urlsplit(url).port, "/health")
        print(f"Ready in {time.perf_counter() - began:.1f} s, with the kernels cached")
        yield port, process


def race(contenders: dict[str, Contender], streams: int, rounds: int) -> None:
    def rate(contender: Contender) -> float:
        prompts = [random.choices(range(100, 1000), k=PROMPT_TOKENS) for _ in range(streams)]
        time.sleep(0.3)  # the last contender's threads may still be spinning
        began = time.perf_counter()
        tokens = contender(prompts)
        if tokens != streams * OUTPUT_TOKENS:
            raise RuntimeError(f"{contender} made {tokens} tokens")
        return tokens / (time.perf_counter() - began)

    print(f"\n{streams} at once; tokens a second")
    trial = {name: rate(contender) for name, contender in contenders.items()}
    peers = [name for name in trial if name not in (OURS, OURS_HTTP)]
    for name in [name for name in peers if trial[name] < 0.6 * max(map(trial.get, peers))]:
        print(f"  {name:28} {trial[name]:7.1f}  (far behind in the warm-up round)")
        peers.remove(name)

    rates: dict[str, list[float]] = {name: [] for name in (OURS, OURS_HTTP, *peers)}
    for index in range(rounds):
        for name in reversed(rates) if index % 2 else rates:
            rates[name].append(rate(contenders[name]))
    for name, values in rates.items():
        print(f"  {name:28} {statistics.median(values):7.1f}")
    best = max(peers, key=lambda name: statistics.median(rates[name]))
    for name, base in ((OURS, best), (OURS_HTTP, OURS)):
        ratios = [a / b for a, b in zip(rates[name], rates[base], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"  {name} / {base}: {statistics.median(ratios):.2f} ({spread})")


def report_memory(model: str, port: int, front: psutil.Process) -> None:
    resident = sum(process.memory_info().rss for process in (front, *front.children()))
    weights = sum(path.stat().st_size for path in Checkpoint.open(model).weight_files())
    cache = json.loads(fetch(port, "/health"))["cache_resident_bytes"]
    parts = resident, weights, cache, resident - weights - cache
    print(
        "\nResident {:.0f} MB = weights {:.0f} + cache {:.0f} + {:.0f}".format(
            *(x / 1e6 for x in parts)
        )
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    torch.set_num_threads(usable_cores())
    transformers.logging.set_verbosity_error()
    contenders: dict[str, Contender] = {
        OURS: partial(offline, LLM(arguments.model, speculation="off"))
    }
    for dtype in ("float32", "bfloat16"):
        for method in (generate, generate_batch):
            model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=dtype)
            contenders[f"{method.__name__}, {dtype}"] = partial(method, model)
    with server(arguments.model) as (port, front):
        contenders[OURS_HTTP] = partial(streamed, port)
        for streams in arguments.streams:
            race(contenders, streams, arguments.rounds)
        report_memory(arguments.model, port, front)


if __name__ == "__main__":
    main()
