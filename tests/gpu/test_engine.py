"""Whole engines with `device="cuda"`. The interpreter is slow, so it gets a part of each case."""

import dataclasses
import json
import re

import numpy as np
import pytest
import torch

from depthbatch import LLM, SamplingParams
from depthbatch.backends.cuda import rows as words
from depthbatch.calibration.forcing import Scorer
from depthbatch.calibration.passages import Passage
from depthbatch.core.errors import ConfigError
from depthbatch.engine.runner.device.programs import Shape
from depthbatch.planning.probe import Probe
from tests.engine.test_guided import drive
from tests.gpu.compile_ahead import SHAPES
from tests.gpu.support import DEVICE, ON_GPU, needs_gpu
from tests.models.test_goldens import assert_golden, golden_runs
from tests.models.tiny import CASES, WINDOWS, assert_matches, random_prompts, tiny_model
from tests.support import GOLDEN, MINI_PROMPTS, OURO_MINI, answer, edited_copy, run

FAMILIES = ["ouro", "huginn", "nanbeige"]
USUAL = {"device": "cuda", "dtype": "float32", "speculation": "off", "max_model_len": 160}
USUAL |= {"max_num_seqs": 24 if ON_GPU else 3, "max_num_batched_tokens": 50}
REFERENCE = {"device": "cpu", "kernels": "reference"}
# One layer and one head at each stage, with random weights.
TINY = {
    "ouro": {"num_hidden_layers": 1, "layer_types": None, "total_ut_steps": 3}
    | {"num_attention_heads": 2, "num_key_value_heads": 1},
    "huginn": {"n_heads": 1, "num_key_value_heads": 1, "mean_recurrence": 3}
    | {f"n_layers_in_{part}": 1 for part in ("prelude", "recurrent_block", "coda")},
}
TINY["one loop"] = TINY["ouro"] | {"total_ut_steps": 1}


def load(model, **options):
    llm = LLM(model, **USUAL | options)
    if options.get("device") != "cpu":
        data = llm._loaded.stages.programs.cache.data
        data.fill_(np.nan if data.is_floating_point() else -1)
    return llm


def tiny(name, folder, **options):
    """On the device, and on the reference back end."""
    edited_copy(GOLDEN / ("huginn" if name == "huginn" else "ouro"), folder, **TINY[name])
    plain = REFERENCE | {"speculation": "off", "kv_cache_tokens": None}
    return [load(folder, random_weights=True, **options | more) for more in ({}, plain)]


def assert_close(results, expected, tolerance=1e-4):
    for ours, theirs in zip(results, expected, strict=True):
        [a], [b] = ours.outputs, theirs.outputs
        assert (a.token_ids, a.depths, a.finish_reason) == (b.token_ids, b.depths, b.finish_reason)
        logprobs = [[entry.logprob for entry in each.logprobs] for each in (a, b)]
        np.testing.assert_allclose(*logprobs, atol=tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_the_start_of_a_golden(family):
    prompts, params, expected = golden_runs(family)
    usable = [i for i, chosen in enumerate(params) if chosen.depth is None]
    case = min(usable, key=lambda i: (len(prompts[i]), sum(expected[i]["depths"][:3])))
    count = 1 if family == "huginn" else 3
    short = dataclasses.replace(params[case], max_tokens=count)
    wanted = {key: values[:count] for key, values in expected[case].items()}
    assert_golden(run(load(GOLDEN / family), [prompts[case]], short), [wanted])


@needs_gpu
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"policy": "continuous"},
        {"kv_cache_tokens": 100},
        {"speculation": "on"},
        {"deterministic": False},
    ],
    ids=str,
)
def test_all_goldens_cold_and_warm(family, options):
    prompts, params, expected = golden_runs(family)
    llm = load(GOLDEN / family, **options)
    for _ in range(2):
        assert_golden(run(llm, prompts, params), expected)


BASE = SamplingParams(max_tokens=40 if ON_GPU else 4, ignore_eos=True, logprobs=0, temperature=0)


def variants(*changes):
    return [dataclasses.replace(BASE, **change) for change in changes]


SMALLEST = {
    "inkling-switched": {"swa_num_attention_heads": 2, "num_attention_heads": 2},
    "qwen3_5_moe": {
        "num_hidden_layers": 2,
        "full_attention_interval": 2,
        "linear_num_value_heads": 2,
    },
    "gemma4-sharing": {
        "num_hidden_layers": 3,
        "layer_types": WINDOWS[1:4],
        "num_kv_shared_layers": 1,
        "sliding_window": 3,
    },
    "phi3-longrope": {"num_hidden_layers": 1, "original_max_position_embeddings": 6},
}


@pytest.mark.parametrize("case", CASES if ON_GPU else SMALLEST)
def test_families_match_transformers(case, tmp_path):
    model = tiny_model(case, **{} if ON_GPU else SMALLEST[case])
    model.save_pretrained(tmp_path)
    prompts, count = (random_prompts(1, 17, 130), 16) if ON_GPU else (random_prompts(5), 3)
    llm = load(tmp_path, speculation="on")
    for _ in range(1 + ON_GPU):  # the second time, from the prefix cache
        assert_matches(llm, model, prompts, count)


@pytest.mark.parametrize(
    ("name", "rule", "options"),
    [
        ("ouro", {"exit_threshold": 0.6}, {}),
        ("ouro", {}, {"speculation": "on", "replay_acceptance": [0.5], "replay_depths": [2, 3]}),
        ("huginn", {"exit_criterion": "cosine", "exit_threshold": 0.3}, {}),
        ("huginn", {"exit_threshold": 0.8, "initial_state": "zeros"}, {"policy": "continuous"}),
    ],
    ids=str,
)
def test_exits_drafts_and_penalties(name, rule, options, tmp_path):
    ours, reference = tiny(name, tmp_path, **options)
    params = variants(rule, rule | {"temperature": 1, "seed": 1, "frequency_penalty": -2})
    prompts = [list(range(5, 16)), [7]]
    results = run(ours, prompts, params)
    assert_close(results, run(reference, prompts, params))
    assert len({depth for result in results for depth in result.outputs[0].depths}) > 1
    assert any(result.timings.drafts.made for result in results) == ("speculation" in options)


def test_drafts_by_lookup_and_a_cached_prefix(tmp_path):
    ours, reference = tiny("one loop", tmp_path, speculation="on")
    [params] = variants({"logit_bias": {9: 100}, "max_tokens": 6})
    prompt = [*range(20, 34), *[9] * 5]
    results = run(ours, [prompt], params) + run(ours, [prompt], params)
    assert_close(results, run(reference, [prompt] * 2, params))
    assert (results[0].timings.drafts.kept > 0, results[1].cached_tokens) == (True, 16)


def test_prompt_scores(tmp_path):
    ours, reference = tiny("one loop", tmp_path, max_num_batched_tokens=64)
    prompt = list(range(5, 58 if ON_GPU else 12))
    [(tokens, scores, _)], [(wanted_tokens, wanted, _)] = (
        drive(llm, [prompt], BASE, scores_prompt=True) for llm in (ours, reference)
    )
    assert (tokens, len(scores)) == (wanted_tokens, len(prompt) - 1)
    np.testing.assert_allclose(scores, wanted, atol=1e-4)


def test_a_grammar_through_exits(tmp_path):
    pytest.importorskip("llguidance")
    ours, _ = tiny("ouro", tmp_path)
    [params] = variants({"temperature": 1, "seed": 3, "exit_threshold": 0.6, "max_tokens": 9})
    [(tokens, _, end)] = drive(ours, [[5]], params, grammar="start: /[a-z]=[0-9]{2}/")
    text = b"".join(map(ours._intake.tokenizer.token_bytes, tokens)).decode()
    assert (bool(re.fullmatch("[a-z]=[0-9]{2}", text)), end.reason) == (True, "stop")


@pytest.mark.parametrize("dtype", ["bfloat16", *["float32"] * ON_GPU])
def test_the_same_bits_alone_together_and_preempted(dtype, tmp_path):
    options = {"dtype": dtype, "prefix_caching": False}
    if ON_GPU:
        prompts, params = MINI_PROMPTS[:12], variants({"temperature": 1, "seed": 1}) * 12
        alone = load(OURO_MINI, **options)
        pressed = load(OURO_MINI, **options, kv_cache_tokens=300, speculation="on")
    else:
        prompts, params = [[5, 6, 7], [8]], variants({"max_tokens": 12}) * 2
        alone = pressed = tiny("one loop", tmp_path, **options, kv_cache_tokens=21)[0]
    results = run(pressed, prompts, params)
    assert any(result.timings.preemptions for result in results)
    for prompt, chosen, result in zip(prompts, params, results, strict=True):
        if ON_GPU or result.timings.preemptions:
            assert answer(result) == answer(run(alone, [prompt], chosen)[0])


def test_bfloat16_scores_text_as_the_reference_does():
    """Trained weights. The reference has the same ones, with float32 arithmetic."""
    options = {"dtype": "bfloat16", "depth": None if ON_GPU else 1}
    prompts = MINI_PROMPTS[:16] if ON_GPU else ["def main(self, x):"]
    [once] = variants({"max_tokens": 1})
    ours, reference = (
        np.concatenate([s for _, s, _ in drive(llm, prompts, once, scores_prompt=True)])
        for llm in (load(OURO_MINI, **options | more) for more in ({}, REFERENCE))
    )
    assert 0 < np.abs(ours - reference).mean() < 0.03


def losses_of(llm, passages, concurrency):
    scores, _ = Scorer(llm._loaded, concurrency).score(passages, {})
    return np.concatenate([each.losses for each in scores])


def test_calibration_s_forced_tokens(tmp_path):
    passages = [Passage((5, 6), (7, 200, 9)), Passage((8,), (3, 3))]
    ours, reference = (losses_of(llm, passages, 2) for llm in tiny("one loop", tmp_path))
    np.testing.assert_allclose(ours, reference, atol=1e-4)


@needs_gpu
@pytest.mark.parametrize("shape", ["ouro-1.4b", "llama-3.1-8b", "huginn-0125"])
def test_real_widths_decode_as_the_reference_does(shape, tmp_path):
    """Where kernels overlap, and products take each of their tiles."""
    config = json.loads((SHAPES / f"{shape}.json").read_text()) | {"vocab_size": 5000}
    config |= {"num_hidden_layers": 2, "total_ut_steps": 2, "mean_recurrence": 2}
    config |= {f"n_layers_in_{part}": 1 for part in ("prelude", "recurrent_block", "coda")}
    (tmp_path / "config.json").write_text(json.dumps(config))
    texts = np.random.default_rng(0).integers(0, 5000, (140, 8)).tolist()
    passages = [Passage(tuple(text[:5]), tuple(text[5:])) for text in texts]
    options = {"dtype": "bfloat16", "max_num_seqs": 140, "max_num_batched_tokens": 700}
    options |= {"random_weights": True, "prefix_caching": False, "max_model_len": 16}
    expected = losses_of(load(tmp_path, **options | REFERENCE), passages[:4], 4)
    for deterministic in (False, True):
        llm = load(tmp_path, **options, deterministic=deterministic)
        runs = [losses_of(llm, passages, streams) for streams in (1, 12, 30, 60, 100, 140)]
        for losses in runs:
            assert np.abs(losses[: len(expected)] - expected).mean() < 0.03
            assert np.abs(losses - runs[0]).max() <= (0 if deterministic else 0.15)


@needs_gpu
def test_plan_times_every_stage(tmp_path):
    ours, _ = tiny("huginn", tmp_path)
    assert (Probe(ours._loaded, 100).measure(0).by_rows[:, 1:] > 0).all()


def state_of(programs):
    """All that a later step could read, as bits."""
    tables = programs.tables
    parts = [programs.cache.data, programs.pool[:, :-1], programs.for_head[:-1], programs.samples]
    return [x.clone().view(torch.int32) for x in (*parts, tables.slots, tables.tokens, tables.done)]


def test_padding_touches_nothing(tmp_path):
    ours, _ = tiny("huginn", tmp_path)
    run(ours, [[5, 6]], variants({"max_tokens": 1, "depth": 1}))
    programs = ours._loaded.stages.programs
    before = state_of(programs)
    for shape, launch in programs.launchers.items():
        if ON_GPU or shape.rows == 2:
            DEVICE.write(programs.rows[: shape.rows], words.padding(shape.rows))
            launch()
    assert Shape("coda", 2, False) in programs.launchers
    assert all(map(torch.equal, state_of(programs), before))


@needs_gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_graphs_equal_eager_launches_across_bucket_edges(dtype):
    options = {"dtype": dtype, "max_num_seqs": 40, "prefix_caching": False}
    graphs, eager = load(OURO_MINI, **options), load(OURO_MINI, **options)
    eager._loaded.stages.programs.launchers = eager._loaded.stages.programs.eager()
    [params] = variants({"max_tokens": 6, "temperature": 1, "seed": 1})
    for count in (1, 2, 3, 8, 9, 16, 17, 32, 33):
        prompts = [[5 + i] * (1 + i % 12) for i in range(count)]
        ours, expected = (list(map(answer, run(llm, prompts, params))) for llm in (graphs, eager))
        assert ours == expected


def test_the_cache_takes_what_the_share_leaves(monkeypatch):
    monkeypatch.setattr(type(DEVICE), "memory", lambda self: (2**30 - 2**18, 2**31))
    loaded = load(GOLDEN / "nanbeige", gpu_memory_utilization=0.5)._loaded
    token_bytes = 2 * 3 * 2 * 2 * 16 * 4  # loops, layers, key and value, heads, size, float32
    assert loaded.layout.slots == 2 * (2**18 // token_bytes)
    with pytest.raises(ConfigError, match="0 MiB free within gpu_memory_utilization"):
        load(GOLDEN / "nanbeige", gpu_memory_utilization=0.4)
