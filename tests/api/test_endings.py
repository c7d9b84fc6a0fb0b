"""What a client is told when the engine fails its request, or cuts its depth."""

import openai
import pytest
from safetensors.torch import load_file, save_file

from depthbatch import LLM, SamplingParams
from tests.server.running import serving
from tests.support import HI, OURO_MINI, edited_copy, run

POISON = 700
CONFIG = """
served_model_name = "mini"
max_num_seqs = 1
threads = 1
[workloads.interactive]
overload_queue_ms = 1
overload_exit_threshold = 0.3
"""


@pytest.fixture(scope="module")
def damaged(tmp_path_factory):
    """A model for which one token's embedding is NaN."""
    folder = edited_copy(OURO_MINI, tmp_path_factory.mktemp("damaged"))
    weights = load_file(OURO_MINI / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = float("nan")
    save_file(weights, folder / "model.safetensors")
    (folder / "config.toml").write_text(CONFIG)
    return folder


@pytest.fixture(scope="module")
def server(damaged):
    with serving(damaged, "--config", str(damaged / "config.toml")) as running:
        yield running


def test_a_grammar_that_fails_in_the_engine_is_the_clients_error(mini):
    extra = {"chat_template_kwargs": {"grammar": "start: nowhere"}}
    settings = {"model": "mini", "messages": HI, "extra_body": extra}
    with pytest.raises(openai.BadRequestError, match=r"could not be followed.*nowhere") as caught:
        mini.openai.chat.completions.create(**settings)
    assert caught.value.code == "grammar_failed"
    with pytest.raises(openai.APIError, match="could not be followed"):
        list(mini.openai.chat.completions.create(**settings, stream=True))


@pytest.mark.parametrize("settings", [{}, {"echo": True, "logprobs": 2}], ids=str)
def test_logits_that_are_not_finite_are_the_servers_error(server, settings):
    create, settings = server.openai.completions.create, {"model": "mini", "seed": 1, **settings}
    with pytest.raises(openai.InternalServerError, match="logits were not finite"):
        create(prompt=[500, POISON, 500], **settings)
    with pytest.raises(openai.APIError, match="logits were not finite"):
        list(create(prompt=[500, POISON, 500], stream=True, **settings))
    assert create(prompt=[500, 501], max_tokens=1, **settings).usage.completion_tokens == 1


def test_the_python_api_gives_the_cause_and_the_other_answers(damaged):
    bad, good = run(LLM(damaged), [[POISON], [500]], SamplingParams(max_tokens=1, temperature=0))
    assert (bad.outputs[0].finish_reason, good.outputs[0].error) == ("error", None)
    assert "not finite" in bad.outputs[0].error


def test_a_threshold_that_overload_moved_is_reported_and_reproduces_the_answer(server):
    body = {"prompt": [500], "max_tokens": 40, "temperature": 0, "ignore_eos": True}
    body |= {"return_token_ids": True, "logit_bias": {POISON: -100}}
    *_, last = server.post("completions", body | {"n": 4}).json()["choices"]
    assert last.pop("exit_threshold") == 0.3 and min(last["depths"]) < 4
    [again] = server.post("completions", body | {"exit_threshold": 0.3}).json()["choices"]
    assert again == last | {"index": 0}
