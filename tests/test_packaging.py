"""The wheel, outside the checkout, with nothing but the dependencies that it declares."""

import os
import subprocess
import sys
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from tests.server.running import serving
from tests.support import HI, OURO_MINI

ROOT = Path(__file__).parents[1]


def check(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def link_dependencies(requirements, site, extras=()):
    """Links to what is installed here stand in for a download of gigabytes."""
    for requirement in map(Requirement, requirements or ()):
        marker = requirement.marker
        if marker and not any(marker.evaluate({"extra": extra}) for extra in ("", *extras)):
            continue
        found = metadata.distribution(requirement.name)
        assert requirement.specifier.contains(found.version, prereleases=True), requirement
        tops = {file.parts[0] for file in found.files} - {"..", "__pycache__"}
        new = [top for top in tops if not (site / top).exists()]
        for top in new:
            (site / top).symlink_to(found.locate_file(top))
        if new or requirement.extras:
            link_dependencies(found.requires, site, requirement.extras)


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    check(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", folder, cwd=ROOT)
    [path] = folder.iterdir()
    return path


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    prefix = tmp_path_factory.mktemp("venv")
    venv.create(prefix, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": prefix}))
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("PYTHONPATH", raising=False)
        patch.chdir(prefix)
        pip = sys.executable, "-m", "pip", "--python", prefix / "bin/python"
        check(*pip, "install", "--no-deps", "--no-index", "--no-compile", wheel)
        [ours] = metadata.distributions(name="depthbatch", path=[str(site)])
        link_dependencies(ours.requires, site)
        # Permissions don't bind root, but nobody can write into a folder that is a file.
        for module in list((site / "depthbatch").rglob("__init__.py")):
            module.with_name("__pycache__").touch()
        yield prefix


def test_the_wheel_holds_every_file_of_the_package(wheel):
    source = ROOT / "src"
    files = [path for path in source.rglob("*") if path.is_file() and path.suffix != ".pyc"]
    wanted = {str(f.relative_to(source)) for f in files if "__pycache__" not in f.parts}
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == wanted


def test_a_read_only_install_serves_and_caches_its_kernels_elsewhere(
    installed, tmp_path, monkeypatch
):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)
    monkeypatch.setattr(sys, "executable", str(installed / "bin/python"))
    with serving(OURO_MINI) as server:
        reply = server.post("chat/completions", {"messages": HI, "max_tokens": 4, "temperature": 0})
        assert reply.json()["choices"][0]["message"]["content"]
        assert "dashboard/data" in server.http.get("/dashboard").text
        assert server.http.get("/dashboard/data").json()["recent"] == 1
    assert list(tmp_path.glob("numba/*/*.nbc"))


def test_replicas_ask_for_their_extra(installed):
    command = installed / "bin/depthbatch", "serve", OURO_MINI, "--port", "0", "--replicas", "2"
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and done.stderr.startswith("error: replicas need Ray")


def test_help_loads_nothing_slow(installed):
    environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    done = check(installed / "bin/depthbatch", "--help", env=environment)
    loaded = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "serve" in done.stdout and "typer" in loaded
    assert not loaded & {"aiohttp", "fastapi", "huggingface_hub", "numpy", "pydantic", "rich"}
