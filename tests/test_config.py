"""The configuration file."""

import pytest

from depthbatch.core.config import Settings, read_config
from depthbatch.core.errors import ConfigError
from tests.support import DATA

VERSION_1 = DATA / "config-v1.toml"


@pytest.fixture(autouse=True)
def secret(monkeypatch):
    monkeypatch.setenv("NIGHTLY_KEY", "sesame")


def test_a_version_1_file_opens_and_the_command_line_wins():
    settings = Settings.gather(VERSION_1, {"port": 1234})
    assert (settings.server.port, settings.server.state_dir) == (1234, DATA / "state")
    assert (settings.engine.max_num_seqs, settings.engine.prefix_caching) == (8, False)
    workloads = settings.file.workloads
    assert list(workloads) == ["interactive", "background", "titles"]
    assert (workloads["background"].priority, workloads["background"].min_share) == (10, 0.2)
    key = settings.file.keys["nightly-jobs"]
    assert (key.secret, key.workloads) == ("sesame", ("background",))
    assert "sesame" not in repr(settings)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_it_is_read_as_editors_save_it(tmp_path, encoding, line_end):
    path = tmp_path / "saved.toml"
    path.write_bytes(VERSION_1.read_text().replace("\n", line_end).encode(encoding))
    assert read_config(path).workloads == read_config(VERSION_1).workloads


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max_num_seq = 1", "'max_num_seq'; the nearest valid one is 'max_num_seqs'"),
        ("[workloads.a]\nwindow = 1", "'workloads.a.window'; the nearest valid one is 'window_ms'"),
        ("[workload.a]", "the nearest valid one is 'workloads'"),
        ("[workloads.a]\npriority = '1'", "workloads.a.priority must be an integer"),
        ("[workloads.a]\nwindow_ms = nan", "workloads.a: window_ms must be a number from 0"),
        ("[workloads.a]\nmax_slowdown = 0.5", "at least 1"),
        ("[workloads.a]\nmin_share = 0.9\n[workloads.b]\nmin_share = 0.5", "more than 1"),
        ("[workloads.a]\noverload_exit_threshold = 5", "needs overload_queue_ms"),
        ("[workloads.'a:b']", "the name 'a:b'"),
        ("[workloads]\npriority = 1", "workloads.priority must be a table"),
        ("default_workload = 'backgrond'", "the nearest valid one is 'background'"),
        ("[keys.a]\nsecret_env = 'NO_SUCH'", "the variable NO_SUCH is empty or not set"),
        ("[keys.a]\nsecret = 's'\nworkloads = ['bulk']", "keys.a names the unknown workload"),
        ("[keys.a]\nsecret = 's'\ntokens_per_minute = 0", "tokens_per_minute must be at least 1"),
        ("[keys.a]\nsecret = 's'\nadmin = 'no'", "keys.a.admin must be true or false"),
        ("[workloads.a]\nreasoning_depths = 2", "a.reasoning_depths must be a table"),
        ("[workloads.a]\nreasoning_depths.low = '1'", "reasoning_depths.low must be an integer"),
        ("ssl_keyfile = 'a'", "ssl_keyfile needs ssl_certfile"),
        ("ssl_certfile = 'a'\nssl_cert_reqs = 2", "needs ssl_ca_certs"),
        ("[keys.a]", "needs one of"),
        ("policy = 'fast'", "'fast' is not implemented"),
        ("threads = true", "threads must be an integer"),
        ("version = 2", "this release reads 1"),
        ("version = '1'", "version must be an integer"),
        ("state_dir = ''", "state_dir is empty"),
        ("port = ", "line 1|end of document"),
    ],
)
def test_mistakes_are_named(tmp_path, text, message):
    (path := tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ConfigError, match=message):
        Settings.gather(path, {})
