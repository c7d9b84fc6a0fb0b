import gc
import os
from types import SimpleNamespace
from unittest import mock

import pytest

# Before anything imports Triton. TRITON_INTERPRET=0 runs tests/gpu on a GPU.
os.environ.setdefault("TRITON_INTERPRET", "1")
if os.environ["TRITON_INTERPRET"] == "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or device "auto" would choose it
# Torch's threads spin while they wait for each other, and the other test process needs the core.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# Downloads stay where they are, though the tests have a cache folder of their own.
_CACHE_HOME = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
os.environ.setdefault("HF_HOME", os.path.join(_CACHE_HOME, "huggingface"))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks torch, Transformers and Ray


@pytest.fixture(scope="session", autouse=True)
def own_folders(tmp_path_factory):
    """No test writes to the user's state folder, or packs weights into the user's cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module")
def simulated_time():
    """Engines in this process get a clock that only their own work moves.

    The scheduler learns from step times how to pace prompts, gather tokens and draft. A test that
    counts batches, preemptions or drafts needs this, or its result follows the machine's speed.
    """
    from depthbatch.engine import build

    def reset(loaded, real=build.LoadedEngine.reset):
        def clock():
            meters = loaded.stages.meters.values()
            return sum(0.001 * meter.passes + 0.0001 * meter.rows for meter in meters)

        with mock.patch.object(build, "time", SimpleNamespace(monotonic=clock, thread_time=clock)):
            real(loaded)

    with mock.patch.object(build.LoadedEngine, "reset", reset):
        yield
