"""The engine's side of grammars and of scoring a prompt, under pressure and beside drafts."""

import dataclasses
import re
from collections import defaultdict

import numpy as np
import pytest

from depthbatch import LLM, SamplingParams
from tests.support import GOLDEN, MINI_PROMPTS, OURO_MINI, run

pytestmark = pytest.mark.usefixtures("simulated_time")

PATTERN = r"[a-z]{40}=[0-9]{20}"


def drive(llm, prompts, params, **changes):
    """Each request's tokens, prompt scores and ending."""
    engine, tokens, scores, ends = llm._loaded.engine, defaultdict(list), defaultdict(list), {}
    requests = [llm._intake.completion(prompt, params)[0].request for prompt in prompts]
    for request in requests:
        engine.submit(dataclasses.replace(request, **changes))
    while engine.busy:
        output = engine.step()
        for part in output.prompt_scores:
            assert (part.first_position, tokens[part.id]) == (1 + len(scores[part.id]), [])
            scores[part.id] += part.samples.logprobs.tolist()
        for request_id, token in zip(output.request_ids, output.samples.tokens, strict=True):
            tokens[request_id].append(int(token))
        ends |= {finished.id: finished for finished in output.finished}
    return [(tokens[r.id], scores[r.id], ends[r.id]) for r in requests]


def test_a_grammar_holds_through_exits_preemption_and_speculation():
    params = SamplingParams(max_tokens=80, temperature=1, seed=3, exit_threshold=0.3)
    prompts, grammar = MINI_PROMPTS[:6], f"start: /{PATTERN}/"
    llm = LLM(OURO_MINI, speculation="off")
    alone = [drive(llm, [prompt], params, grammar=grammar)[0][0] for prompt in prompts]
    pressed = LLM(OURO_MINI, speculation="on", kv_cache_tokens=160)
    results = drive(pressed, prompts, params, grammar=grammar)
    assert [tokens for tokens, _, _ in results] == alone
    assert any(end.timings.preemptions for _, _, end in results)
    for tokens, _, end in results:
        text = b"".join(map(llm._intake.tokenizer.token_bytes, tokens)).decode()
        assert (bool(re.fullmatch(PATTERN, text)), end.reason) == (True, "stop")


def test_a_bad_grammar_ends_its_own_request():
    llm, params = LLM(OURO_MINI), SamplingParams(max_tokens=2, ignore_eos=True)
    [(tokens, _, end)] = drive(llm, ["def"], params, grammar="start: nothing")
    assert (tokens, end.reason, "nothing" in end.error) == ([], "error", True)
    assert run(llm, "def", params)[0].outputs[0].finish_reason == "length"


@pytest.mark.parametrize("model", [OURO_MINI, GOLDEN / "huginn"], ids=["ouro", "huginn"])
@pytest.mark.parametrize("kernels", ["native", "reference"])
def test_a_prompt_scores_as_it_was_generated_even_when_cached(model, kernels):
    llm = LLM(model, kernels=kernels, dtype="float32", max_num_seqs=2, max_num_batched_tokens=52)
    params = SamplingParams(max_tokens=56, temperature=1, seed=0, ignore_eos=True, logprobs=1)
    [written] = run(llm, [5], params)[0].outputs
    text, once = [5, *written.token_ids], dataclasses.replace(params, max_tokens=1)
    for _, scores, _ in drive(llm, [text] * 3, once, scores_prompt=True):
        expected = [entry.logprob for entry in written.logprobs]
        np.testing.assert_allclose(scores, expected, rtol=0, atol=1e-3 * (kernels == "reference"))
