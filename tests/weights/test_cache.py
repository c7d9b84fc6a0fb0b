"""Packed weights are kept and mapped, and nothing that befalls their folder changes an answer."""

import errno
import fcntl
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import psutil
import pytest
from safetensors.numpy import load_file, save_file

from depthbatch import LLM, SamplingParams
from depthbatch.backends.cpu import packing
from depthbatch.core.errors import ConfigError
from depthbatch.weights.cache import BLOCK_BYTES, WeightCache
from tests.support import GOLDEN, answer, run

OURO = GOLDEN / "ouro"
GREEDY = SamplingParams(max_tokens=6, temperature=0, ignore_eos=True, logprobs=2)
LIMIT = "DEPTHBATCH_WEIGHT_CACHE_GB"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache/depthbatch/weights"


def start(model=OURO, **options):
    """The model's answer, and whether it had to pack its weights."""
    fill = packing.PackedMatrix.fill
    with mock.patch.object(packing.PackedMatrix, "fill", autospec=True, side_effect=fill) as spy:
        llm = LLM(model, device="cpu", **options)
    return answer(run(llm, [7, 8, 9], GREEDY)[0]), spy.called


@pytest.fixture(scope="module")
def expected():
    with mock.patch.dict(os.environ, {LIMIT: "0"}):
        return start()[0]


def files(folder):
    return sorted(path for path in folder.iterdir() if path.name != "lock")


@pytest.mark.parametrize("family", ["ouro", "huginn"])
def test_each_number_type_is_packed_once(folder, monkeypatch, family):
    kinds = [{"dtype": "float32"}, {"dtype": "bfloat16"}, {"quantization": "int8"}]
    monkeypatch.setenv(LIMIT, "0")
    answers = [start(GOLDEN / family, **kind)[0] for kind in kinds]
    assert not folder.exists()
    monkeypatch.delenv(LIMIT)
    for packs in (True, False):
        assert [start(GOLDEN / family, **kind) for kind in kinds] == [(a, packs) for a in answers]
    assert len(files(folder)) == 3


def test_even_the_first_start_maps_the_file(folder):
    llm = LLM(OURO, device="cpu")
    assert str(*files(folder)) in {region.path for region in psutil.Process().memory_maps()}
    del llm


def test_a_changed_checkpoint_is_packed_again_though_its_size_and_date_are_the_same(
    tmp_path, monkeypatch
):
    model = shutil.copytree(OURO, tmp_path / "model")
    path, (first, _) = model / "model.safetensors", start(model)
    tensors = {name: tensor.copy() for name, tensor in load_file(path).items()}
    save_file(tensors, path)
    start(model)
    before = path.stat()
    tensors["lm_head.weight"] *= -1
    save_file(tensors, path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    second, _ = start(model)
    monkeypatch.setenv(LIMIT, "0")
    assert second == start(model)[0] != first


def test_another_version_of_the_packing_packs_again(tmp_path, monkeypatch, expected):
    start()
    edited = tmp_path / "packing.py"
    edited.write_bytes(Path(packing.__file__).read_bytes() + b"\n")
    monkeypatch.setattr(packing, "__file__", str(edited))
    assert start() == (expected, True)


def flip_a_bit(data):
    return data[:9000] + bytes([data[9000] ^ 1]) + data[9001:]


DAMAGE = {
    "a flipped bit": flip_a_bit,
    "a lost page": lambda data: data[:4096] + bytes(4096) + data[8192:],
    "swapped pages": lambda data: data[4096:8192] + data[:4096] + data[8192:],
    "cut short": lambda data: data[:5001],
    "grown": lambda data: data + b"\n",
    "empty": lambda data: b"",
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_rebuilt(folder, expected, caplog, damage):
    start()
    [path] = files(folder)
    whole = path.read_bytes()
    path.unlink()  # an earlier engine may still map it
    path.write_bytes(DAMAGE[damage](whole))
    assert start() == (expected, True)
    assert f"{path} is damaged" in caplog.text
    assert path.read_bytes() == whole


def test_a_folder_that_cannot_be_made(folder, expected, caplog):
    folder.parents[1].touch()  # permissions don't bind root, but a file in the way does
    assert [start(), start()] == [(expected, True)] * 2
    assert f"cannot be kept in {folder}" in caplog.text


def test_a_read_only_folder_is_still_read(expected, monkeypatch):
    start()
    for owner, name in ((os, "utime"), (Path, "mkdir")):
        monkeypatch.setattr(owner, name, mock.Mock(side_effect=OSError(errno.EROFS, "read-only")))
    assert start() == (expected, False)


def test_a_disk_that_fills_during_the_write(folder, expected, caplog):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        assert start() == (expected, True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "cannot be kept" in caplog.text and not files(folder)


def test_the_last_of_a_disk_is_left_for_others(folder, expected, caplog, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: mock.Mock(free=1_000_000))
    assert start() == (expected, True)
    assert "nearly full" in caplog.text and not files(folder)


def block(value, count=1):
    return np.full(count * BLOCK_BYTES, value, np.uint8)


def test_a_writer_that_is_killed_leaves_nothing_that_is_read(folder):
    script = (
        "import os, numpy; from depthbatch.weights import cache;"
        "cache._checksum = lambda _: os.kill(os.getpid(), 9);"
        "cache.WeightCache().keep('a', numpy.ones(1 << 16, 'u1'))"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert [path.name for path in files(folder)] == ["partial"]
    cache = WeightCache()
    assert cache.find("a", 1 << 16) is None
    cache.keep("b", block(2))
    assert [path.suffix for path in files(folder)] == [".packed"]


def test_a_start_does_not_wait_for_another_writer(folder, expected):
    folder.mkdir(parents=True)
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert start() == (expected, True)
    assert not files(folder)


def test_the_least_recently_used_make_room(folder, monkeypatch):
    monkeypatch.setenv(LIMIT, str(3.5 * BLOCK_BYTES / 1e9))
    cache, mapped = WeightCache(), {}
    for age, key in enumerate("abc"):
        before = set(files(folder)) if age else set()
        mapped[key] = cache.keep(key, block(ord(key)))
        os.utime(*set(files(folder)) - before, (age, age))
    cache.find("a", BLOCK_BYTES)
    cache.keep("d", block(0, 2))
    assert cache.keep("too large", block(0, 4)) is None
    assert [key for key in "abc" if cache.find(key, BLOCK_BYTES) is not None] == ["a"]
    assert sum(path.stat().st_size for path in files(folder)) <= 3.5 * BLOCK_BYTES
    np.testing.assert_array_equal(mapped["b"], block(ord("b")))  # its server goes on


def test_random_weights_are_not_kept(folder):
    start(random_weights=True)
    assert not folder.exists()


@pytest.mark.parametrize("limit", ["lots", "-1", "nan"])
def test_a_limit_that_is_no_size(monkeypatch, limit):
    monkeypatch.setenv(LIMIT, limit)
    with pytest.raises(ConfigError, match=f"{LIMIT} must be a number of gigabytes"):
        LLM(OURO, device="cpu")
