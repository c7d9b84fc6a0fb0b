"""Scenarios and JSON results of version 1. The release at 2cf1f6b wrote the samples.

Users' programs read these results, so each field that they had must stay, with its type.
"""

import json

import pytest

from tests.support import DATA, run_command

SAMPLES = DATA / "version-1"
COMMANDS = {
    "bench": "--engine ouro-mini --scenario version-1/scenario.toml",
    "plan": "ouro-mini --rate 20 --requests 30 --input-tokens 8 --output-tokens 4 --slo ttft=1s"
    " --measure-seconds 1",
    "calibrate": "ouro-mini --prompts ouro-mini-prompts.jsonl --max-tokens 4",
}


def fields(value, path=""):
    """Each path to a value that is not null, with its kind."""
    if isinstance(value, dict):
        return {found for key, inner in value.items() for found in fields(inner, f"{path}.{key}")}
    if isinstance(value, list):
        return {found for inner in value for found in fields(inner, f"{path}[]")}
    return set() if value is None else {(path, "text" if isinstance(value, str) else "number")}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_result_has_every_field_of_version_1(command, tmp_path, monkeypatch):
    monkeypatch.chdir(DATA)
    run_command(command, *COMMANDS[command].split(), "--json", tmp_path / "now.json")
    now, then = (
        json.loads(path.read_text())
        for path in (tmp_path / "now.json", SAMPLES / f"{command}.json")
    )
    assert (now["format"], now["version"]) == (then["format"], then["version"])
    # Notes and findings come and go with the machine's load.
    lasting = {field for field in fields(then) if not field[0].endswith("[]")}
    assert len(lasting) > 30 and not lasting - fields(now)
