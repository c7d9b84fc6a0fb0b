"""huggingface_hub against a hub of our own that is gated, goes away, or breaks off."""

import hashlib
import json
import re
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from depthbatch.core.checkpoint import WEIGHTS, Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.weights.gguf.checkpoint import find_gguf

OLD, NEW = "a" * 40, "b" * 40
GGUF_FILES = ["m-Q4_K_M.gguf", "m-Q4_K_S.gguf", "mmproj-Q8_0.gguf", "m-F16.gguf", "m-UD-F16.gguf"]
GGUF_FILES += [f"Q8_0/m-Q8_0-0000{part}-of-00002.gguf" for part in (1, 2)]


def files_of(commit):
    return {
        "config.json": json.dumps({"commit": commit}).encode(),
        WEIGHTS: commit.encode() * 1000,
        "chat_template.json": b"{}",
        "additional_chat_templates/tool_use.jinja": b"",
        "modeling.py": b"raise SystemExit",
        "pytorch_model.bin": b"a pickle",
        **dict.fromkeys(GGUF_FILES, b"GGUF"),
    }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, self.path.partition("?")[0]
        kind, revision, name = re.search(r"/(revision|tree|resolve)/(\w+)/?(.*)|$", path).groups()
        commit = hub.main if revision in (None, "main") else revision
        files = files_of(commit)
        if hub.fault == "silent":
            hub.closing.wait()
        elif hub.fault == "down":
            self.answer(503)
        elif "/ours/model" not in path:
            self.answer(401, **{"X-Error-Code": "RepoNotFound"})
        elif commit not in (OLD, NEW):
            self.answer(404, **{"X-Error-Code": "RevisionNotFound"})
        elif kind == "tree":
            listing = [
                {"type": "file", "path": name, "size": len(data), "oid": digest(data)}
                for name, data in files.items()
            ]
            self.answer(200, json.dumps(listing).encode())
        elif kind != "resolve":
            names = [{"rfilename": name} for name in files]
            self.answer(
                200, json.dumps({"id": "ours/model", "sha": commit, "siblings": names}).encode()
            )
        elif hub.fault == "gated":
            self.answer(403, **{"X-Error-Code": "GatedRepo"})
        else:
            hub.fetched.add(name)
            self.answer(200, files[name], ETag=digest(files[name]), **{"X-Repo-Commit": commit})

    do_HEAD = do_GET

    def answer(self, status, data=b"", **headers):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(data)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(data[:1000] if self.server.fault == "cut" else data)

    def log_message(self, *_):
        pass


def digest(data):
    return hashlib.sha1(data).hexdigest()


def only_loopback(host, *others, look_up=socket.getaddrinfo):
    assert host == "127.0.0.1", "the library has another way to learn its endpoint"
    return look_up(host, *others)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.main, hub.fault, hub.fetched, hub.closing = OLD, None, set(), threading.Event()
        url = f"http://127.0.0.1:{hub.server_port}"
        settings = {"ENDPOINT": url, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": False}
        settings |= {"HF_HUB_DISABLE_TELEMETRY": True, "HF_HUB_DISABLE_IMPLICIT_TOKEN": True}
        settings["HUGGINGFACE_CO_URL_TEMPLATE"] = url + "/{repo_id}/resolve/{revision}/{filename}"
        for name, value in settings.items():
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setattr(socket, "getaddrinfo", only_loopback)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between its retries
        threading.Thread(target=hub.serve_forever, args=[0.01]).start()
        yield hub
        hub.closing.set()
        hub.shutdown()


def weights(checkpoint):
    [path] = checkpoint.weight_files()
    return path.read_bytes()


def test_only_data_is_fetched_and_all_of_it_from_one_commit(hub):
    checkpoint = Checkpoint.open("ours/model")
    small = {"config.json", "chat_template.json", "additional_chat_templates/tool_use.jinja"}
    assert hub.fetched == small
    hub.main = NEW
    assert weights(checkpoint) == files_of(OLD)[WEIGHTS]
    assert hub.fetched == small | {WEIGHTS}
    assert Checkpoint.open("ours/model").read_json("config.json") == {"commit": NEW}


def test_a_gguf_type_fetches_its_own_files_alone_and_then_needs_no_hub(hub, monkeypatch):
    path = find_gguf("ours/model", "q4_k_m", None)
    assert hub.fetched == {path.name} == {GGUF_FILES[0]}
    assert find_gguf("ours/model", "Q8_0", None).read_bytes() == b"GGUF"
    assert hub.fetched == {path.name, *GGUF_FILES[-2:]}
    with pytest.raises(ConfigError, match="Name one: m-F16, m-UD-F16"):
        find_gguf("ours/model", "F16", None)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert find_gguf("ours/model", "Q4_K_M", None) == path


@pytest.mark.parametrize("fault", ["offline", "down", "silent"])
def test_without_the_hub_a_cached_model_starts_and_another_says_why_not(hub, monkeypatch, fault):
    weights(Checkpoint.open("ours/model"))
    hub.fault = fault
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", fault == "offline")
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 0.2)
    assert weights(Checkpoint.open("ours/model")) == files_of(OLD)[WEIGHTS]
    cause = {"offline": "HF_HUB_OFFLINE", "down": "503", "silent": "timed out"}[fault]
    with pytest.raises(ConfigError, match=f"^ours/model2 .*{cause}.*$"):
        Checkpoint.open("ours/model2")


def test_an_interrupted_download_is_an_error_and_the_next_start_ends_it(hub):
    checkpoint, hub.fault = Checkpoint.open("ours/model"), "cut"
    with pytest.raises(ConfigError, match="could not be fetched"):
        weights(checkpoint)
    assert not (checkpoint.folder / WEIGHTS).exists()
    hub.fault = None
    assert weights(Checkpoint.open("ours/model")) == files_of(OLD)[WEIGHTS]


@pytest.mark.parametrize(
    ("name", "revision", "cause"),
    [
        ("ours/model", None, "it is gated.*HF_TOKEN"),
        ("ours/other", None, "no such model"),
        ("ours/model", "v2", "no revision 'v2'"),
        ("ours/a model", None, "Repo id must"),
    ],
)
def test_refusals_name_their_cause(hub, name, revision, cause):
    hub.fault = "gated"
    with pytest.raises(ConfigError, match=cause):
        Checkpoint.open(name, revision)
