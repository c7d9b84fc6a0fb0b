import gc
import os

import pytest

# Before anything imports Triton. TRITON_INTERPRET=0 runs tests/gpu on a GPU.
os.environ.setdefault("TRITON_INTERPRET", "1")
if os.environ["TRITON_INTERPRET"] == "1":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or device "auto" would choose it
# Torch's threads spin while they wait for each other, and the other test process needs the core.
os.environ.setdefault("OMP_NUM_THREADS", "1")


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks torch, Transformers and Ray


@pytest.fixture(scope="session", autouse=True)
def state_home(tmp_path_factory):
    """No test's server writes to the user's own state folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
