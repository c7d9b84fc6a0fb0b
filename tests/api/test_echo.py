"""Scoring prompts, and the tokenizer's routes, as evaluation harnesses use them."""

import math

import pytest

from depthbatch import LLM, SamplingParams
from tests.support import HI, OURO_MINI

TEXT = "Once upon a time, 😀 there was<|im_end|> a"


def complete(mini, prompt, **settings):
    settings = {"temperature": 0, "echo": True, "logprobs": 1, "max_tokens": 1} | settings
    return mini.openai.completions.create(model="mini", prompt=prompt, **settings)


def tokenize(mini, **body):
    return mini.http.post("/tokenize", json=body).json()


def test_one_entry_for_each_prompt_token_and_one_generated(mini):
    prompts = [tokenize(mini, prompt=TEXT)["tokens"], [500]]
    choices = complete(mini, prompts, logit_bias={0: 100}).choices  # the end of the text
    for prompt, choice in zip(prompts, choices, strict=True):
        scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert (len(scores), scores[0], tops[0]) == (len(prompt) + 1, None, None)
        assert all(s in top.values() for s, top in zip(scores[1:], tops[1:], strict=True))
    assert (choices[0].text, choices[0].finish_reason) == (TEXT, "stop")


def test_a_reply_scored_as_a_prompt_has_its_own_logprobs_and_is_greedy(mini):
    [made] = complete(mini, [500], max_tokens=8, extra_body={"return_token_ids": True}).choices
    reply = complete(mini, [500, *made.token_ids], max_tokens=0)
    [scored] = reply.choices
    assert (scored.text, scored.logprobs) == (made.text, made.logprobs)
    assert (scored.finish_reason, reply.usage.completion_tokens) == ("length", 0)
    best = [max(top.values()) for top in scored.logprobs.top_logprobs[1:]]
    assert best == scored.logprobs.token_logprobs[1:]


def test_offsets_point_at_their_tokens(mini):
    [choice] = complete(mini, TEXT, max_tokens=4).choices
    assert choice.text.startswith(TEXT) and choice.logprobs.text_offset[-4] == len(TEXT)
    for token, offset in zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True):
        assert token.startswith("bytes:") or choice.text.startswith(token, offset)


def test_a_cached_or_long_prompt_is_scored_whole_and_finite(mini):
    prompt, settings = list(range(300, 900)), {"logprobs": 5, "extra_body": {"top_k": 1}}
    first, *others = complete(mini, prompt, temperature=1, n=2, **settings).choices
    assert complete(mini, prompt, echo=False).usage.prompt_tokens_details.cached_tokens
    others += complete(mini, prompt, **settings).choices
    assert [choice.logprobs for choice in others] == [first.logprobs] * 2
    values = [value for top in first.logprobs.top_logprobs[1:] for value in top.values()]
    assert len(first.logprobs.tokens) == 601 and len(values) >= 5 * 590
    assert all(math.isfinite(value) and -9999 <= value <= 0 for value in values)


@pytest.mark.parametrize("settings", [{"max_tokens": 3}, {"max_tokens": 0}], ids=str)
def test_streaming_changes_nothing(mini, settings):
    [whole] = complete(mini, TEXT * 20, **settings).choices
    chunks = [chunk.choices[0] for chunk in complete(mini, TEXT * 20, stream=True, **settings)]
    assert "".join(chunk.text for chunk in chunks) == whole.text
    scores = [score for c in chunks if c.logprobs for score in c.logprobs.token_logprobs]
    assert scores == whole.logprobs.token_logprobs


def test_stops_apply_to_the_reply_alone(mini):
    [plain] = complete(mini, TEXT, echo=False, logprobs=None, max_tokens=3).choices
    [echoed] = complete(mini, TEXT, logprobs=None, max_tokens=3, stop="upon").choices
    assert (echoed.text, echoed.logprobs) == (TEXT + plain.text, None)


def test_the_python_api_scores_as_the_server_does(mini):
    params = SamplingParams(max_tokens=1, logprobs=0, temperature=0)
    [result] = LLM(OURO_MINI).generate([TEXT], params, echo=True, progress=False)
    served = complete(mini, TEXT).choices[0].logprobs.token_logprobs
    assert [entry.logprob for entry in result.outputs[0].logprobs] == served


def test_the_tokenizers_routes(mini):
    found = tokenize(mini, prompt=TEXT, add_special_tokens=False)
    assert (found["count"], found["max_model_len"]) == (len(found["tokens"]), 1024)
    assert mini.http.post("/detokenize", json=found).json() == {"prompt": TEXT}
    usage = mini.openai.chat.completions.create(model="mini", messages=HI, max_tokens=1).usage
    assert tokenize(mini, messages=HI)["count"] == usage.prompt_tokens
    info = mini.http.get("/tokenizer_info").json()
    assert {info[f"{name}_token"] for name in ("bos", "eos", "pad")} == {"<|endoftext|>"}
    assert "<|im_start|>" in info["chat_template"]


@pytest.mark.parametrize(
    ("route", "body"),
    [
        ("/tokenize", {}),
        ("/tokenize", {"prompt": [1]}),
        ("/tokenize", {"prompt": "a" * 1_000_001}),
        ("/detokenize", {}),
        ("/detokenize", {"tokens": [-1]}),
        ("/detokenize", {"tokens": [2**32]}),
        ("/detokenize", {"tokens": ["a"]}),
    ],
    ids=lambda value: ascii(value)[:30],
)
def test_their_refusals(mini, route, body):
    response = mini.http.post(route, json=body)
    param = "prompt" if route == "/tokenize" else "tokens"
    assert (response.status_code, response.json()["error"]["param"]) == (400, param)
