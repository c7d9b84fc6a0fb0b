"""`depthbatch explain`, with no server."""

import json
import socket

import pytest

from depthbatch.core.state import default_state_dir
from depthbatch.observe.logfiles import LogWriter
from tests.observe.helpers import explain, record


@pytest.fixture(autouse=True)
def log(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    writer = LogWriter(default_state_dir(8000) / "requests", 1 << 20)
    for each in (
        record("a", 1_700_000_000),
        record("a", 1_700_000_100, causes={"own_reply": 10, "places": 90}),
        record("odd", 1_700_000_200, status="failed", error="[red]\x1b[2J\u202e"),
    ):
        writer.write(each.to_line())
    writer.write(b"damaged\n")


def test_one_id_is_its_last_use():
    text = explain("a").stdout
    assert "90 ms of 100 ms went to waiting for a place" in text
    assert "To change it: Raise --max-num-seqs" in text
    assert "█" * 29 in text
    assert "a~1" in text
    assert json.loads(explain("a~1", "--port", 8000, "--json").stdout)["record"]["total_ms"] == 10


def test_one_id_twice_compares_its_last_two_uses():
    assert "The second took 90 ms longer." in explain("a", "a").stdout


def test_a_time_range():
    result = explain("--since", "2023-11-14T22:14Z", "--until", "1700000150")
    assert "interactive: 1 ok\n" in result.stdout
    assert "left out 1 damaged" in result.stderr
    assert "No request arrived" in explain("--since", "1h").stdout


def test_what_a_user_sent_stays_text():
    assert r"[red]\x1b[2J\u202e" in explain("odd").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("b", "there is no request 'b'"),
        ("a~2", "there is no request 'a~2'"),
        ("a b c", "not 3"),
        ("a --since 1h", "not both"),
        ("a --port 9", "cannot read a request log"),
        ("a --port 9 --state-dir .", "only one of"),
        ("--since 1h --until 2h", "is after until"),
        ("--until soon", "until takes a time"),
        ("a --url http://[", "no explanation came"),
    ],
)
def test_errors_name_their_cause(arguments, cause):
    result = explain(*arguments.split())
    assert (result.exit_code, result.stdout) == (1, "")
    assert cause in result.stderr


def test_a_server_that_is_not_there():
    with socket.socket() as unlistened:
        unlistened.bind(("127.0.0.1", 0))
        result = explain("a", "--url", f"127.0.0.1:{unlistened.getsockname()[1]}")
    assert "no explanation came from --url: Cannot connect" in result.stderr
