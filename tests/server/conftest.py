import pytest

from tests.server.running import serving
from tests.support import SMOLLM2


@pytest.fixture(scope="session")
def server():
    with serving(SMOLLM2, "--max-num-seqs", "8") as running:
        yield running
