"""Whatever is in a file, its reader accepts it or raises an error that is written for the user."""

import contextlib
import json
import shutil

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from depthbatch import LLM
from depthbatch.core import host
from depthbatch.core.checkpoint import WEIGHT_INDEX, Checkpoint
from depthbatch.core.config import Settings
from depthbatch.core.errors import ConfigError
from depthbatch.core.options import EngineOptions
from depthbatch.engine.build import _describe
from depthbatch.frontend.template import ChatTemplate
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.models.config import Config
from depthbatch.models.families import model_for
from depthbatch.server.access import Access
from depthbatch.weights.safetensors import read_safetensors
from depthbatch.weights.stored import StoredWeights
from tests.support import DATA, GOLDEN, edited_copy

ODD = [None, True, -1, 0, 7, 1.5, "", "x", "\ud83d", "\0", [], [None], [[]], {}, {"x": None}]
SETTINGS = settings(
    max_examples=200,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
EXTRAS = {
    "generation_config.json": {"eos_token_id": [2], "stop_strings": ["a"], "max_new_tokens": 9},
    "special_tokens_map.json": {"bos_token": {"content": "<s>"}},
    "tokenizer_config.json": {
        "chat_template": [{"name": "default", "template": "{{ messages }}"}],
        "added_tokens_decoder": {"0": {"content": "<new>", "special": True}},
    },
    WEIGHT_INDEX: {"weight_map": {"a": "model.safetensors"}},
}


def spoiled(value):
    """The value with each of its parts in turn replaced by each odd one, or left out."""
    yield from ODD
    if isinstance(value, list) and value:
        yield from ([part, *value[1:]] for part in spoiled(value[0]))
    if isinstance(value, dict):
        for key in value if len(value) < 60 else list(value)[:1]:
            others = {name: part for name, part in value.items() if name != key}
            yield from (others, others | {"x": value[key]})
            yield from (value | {key: part} for part in spoiled(value[key]))


def read(folder, name):
    checkpoint = Checkpoint.open(folder)
    if name in ("config.json", "generation_config.json"):
        config = Config(checkpoint.read_json("config.json"))
        generation = Config(checkpoint.read_json("generation_config.json"))
        _describe(model_for(config), config, generation, EngineOptions(), 1)
    elif name == WEIGHT_INDEX:
        checkpoint.weight_files()
    else:
        ChatTemplate(checkpoint)
        Tokenizer(checkpoint)


@pytest.mark.parametrize(
    ("family", "name"),
    [(family, "config.json") for family in ("ouro", "huginn", "nanbeige")]
    + [("ouro", name) for name in (*EXTRAS, "tokenizer.json")],
)
def test_any_value_in_a_checkpoints_json(tmp_path, family, name):
    edited_copy(GOLDEN / family, tmp_path, name, **EXTRAS.get(name, {}))
    refused = 0
    for content in spoiled(json.loads((tmp_path / name).read_text())):
        (tmp_path / name).write_text(text := json.dumps(content))
        try:
            read(tmp_path, name)
        except ConfigError:
            refused += 1
        except BaseException as error:
            error.add_note(text[:2000])
            raise
    assert refused >= len(ODD) - 2


@pytest.mark.parametrize("name", ["../ouro/model.safetensors", "/model.safetensors", "*"])
def test_an_index_names_only_files_in_its_folder(tmp_path, name):
    shutil.copytree(GOLDEN / "ouro", tmp_path / "ouro")
    folder = edited_copy(GOLDEN / "ouro", tmp_path / "other", WEIGHT_INDEX, weight_map={"a": name})
    with pytest.raises(ConfigError, match="in the model's folder"):
        Checkpoint.open(folder).weight_files()


def test_no_code_or_pickle_of_a_checkpoint_runs(tmp_path):
    folder, trace = edited_copy(GOLDEN / "ouro", tmp_path / "model"), tmp_path / "ran"
    assert "auto_map" in Checkpoint.open(folder).read_json("config.json")
    for name in ("modeling_ouro.py", "configuration_ouro.py"):
        (folder / name).write_text(f"open({str(trace)!r}, 'w')")
    (folder / "pytorch_model.bin").write_text(f"cbuiltins\nopen\n(V{trace}\nVw\ntR.")
    LLM(folder)
    (folder / "model.safetensors").unlink()
    with pytest.raises(ConfigError, match="Only safetensors"):
        LLM(folder)
    assert not trace.exists()


def test_a_model_that_is_too_large_is_refused_before_it_is_read(monkeypatch):
    monkeypatch.setattr(host, "free_memory", lambda: 100_000)
    monkeypatch.delattr(StoredWeights, "take")
    with pytest.raises(ConfigError, match="too large: its weights take 0 MiB in bfloat16"):
        LLM(GOLDEN / "ouro")
    with pytest.raises(ConfigError, match="too large"):
        LLM(GOLDEN / "ouro", random_weights=True)


def damaged(data, edits):
    for place, length, replacement in edits:
        place %= len(data) + 1
        data = data[:place] + replacement + data[place + length :]
    return data


def edits(pieces, reach):
    piece = st.binary(max_size=3) | st.sampled_from(pieces)
    return st.lists(
        st.tuples(st.integers(0, reach), st.integers(0, 9), piece), min_size=1, max_size=3
    )


@SETTINGS
@given(edits([b"9", b"-", b"F16", b"I8", b'"'], 4000))
def test_damage_to_the_head_of_a_weights_file(tmp_path, edits):
    path = tmp_path / "model.safetensors"
    path.write_bytes(damaged((GOLDEN / "ouro/model.safetensors").read_bytes(), edits))
    with contextlib.suppress(ConfigError):
        embedding = read_safetensors([path]).take("model.embed_tokens.weight", 320, 64)
        assert embedding.floats().shape == (320, 64)


def gather(path):
    given = Settings.gather(path, {})
    return Access(given.file, given.server.api_key)


@SETTINGS
@given(edits([b"[", b"\n", b"=", b'"', b".", b"\xff\xfe", b"-1", b"[[keys]]\n"], 500))
def test_damage_to_a_configuration_file(tmp_path, monkeypatch, edits):
    monkeypatch.setenv("NIGHTLY_KEY", "sesame")
    (path := tmp_path / "a.toml").write_bytes(
        damaged((DATA / "config-v1.toml").read_bytes(), edits)
    )
    try:
        access = gather(path)
    except ConfigError as error:
        assert "sesame" not in str(error)
    else:
        assert access.default_workload in access.workloads


@pytest.mark.parametrize(
    "line",
    [
        "port = " + "9" * 5000,
        "port = 0x" + "f" * 5000,
        'state_dir = "~no-such-user/state"',
        'state_dir = "a\\u0000"',
        'keys.a.secret_file = "a\\u0000"',
        'keys.a.secret_file = "."',
        'api_key = " "',
        "port = " + "[" * 5000,
        "version = true",
    ],
    ids=lambda line: line[:32],
)
def test_values_that_python_itself_refuses(tmp_path, line):
    (path := tmp_path / "a.toml").write_text(line)
    with pytest.raises(ConfigError):
        gather(path)
