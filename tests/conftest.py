import gc
import os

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
