"""The parts of `gpu.py`: real shapes with random bfloat16 weights, in-process, greedy."""

import dataclasses
import importlib.util
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import deque
from functools import partial
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import torch
import triton

from depthbatch.backends.cuda.device import copy_bandwidth, open_device
from depthbatch.bench.gain import possible_gain
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.options import EngineOptions
from depthbatch.core.params import SamplingParams
from depthbatch.core.requests import make_request
from depthbatch.core.workloads import BUILT_IN, INTERACTIVE, Workload
from depthbatch.engine.build import LoadedEngine, build_engine

SMOKE = triton.knobs.runtime.interpret
ROUNDS = 1 if SMOKE else 3
# Output tokens a second, by card and streams.
TARGETS = {
    "ouro-1.4b": {
        "H100": {1: 160, 16: 1720, 64: 5260, 256: 9660},
        "H200": {1: 190, 16: 1990, 64: 6300, 256: 12450},
    },
    "llama-3.1-8b": {"H100": {1: 145, 32: 2250, 128: 4100}, "H200": {1: 185, 32: 2800, 128: 4800}},
}
TINY = {"vocab_size": 64, "intermediate_size": 16, "hidden_size": 16, "n_embd": 16}
TINY |= {"total_ut_steps": 2, "mean_recurrence": 2}
TINY |= dict.fromkeys(["num_hidden_layers", "num_attention_heads", "num_key_value_heads"], 1)
TINY |= {f"n_layers_in_{part}": 1 for part in ("prelude", "recurrent_block", "coda")}
TINY |= {"n_heads": 1, "num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16}
_ids = itertools.count()


def report(**result) -> None:
    print("RESULT", json.dumps(result))


def load(shape: str, beside: LoadedEngine | None = None, **options) -> LoadedEngine:
    config = json.loads((Path(__file__).parent / "shapes" / f"{shape}.json").read_text())
    usual = {"max_num_seqs": 256, "max_num_batched_tokens": 2048, "max_model_len": 1024}
    options = usual | {"speculation": "off"} | options
    if SMOKE:
        config |= TINY
        options |= {
            "max_num_seqs": 2,
            "max_num_batched_tokens": 4,
            "max_model_len": 64,
            "kv_cache_tokens": 64,
        }
    settings = EngineOptions(
        device="cuda",
        dtype="float32" if SMOKE else "bfloat16",
        random_weights=True,
        prefix_caching=False,
        **options,
    )
    began, workloads = time.perf_counter(), BUILT_IN | {INTERACTIVE: Workload(window_ms=0)}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        loaded = build_engine(Checkpoint.open(folder), settings, beside and beside.model, workloads)
    print(f"{loaded.summary}: ready in {time.perf_counter() - began:.0f} s")
    return loaded


def read_meters(loaded: LoadedEngine) -> dict:
    return {name: dataclasses.asdict(meter) for name, meter in loaded.stages.meters.items()}


def since(before: dict, after: dict) -> dict:
    counters = ("passes", "rows", "seconds", "expert_bytes")
    return {s: {key: after[s][key] - before[s][key] for key in counters} for s in after}


def burst(loaded: LoadedEngine, streams: int, inputs: int, outputs: int, **sampling) -> dict:
    """Sends all at once. `decoding` is from the last first token to the first end."""
    if SMOKE:
        streams, inputs, outputs = min(streams, 2), 1, 4
    params = SamplingParams(**{"temperature": 0} | sampling, max_tokens=outputs, ignore_eos=True)
    prompts = np.random.default_rng(0).integers(0, loaded.info.vocabulary, (streams, inputs))
    requests = [make_request(next(_ids), p, params, loaded.info) for p in prompts.tolist()]
    engine, start, began = loaded.engine, read_meters(loaded), time.perf_counter()
    for request in requests:
        engine.submit(request)
    unstarted, ends, marks, tokens = {request.id for request in requests}, [], [], 0
    while engine.busy:
        output = engine.step()
        tokens += len(output.request_ids)
        ends += output.finished
        if unstarted:
            unstarted.difference_update(output.request_ids.tolist())
        if not unstarted and len(marks) == bool(ends):
            marks.append((time.perf_counter(), tokens, read_meters(loaded)))
    seconds = time.perf_counter() - began
    if tokens != streams * outputs:
        raise RuntimeError(f"{tokens} tokens came, and requests ended {[e.reason for e in ends]}")
    busy = sum(stage["seconds"] for stage in since(start, read_meters(loaded)).values())
    figures = {"tokens_per_s": tokens / seconds, "idle_share": 1 - busy / seconds}
    figures["preemptions"] = sum(end.timings.preemptions for end in ends)
    if len(marks) == 2:
        (t0, n0, m0), (t1, n1, m1) = marks
        figures |= {"decoding_tokens_per_s": (n1 - n0) / (t1 - t0), "decoding": since(m0, m1)}
        figures["decoding_tokens"] = n1 - n0
    return figures


def interleaved(*calls) -> list[dict]:
    """Each call's run of median speed, with the speeds of all. The first round only warms up."""
    rounds = [[call() for call in calls] for _ in range(ROUNDS + (not SMOKE))][-ROUNDS:]
    chosen = []
    for runs in zip(*rounds, strict=True):
        speeds = [run["tokens_per_s"] for run in runs]
        chosen.append(runs[speeds.index(statistics.median_low(speeds))] | {"rounds": speeds})
    return chosen


def kernel_times(call) -> list[dict]:
    kind = torch.profiler.ProfilerActivity.CPU if SMOKE else torch.profiler.ProfilerActivity.CUDA
    with torch.profiler.profile(activities=[kind]) as profile:
        call()
    events = sorted(profile.key_averages(), key=lambda event: -event.self_device_time_total)
    return [
        {"kernel": event.key[:100], "calls": event.count, "us": event.self_device_time_total}
        for event in events[:15]
    ]


def throughput(shape: str, inputs: int, outputs: int, **options) -> LoadedEngine:
    counts, card = list(TARGETS[shape]["H100"])[: 1 if SMOKE else None], open_device().name
    targets = next((each for name, each in TARGETS[shape].items() if name in card), {})
    options["kv_cache_tokens"] = max(counts) * (inputs + outputs + 16)
    usual = load(shape, **options)
    loose = load(shape, usual, deterministic=False, **options)
    for count in counts:
        run, other = interleaved(
            *(partial(burst, engine, count, inputs, outputs) for engine in (usual, loose))
        )
        report(
            work=f"{shape}, {inputs} in, {outputs} out",
            card=card,
            streams=count,
            tokens_per_s=run["tokens_per_s"],
            target=targets.get(count),
            idle_share=run["idle_share"],
            idle_target=0.03,
            cost_of_determinism=1 - run["tokens_per_s"] / other["tokens_per_s"],
            details=[run, other],
        )
    for count in {counts[0], counts[-1]}:
        times = kernel_times(partial(burst, usual, count, inputs, 16))
        report(work="profile", streams=count, details=times)
    return usual


def ouro() -> None:
    throughput("ouro-1.4b", 64, 64)


def llama() -> None:
    loaded = throughput("llama-3.1-8b", 512, 128, max_model_len=16384)
    one, many, drawn, long = interleaved(
        partial(burst, loaded, 1, 8, 64),
        partial(burst, loaded, 32, 8, 64),
        partial(burst, loaded, 32, 8, 64, temperature=0.7, top_k=20, top_p=0.8, seed=0),
        partial(burst, loaded, 1, 16000, 32),
    )
    speed, streams = "decoding_tokens_per_s", 2 if SMOKE else 32
    ratio = streams * one[speed] / many[speed]
    report(work=f"a step of {streams} streams over one of 1", ratio=ratio, target=1.2)
    report(work="a step with top-k and top-p over a greedy one", ratio=many[speed] / drawn[speed])
    report(work="a step at 16,000 tokens over a short one", ratio=one[speed] / long[speed])


def quantized(kind: str, targets: dict[int, float]) -> None:
    sizes = {"max_num_seqs": max(targets), "kv_cache_tokens": max(targets) * 656}
    engines = [load("llama-3.1-8b", quantization=each, **sizes) for each in (None, kind)]
    for count, target in targets.items():
        wide, narrow = interleaved(*(partial(burst, each, count, 512, 128) for each in engines))
        report(
            work=f"llama-3.1-8b in {kind}, 512 in, 128 out",
            streams=count,
            tokens_per_s=narrow["tokens_per_s"],
            over_bfloat16=narrow["tokens_per_s"] / wide["tokens_per_s"],
            target=target,
            details=[wide, narrow],
        )


def int8() -> None:
    quantized("int8", {1: 1.0, 32: 1.0})


def fp8() -> None:
    quantized("fp8", {1: 1.5, 128: 1.3})


def int4() -> None:
    quantized("int4", {1: 2.2})


def experts() -> None:
    """The limit counts weights alone, so the contexts are short."""
    loaded = load("qwen3-30b-a3b", max_num_seqs=64, kv_cache_tokens=64 * 96)
    bandwidth = copy_bandwidth(open_device(), 1 << (16 if SMOKE else 30))
    for count in (1, 64):
        [run] = interleaved(partial(burst, loaded, count, 8, 64))
        stages, meters = run["decoding"], loaded.stages.meters
        read = sum(
            s["passes"] * meters[n].weight_bytes + s["expert_bytes"] for n, s in stages.items()
        )
        seconds = run["decoding_tokens"] / run["decoding_tokens_per_s"]
        report(
            work="qwen3-30b-a3b, 8 in, 64 out",
            streams=count,
            tokens_per_s=run["decoding_tokens_per_s"],
            share_of_limit=read / bandwidth / seconds,
            target=0.7,
            details=[run],
        )


def exits() -> None:
    for shape, depths in (("ouro-1.4b", [1, 2, 3, 4]), ("huginn-0125", [4, 8, 12, 16, 20, 24])):
        options = {"max_num_seqs": 64, "kv_cache_tokens": 64 * 96}
        full = load(shape, **options)
        early = load(shape, full, replay_depths=[1] if SMOKE else depths, **options)
        deep, shallow = interleaved(*(partial(burst, e, 64, 8, 64) for e in (full, early)))
        gain = shallow["decoding_tokens_per_s"] / deep["decoding_tokens_per_s"]
        possible = possible_gain(deep["decoding"], shallow["decoding"])
        report(
            work=f"{shape}, 64 streams, replayed exits at {early.options.replay_depths}",
            gain=gain,
            share_of_attainable=gain / possible["attainable"],
            target=0.9,
            idle_share=shallow["idle_share"],
            details=[possible, deep, shallow],
        )
        del full, early


def drafts() -> None:
    """Drafts that hold as often as Ouro's published ones, and drafts that never hold."""
    sizes = {"max_num_seqs": 16, "max_num_batched_tokens": 128, "kv_cache_tokens": 2048}
    plain = load("ouro-1.4b", **sizes)
    for rates in ([0.56, 0.86, 0.95], [0]):
        auto = load("ouro-1.4b", plain, speculation="auto", replay_acceptance=rates, **sizes)
        for count in (1, 16):
            off, on = interleaved(*(partial(burst, e, count, 16, 64) for e in (plain, auto)))
            report(
                work=f"ouro-1.4b, speculation auto over off, replayed agreement of {rates}",
                streams=count,
                ratio=on["tokens_per_s"] / off["tokens_per_s"],
                details=[off, on],
            )


def chats_beside_bulk(loaded: LoadedEngine, chats: int, bulk: int) -> dict:
    """Chats of 40 in and 24 out come at random, while `bulk` requests of 500 and 16 stay open."""
    random, engine = np.random.default_rng(0), loaded.engine
    began = time.perf_counter()
    due = deque(began + np.cumsum(random.exponential(0.3, chats)))
    ends_at, open_bulk, bulk_tokens = began + (0 if chats else 4), set(), 0
    times: dict[int, list[float]] = {}  # of each chat's arrival, and of its tokens

    def submit(inputs: int, outputs: int, workload: str) -> int:
        inputs, outputs = (2, 2) if SMOKE else (inputs, outputs)
        params = SamplingParams(
            temperature=0, max_tokens=outputs, ignore_eos=True, workload=workload
        )
        prompt = random.integers(0, loaded.info.vocabulary, inputs).tolist()
        engine.submit(request := make_request(next(_ids), prompt, params, loaded.info))
        return request.id

    def listen() -> None:
        while due and due[0] <= time.perf_counter():
            times[submit(40, 24, INTERACTIVE)] = [due.popleft()]

    engine.listen, answered = listen, 0
    while answered < chats or time.perf_counter() < ends_at:
        listen()
        while len(open_bulk) < bulk:
            open_bulk.add(submit(500, 16, "background"))
        output = engine.step()
        for request_id in output.request_ids.tolist():
            if request_id in times:
                times[request_id].append(time.perf_counter())
            else:
                bulk_tokens += 1
        answered += sum(end.id in times for end in output.finished)
        open_bulk.difference_update(end.id for end in output.finished)
    figures = {"bulk_tokens_per_s": bulk_tokens / (time.perf_counter() - began)}
    for request_id in open_bulk:
        engine.abort(request_id)
    while engine.busy:
        engine.step()
    spans = [1000 * np.diff(each) for each in times.values()]
    for name, part in (("first_token", slice(1)), ("gap", slice(1, None))) if chats else ():
        values = np.concatenate([each[part] for each in spans])
        figures |= {f"{name}_p{p}_ms": np.percentile(values, p) for p in (50, 90, 99)}
    return figures


def chat() -> None:
    """The `continuous` policy has no groups of layers, and keeps bulk steps short instead."""
    sizes, chats, bulk = {"kv_cache_tokens": 64 * 640}, *((1, 1) if SMOKE else (40, 40))
    stepping = load("llama-3.1-8b", **sizes)
    for loaded in (stepping, load("llama-3.1-8b", stepping, policy="continuous", **sizes)):
        [whole] = interleaved(partial(burst, loaded, bulk, 500, 16))  # it also learns the costs
        alone, beside, bulk_alone = (
            chats_beside_bulk(loaded, *counts) for counts in ((chats, 0), (chats, bulk), (0, bulk))
        )
        targets = {"first_token_p90_ms": 1.2, "first_token_p99_ms": 1.3, "gap_p99_ms": 1.4}
        report(
            work=f"llama-3.1-8b under {loaded.options.policy}, chat beside bulk over chat alone",
            ratios={name: beside[name] / alone[name] for name in targets},
            targets=targets,
            bulk_tokens_per_s=[beside["bulk_tokens_per_s"], bulk_alone["bulk_tokens_per_s"]],
            burst_tokens_per_s=whole["tokens_per_s"],
            burst_idle_share=whole["idle_share"],
            details=[alone, beside],
        )


def memory() -> None:
    """A cache of the default size, and a load that overfills it."""
    loaded, device = load("ouro-1.4b"), open_device()
    (before, total), tokens = device.memory(), loaded.layout.slots // loaded.layout.loops
    inputs = max(1, min(tokens // 256 - 32, 900))
    run = burst(loaded, 256, inputs, 96, temperature=1, top_p=0.9, logprobs=2, presence_penalty=1)
    report(
        work="a full cache",
        cache_tokens=tokens,
        share_in_use=before / total,
        growth_mib=(device.memory()[0] - before) / 2**20,
        preemptions=run["preemptions"],
    )


def machine() -> None:
    device = open_device()
    report(
        card=device.name,
        processors=device.processors,
        torch=torch.__version__,
        triton=triton.__version__,
        copy_bytes_per_s=copy_bandwidth(device, 1 << (16 if SMOKE else 30)),
    )


def tests() -> None:
    chosen = ["tests/gpu/test_sampler.py", "-k", "finite"] if SMOKE else ["tests/gpu"]
    workers = ["-n", "auto"] if importlib.util.find_spec("xdist") and not SMOKE else []
    with tempfile.NamedTemporaryFile() as file:
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={file.name}"]
        code = subprocess.call([*command, *workers, *chosen])
        suite = ElementTree.parse(file.name).find("testsuite")
    failures = {
        case.get("name"): (fault.text or "")[-2000:]
        for case in suite
        for fault in case
        if fault.tag in ("failure", "error")
    }
    counts = {key: int(suite.get(key)) for key in ("tests", "failures", "errors", "skipped")}
    report(**counts, details=failures)
    sys.exit(code)


PARTS = machine, tests, ouro, llama, exits, drafts, memory, int8, experts, fp8, int4, chat

if __name__ == "__main__":
    {part.__name__: part for part in PARTS}[sys.argv[1]]()
