"""The offline API."""

import pickle
import subprocess
import sys

import pytest

from depthbatch import LLM, SamplingParams
from depthbatch.core.errors import RequestError
from tests.support import GOLDEN, HI, OURO_MINI, answer, run

SEEDED = SamplingParams(max_tokens=12, seed=1, ignore_eos=True)


@pytest.fixture(scope="module")
def llm():
    return LLM(OURO_MINI)


def test_every_form_of_prompt(llm):
    [text] = run(llm, "def f(", SEEDED)
    ids = text.prompt_token_ids
    results = [*run(llm, ids, SEEDED), *run(llm, ["def f(", ids], [SEEDED, SEEDED])]
    assert list(map(answer, results)) == [answer(text)] * 3
    assert run(llm, [], SEEDED) == []


def test_one_chat_or_many(llm):
    [one] = llm.chat(HI, SEEDED, progress=False)
    assert list(map(answer, llm.chat([HI, HI], SEEDED, progress=False))) == [answer(one)] * 2


def test_a_progress_bar_goes_to_stderr(llm, capsys):
    llm.generate(["a", "b"], SEEDED)
    out, err = capsys.readouterr()
    assert (out, "2/2" in err) == ("", True)


def test_a_stop_string_ends_the_work():
    llm = LLM(OURO_MINI, speculation="off")
    [whole] = run(llm, "def f(", SamplingParams(max_tokens=40, seed=1, ignore_eos=True))
    text = whole.outputs[0].text
    passes = llm._loaded.stages.meters["core"].passes
    [cut] = run(llm, "def f(", SamplingParams(seed=1, ignore_eos=True, stop=text[20:26]))
    assert cut.outputs[0].text == text[: text.index(text[20:26])]
    assert cut.outputs[0].finish_reason == "stop"
    assert llm._loaded.stages.meters["core"].passes - passes == 4 * len(cut.outputs[0].token_ids)


def test_a_bad_prompt_is_refused_before_any_runs(llm):
    with pytest.raises(RequestError, match="4096"):
        run(llm, [[1], [4096]], SEEDED)
    assert not llm._loaded.engine.busy


def test_an_interrupt_inside_a_step_leaves_it_usable(llm, monkeypatch):
    [expected] = run(llm, "def f(", SEEDED)

    def interrupt(rows):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(llm._loaded.stages, "sample", interrupt)
        with pytest.raises(KeyboardInterrupt):
            run(llm, ["import os", "class A"], SEEDED)
    assert answer(run(llm, "def f(", SEEDED)[0]) == answer(expected)


def test_a_template_that_opens_with_bos_gets_no_second_one():
    llm = LLM(GOLDEN / "huginn")
    [plain], [chat] = run(llm, "Hi", SEEDED), llm.chat(HI, SEEDED, progress=False)
    for tokens in (plain.prompt_token_ids, chat.prompt_token_ids):
        assert (tokens[0], tokens.count(314)) == (314, 1)


def test_a_request_that_can_never_fit_is_refused_and_one_that_just_fits_runs():
    llm = LLM(GOLDEN / "huginn", kv_cache_tokens=64)
    with pytest.raises(RequestError, match="64 tokens, limited by the size of the cache"):
        run(llm, [1] * 100, SEEDED)
    results = run(llm, [[1] * 63, [2] * 10], SamplingParams(ignore_eos=True))
    assert [len(result.outputs[0].token_ids) for result in results] == [1, 54]


@pytest.mark.parametrize(
    ("module", "unwanted"),
    [
        ("depthbatch.server.run", {"torch", "numba"}),
        ("depthbatch.engine.scheduler.scheduler", {"torch", "numba"}),
        ("depthbatch.cli.main", {"torch", "numba", "numpy", "fastapi"}),
        ("depthbatch.engine.build", {"fastapi", "uvicorn", "pydantic", "huggingface_hub"}),
    ],
)
def test_what_each_part_loads(module, unwanted):
    program = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not unwanted.intersection(loaded)


def test_a_stop_string_that_is_a_special_token(llm):
    params = SamplingParams(max_tokens=5, logit_bias={1: 100}, stop="<|im_start|>")
    [output] = run(llm, "def", params)[0].outputs
    assert (output.token_ids, output.finish_reason) == ([1], "stop")


def test_modules_that_moved_still_import_and_unpickle():
    from depthbatch.errors import ConfigError
    from depthbatch.llm import LLM as Former

    assert Former is LLM
    with pytest.raises(ConfigError):
        LLM("./absent")
    for module, name in [("results", "RequestOutput"), ("timeline.timings", "Timings")]:
        assert pickle.loads(f"cdepthbatch.{module}\n{name}\n.".encode()).__name__ == name
