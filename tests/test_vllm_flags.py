"""A command line that was written for vLLM."""

import re
import shlex
from pathlib import Path
from unittest import mock

import pytest

from depthbatch.core.config import Settings
from depthbatch.core.errors import ConfigError
from depthbatch.core.vllm_flags import FLAGS, from_vllm
from depthbatch.server import run
from tests.support import DATA, run_command

RECIPE = """--trust-remote-code --tensor-parallel-size 1 -pp=1 --enable-prefix-caching
--enable-chunked-prefill --enable-auto-tool-choice --tool-call-parser hermes
--reasoning-parser qwen3 --tensor-parallel 1
--kv-cache-dtype auto --enforce-eager --no-async-scheduling --load_format safetensors -O3
--compilation-config.level 3 --limit-mm-per-prompt '{"image": 0}' --no-enable-lora
"""


@pytest.fixture
def serve(monkeypatch):
    """Gives the model and the options that a command line would start a server with."""

    def parse(line):
        started = []
        monkeypatch.setattr("depthbatch.frontend.client.EngineProcess", mock.MagicMock())
        monkeypatch.setattr(run, "serve", lambda *arguments: started.extend(arguments))
        run_command("serve", *shlex.split(line))
        model, settings, _ = started
        return {"model": model, **vars(settings.engine), **vars(settings.server)}

    return parse


def test_flags_that_ask_for_what_we_do_anyway_change_nothing(serve, caplog):
    assert serve(f"m {RECIPE}") == serve("m")
    assert "never run a checkpoint's code" in caplog.text


@pytest.mark.parametrize(
    ("line", "changes"),
    [
        ("m --max-model-len 32k", {"max_model_len": 32_000}),
        ("m --max_model_len=32K", {"max_model_len": 32_768}),
        ("m --max-model-len 4.35k", {"max_model_len": 4350}),
        ("m --max-model-len -1", {}),
        ("m --max-num-batched-tokens 1K", {"max_num_batched_tokens": 1024}),
        ("m --dtype half", {"dtype": "bfloat16"}),
        ("m --dtype=float", {"dtype": "float32"}),
        ("m --no-enable-prefix-caching", {"prefix_caching": False}),
        ("m --no_prefix_caching --max_num_seqs 3", {"prefix_caching": False, "max_num_seqs": 3}),
        ("m --reasoning-parser openai_gptoss --tool-call-parser openai", {}),
        ("m --ssl_certfile a.pem", {"ssl_certfile": Path("a.pem")}),
        ("m -q int8", {"quantization": "int8"}),
        ("m --load-format dummy", {"random_weights": True}),
        ("""m --allowed-origins '["*"]'""", {"cors_origins": ["*"]}),
        ("--model m", {}),
        ("--port 1 --model=m", {"port": 1}),
        ("m --served-model-name a_b c --port 1", {"served_model_name": ("a_b", "c"), "port": 1}),
        ("--served-model-name a b --model m", {"served_model_name": ("a", "b")}),
        ("--served-model-name a m", {"served_model_name": "a"}),
        ("--api-key --a_b=c m", {"api_key": "--a_b=c"}),
        ("--chat-template=a_b.jinja -- m", {"chat_template": Path("a_b.jinja")}),
    ],
)
def test_flags_are_honoured(serve, line, changes):
    assert serve(line) == serve("m") | changes


@pytest.mark.parametrize("command", ["serve m", "run-batch -i in -o out"])
@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("-tp 2", "--tensor-parallel-size is not implemented, except as 1: .*--replicas"),
        ("--tokenizer_revision=a", "--tokenizer-revision .*--tokenizer"),
        ("--reasoning-parser hunyuan_a13b", "gemma4.*granite.*mistral.*openai_gptoss"),
        ("--enable-ssl-refresh", "SIGHUP"),
        ("--enable-lora", "merge the adapter"),
        ("--lora-modules a=b c=d", "merge the adapter"),
        ("--speculative-config.method mtp", "--speculation"),
        ("--generation-config vllm", "generation_config.json"),
        ("--max-model-len 1.5K", "--max-model-len: .*32K is 32,768"),
        ("--max-model-len", "needs a value"),
        ("--api-key a b --model m", r"\[keys\]"),
    ],
)
def test_what_we_cannot_honour_is_refused_with_advice(command, flags, advice):
    assert re.search(advice, run_command(*f"{command} {flags}".split(), exit_code=1).output)


def test_an_unknown_flag_or_no_model_is_a_usage_error():
    assert "No such option" in run_command("serve", "m", "--nonsense", exit_code=2).output
    assert "MODEL" in run_command("serve", "--port", "1", exit_code=2).output


def test_a_yaml_config_yields_to_the_command_line(serve, tmp_path):
    (path := tmp_path / "vllm.yaml").write_text(
        "model: m\nport: 1\nmax-model-len: 2k\ntensor-parallel-size: 1\n"
        "no-enable-prefix-caching: true\nserved-model-name: [a, b]\n"
    )
    flags = "--max-model-len 2000 --no-prefix-caching --served-model-name"
    assert serve(f"--config {path}") == serve(f"m --port 1 {flags} a b")
    assert serve(f"--config {path} --served-model-name c d") == serve(f"m --port 1 {flags} c d")
    assert serve(f"other --config {path} --port 2") == serve(f"other --port 2 {flags} a b")


@pytest.mark.parametrize(
    ("text", "cause"),
    [("- port", "must be a table"), ("a: 1\nb: 'c", "line 2"), ("1: 2", "unknown key")],
)
def test_mistakes_in_yaml_are_named(tmp_path, text, cause):
    (path := tmp_path / "vllm.yml").write_text(text)
    with pytest.raises(ConfigError, match=cause):
        Settings.gather(path, {})


def test_keywords():
    theirs = {"tensor_parallel_size": 1, "enable_prefix_caching": False, "seed": None, "depth": 2}
    assert from_vllm(theirs) == {"prefix_caching": False, "depth": 2}
    with pytest.raises(ConfigError, match="prefix_caching is given twice"):
        from_vllm(theirs | {"prefix_caching": True})


@pytest.mark.parametrize("flag", ["task", "runner"])
def test_generate_wins_over_an_embedders_files(flag):
    assert from_vllm({flag: "generate"}) == {"convert": "none"}


def test_the_help_leaves_them_out_and_the_manual_names_only_real_ones():
    help = run_command("serve", "--help").output
    assert "--root-path" in help and "--tensor-parallel-size" not in help
    page = (DATA.parents[1] / "docs/from-vllm.md").read_text()
    named = set(re.findall(r"`--([a-z-]+)", page))
    assert len(named) > 30
    assert not {
        name for name in named if name.replace("-", "_") not in FLAGS and name not in help
    } - {"model"}
