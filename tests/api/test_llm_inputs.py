"""What `LLM` takes: tools, dicts, NumPy's values, and Ctrl-C at any moment."""

import json
import sys

import numpy as np
import pytest

from depthbatch import LLM, SamplingParams
from depthbatch.core.errors import RequestError
from tests.api.test_tools import TOOLS
from tests.support import HI, answer, run
from tests.text.templates import THINKING, with_tag_tokens

SEEDED = {"max_tokens": 8, "seed": 1, "ignore_eos": True}


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    """The model that `mini` serves."""
    return LLM(with_tag_tokens(tmp_path_factory.mktemp("model"), THINKING), threads=np.int64(1))


def test_a_chat_gives_the_servers_reasoning_and_calls(llm, mini):
    [end] = mini.http.post("/tokenize", json={"prompt": "</think>"}).json()["tokens"]
    params = {"seed": 1, "n": 3, "max_tokens": 200, "logit_bias": {end: 100}, "temperature": 14}
    fields = {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False}
    fields["chat_template_kwargs"] = {"enable_thinking": True}
    [result] = llm.chat(HI, params, progress=False, **fields)
    served = mini.post("chat/completions", {"messages": HI, **params, **fields}).json()
    assert any(output.reasoning for output in result.outputs)
    for output, choice in zip(result.outputs, served["choices"], strict=True):
        [call], [served_call] = output.tool_calls, choice["message"]["tool_calls"]
        assert {"name": call.name, "arguments": call.arguments} == served_call["function"]
        assert output.reasoning == choice["message"].get("reasoning", "")
        assert (output.content, output.finish_reason) == ("", "tool_calls")
        assert call.arguments in output.text.partition("</think>")[2]


def test_a_chats_last_message_is_continued(llm):
    begun = [*HI, {"role": "assistant", "content": "def f("}]
    [chat] = llm.chat(begun, SEEDED, continue_final_message=True, progress=False)
    assert llm._intake.tokenizer.decode(chat.prompt_token_ids).endswith("assistant\ndef f(")
    assert answer(chat) == answer(run(llm, chat.prompt_token_ids, SEEDED)[0])


def test_an_effort_reaches_the_template_as_on_the_server(llm, mini):
    efforts = [{"reasoning_effort": effort} for effort in ("none", "high")]
    results = llm.chat([HI, HI], [SEEDED | effort for effort in efforts], progress=False)
    served = [mini.http.post("/tokenize", json={"messages": HI, **e}).json() for e in efforts]
    assert [result.prompt_token_ids for result in results] == [each["tokens"] for each in served]
    assert served[0] != served[1]


def test_each_prompt_has_its_own_structured_outputs(llm):
    params = [{"structured_outputs": {"choice": [word]}} for word in ("red", "green")]
    assert [result.outputs[0].text for result in run(llm, ["a", "a"], params)] == ["red", "green"]


def test_numpy_values_and_dicts_are_as_good_as_plain_params(llm):
    plain = {"max_tokens": 8, "seed": 2**63, "n": 2, "temperature": 0.5, "ignore_eos": True}
    plain |= {"logit_bias": {7: 2.0}, "stop": ["zz"], "stop_token_ids": [8, 9], "logprobs": 1}
    plain |= {"top_k": 50, "depth": 2, "priority": 1, "truncate_prompt_tokens": 2}
    from_numpy = {name: np.array(value)[()] for name, value in plain.items()}
    from_numpy |= {"logit_bias": {np.int32(7): np.float32(2)}, "temperature": np.float16(0.5)}
    prompts = [[500, 501, 502], [503, 504, 505]]
    expected = list(map(answer, run(llm, prompts, SamplingParams(**plain))))
    for params in (SamplingParams(**from_numpy), from_numpy, [plain, SamplingParams(**plain)]):
        results = run(llm, np.array(prompts), params)
        assert list(map(answer, results)) == expected
        assert json.dumps(results[0].prompt_token_ids) == "[501, 502]"


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"max_token": 8}, "no field max_token"),
        ({"max_tokens": np.float64(8.5)}, "max_tokens must be an integer"),
        ({"max_tokens": np.array([8, 9])}, "max_tokens must be an integer"),
        ({"temperature": np.float32("nan")}, "temperature must be a number"),
        (8, "must be SamplingParams or a dict"),
        (["hot"], "must be SamplingParams or a dict"),
        ([{}, {}], "1 prompts and 2 sampling_params"),
    ],
)
def test_what_is_no_sampling_params_is_named(llm, params, cause):
    with pytest.raises(RequestError, match=cause):
        run(llm, "a", params)


def calls_until_interrupt(work, count):
    """Run `work`, with Ctrl-C at its `count`th call of a function of ours."""
    calls = 0

    def trace(frame, event, argument):
        nonlocal calls
        calls += frame.f_globals.get("__name__", "").startswith("depthbatch.")
        if calls == count:
            raise KeyboardInterrupt

    previous = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(previous)
    return calls


def test_a_second_interrupt_during_the_cleaning_up_leaves_it_usable(llm, monkeypatch):
    def work():
        params = [SEEDED, {"seed": 1, "structured_outputs": {"regex": "[a-z]{5}"}}]
        return list(map(answer, run(llm, ["import os", "class A"], params)))

    expected, reset = work(), llm._loaded.reset
    work_calls, reset_calls = (calls_until_interrupt(each, -1) for each in (work, reset))

    def interrupted_reset():
        calls_until_interrupt(reset, 1 + first % reset_calls)
        raise KeyboardInterrupt

    for first in range(1, work_calls, work_calls // 30):
        with monkeypatch.context() as patch:
            patch.setattr(llm._loaded, "reset", interrupted_reset)
            calls_until_interrupt(work, first)
            calls_until_interrupt(work, -1)
        assert work() == expected
