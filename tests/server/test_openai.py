"""The two completion routes, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.server.running import wait_for
from tests.support import APPLE, HI, HI_REPLY, SMOLLM2

APPLES = {"logit_bias": {str(APPLE): 100}}


def chat(server, messages=HI, **settings):
    create = server.openai.chat.completions.create
    return create(model=SMOLLM2, messages=messages, **{"temperature": 0} | settings)


def complete(server, prompt, **settings):
    create = server.openai.completions.create
    return create(model=SMOLLM2, prompt=prompt, **{"temperature": 0} | settings)


def both_ways(server, **settings):
    """The text, finish reason and token count, which streaming must not change."""
    whole = chat(server, **settings)
    *chunks, last = chat(server, stream=True, stream_options={"include_usage": True}, **settings)
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    result = text, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens
    [choice] = whole.choices
    assert result == (choice.message.content, choice.finish_reason, whole.usage.completion_tokens)
    return result


def test_hi(server):
    reply = chat(server)
    assert (reply.choices[0].message.content, reply.usage.prompt_tokens) == (HI_REPLY, 31)
    assert reply.id == reply._request_id
    assert chat(server).usage.prompt_tokens_details.cached_tokens == 16
    assert [model.id for model in server.openai.models.list()] == [SMOLLM2]
    assert server.openai.models.retrieve(SMOLLM2).max_model_len == 8192


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, (HI_REPLY, "stop", 10)),
        ({"stop": "le ap", **APPLES}, (" app", "stop", 2)),
        ({"stop": ["zzz", "ppl"], **APPLES}, (" a", "stop", 1)),
        ({"stop": "ppl", "max_tokens": 1, **APPLES}, (" a", "stop", 1)),
        ({"stop": " help me", "max_tokens": 6}, ("Hello! How can I help", "length", 6)),
        ({"max_completion_tokens": 3, **APPLES}, (" apple" * 3, "length", 3)),
        ({"stop": "ppl", "extra_body": {"min_tokens": 3}, **APPLES}, (" apple apple a", "stop", 3)),
        ({"extra_body": {"stop_token_ids": [APPLE]}, **APPLES}, ("", "stop", 1)),
        ({"logit_bias": {"10813": 100}, "max_tokens": 2}, ("\ufffd\ufffd", "length", 2)),
        ({"max_tokens": 8161}, (HI_REPLY, "stop", 10)),
        ({"temperature": 1e-30}, (HI_REPLY, "stop", 10)),
        ({"temperature": 1, "top_p": 1e-9}, (HI_REPLY, "stop", 10)),
        ({"temperature": 2, "extra_body": {"top_k": 1}}, (HI_REPLY, "stop", 10)),
        ({"temperature": 2, "extra_body": {"min_p": 1}}, (HI_REPLY, "stop", 10)),
    ],
    ids=str,
)
def test_endings(server, settings, expected):
    assert both_ways(server, **settings) == expected


def test_length_defaults(server):
    assert both_ways(server, stop=" apple" * 20, **APPLES) == ("", "stop", 20)
    assert complete(server, "a", **APPLES).usage.completion_tokens == 16


@pytest.mark.parametrize("extra", [{"ignore_eos": True}, {"min_tokens": 12}], ids=str)
def test_running_past_the_end_of_the_turn(server, extra):
    assert both_ways(server, max_tokens=12, extra_body=extra)[1:] == ("length", 12)


def test_chunk_order(server):
    body = {"messages": HI, "n": 2, "max_tokens": 3, "logit_bias": {"10813": 100}, "stream": True}
    response = server.post("chat/completions", body | {"stream_options": {"include_usage": True}})
    assert response.headers["content-type"] == "text/event-stream"
    *events, done, nothing = response.text.split("\n\n")
    assert (done, nothing) == ("data: [DONE]", "")
    *chunks, last = [json.loads(event.removeprefix("data: ")) for event in events]
    assert (last["choices"], last["usage"]["completion_tokens"]) == ([], 6)
    assert {(c["id"], c["object"]) for c in [*chunks, last]} == {
        (response.headers["x-request-id"], "chat.completion.chunk")
    }
    assert [chunk["choices"][0]["index"] for chunk in chunks[:2]] == [0, 1]
    for index in (0, 1):
        first, *others = [c["choices"][0] for c in chunks if c["choices"][0]["index"] == index]
        assert first["delta"]["role"] == "assistant"
        assert not any("role" in choice["delta"] for choice in others)
        assert [c["finish_reason"] for c in [first, *others]] == [None] * len(others) + ["length"]


def test_the_clients_stream_helper(server):
    with server.openai.chat.completions.stream(model=SMOLLM2, messages=HI, temperature=0) as stream:
        assert stream.get_final_completion().choices[0].message.content == HI_REPLY


def test_timings_add_up_in_the_response_and_the_last_chunk(server):
    for timings in (chat(server).timings, list(chat(server, stream=True))[-1].timings):
        parts = "window_ms", "queue_ms", "prefill_ms", "decode_ms", "paused_ms", "other_ms"
        assert sum(timings[part] for part in parts) == pytest.approx(timings["total_ms"])
        assert 0 < timings["prefill_ms"] <= timings["ttft_ms"] <= timings["total_ms"]
        assert (timings["mean_depth"], timings["batch_size"]["max"]) == (1, 1)


def test_chat_logprobs(server):
    entries = chat(server, logprobs=True, top_logprobs=3).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == HI_REPLY + "<|im_end|>"
    for entry in entries:
        best, second, third = entry.top_logprobs
        assert (entry.token, entry.logprob) == (best.token, best.logprob)
        assert 0 >= best.logprob >= second.logprob >= third.logprob
    chunks = [c.choices[0] for c in chat(server, logprobs=True, top_logprobs=3, stream=True)]
    assert [entry for c in chunks if c.logprobs for entry in c.logprobs.content] == entries


def test_completion_from_text_or_ids_with_logprobs(server):
    settings = {"max_tokens": 3, "logprobs": 1, "extra_body": {"return_token_ids": True}, **APPLES}
    [choice] = complete(server, " apple", **settings).choices
    assert complete(server, [APPLE], **settings).choices == [choice]
    assert (choice.text, choice.token_ids, choice.depths) == (" apple" * 3, [APPLE] * 3, [1] * 3)
    assert (choice.logprobs.tokens, choice.logprobs.text_offset) == ([" apple"] * 3, [0, 6, 12])
    assert [top[" apple"] for top in choice.logprobs.top_logprobs] == choice.logprobs.token_logprobs
    chunks = complete(server, " apple", stream=True, **settings)
    assert [token for chunk in chunks for token in chunk.choices[0].token_ids] == [APPLE] * 3


def test_several_prompts_and_choices(server):
    settings = {"n": 2, "temperature": 1.5, "seed": 3, "max_tokens": 6}
    both = complete(server, [[500, 501], [600]], **settings)
    texts = [choice.text for choice in both.choices]
    assert ([c.index for c in both.choices], both.usage.prompt_tokens) == ([0, 1, 2, 3], 3)
    assert len(set(texts)) == 4
    assert [choice.text for choice in complete(server, [600], **settings).choices] == texts[2:]


def test_concurrent_requests_share_steps_and_keep_their_own_settings(server):
    kinds = [APPLES, {"presence_penalty": 2}, {"temperature": 1, "seed": 7}, {"temperature": 1e-30}]

    def ask(index):
        settings = {"max_tokens": 10 + 4 * (index % 4), "extra_body": {"ignore_eos": True}}
        return chat(server, logprobs=True, **settings, **kinds[index % 4])

    alone = [ask(index).choices for index in range(4)]
    # Every seat is taken until all are waiting, so they meet however slowly they are sent.
    endless = {"prompt": [5], "n": 8, "max_tokens": 8000, "ignore_eos": True}
    with ThreadPoolExecutor(12) as pool:
        with server.send_and_hold("completions", endless):
            wait_for(lambda: server.load()["running"] == 8)
            replies = pool.map(ask, range(12))
            wait_for(lambda: server.load()["waiting"] == 12)
        together = list(replies)
    assert [reply.choices for reply in together] == alone * 3
    assert max(reply.timings["batch_size"]["max"] for reply in together) > 2


def test_message_shapes(server):
    def prompt_tokens(*messages):
        return chat(server, list(messages), max_tokens=1).usage.prompt_tokens

    assert prompt_tokens({"role": "user", "content": [{"type": "text", "text": "Hi"}]}) == 31
    developer, system = ({"role": role, "content": "Be brief."} for role in ("developer", "system"))
    assert prompt_tokens(developer, *HI) == prompt_tokens(system, *HI) < 31
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    turn = {"role": "assistant", "content": None, "tool_calls": [call]}
    assert prompt_tokens(*HI, turn, {"role": "tool", "tool_call_id": "1", "content": "3"}) > 31


def test_a_template_that_ignores_tools_still_gets_them_called(server):
    parameters = {"properties": {"city": {"type": "string"}}, "required": ["city"]}
    tool = {"type": "function", "function": {"name": "weather", "parameters": parameters}}
    messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
    [choice] = chat(server, messages, tools=[tool], tool_choice=tool, max_tokens=80).choices
    [call] = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["city"] == "Oslo"


def test_an_unknown_model(server):
    with pytest.raises(openai.NotFoundError) as caught:
        server.openai.chat.completions.create(model="other", messages=HI)
    assert (caught.value.code, caught.value.type) == ("model_not_found", "invalid_request_error")
