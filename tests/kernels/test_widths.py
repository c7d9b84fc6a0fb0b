"""The kernel tests again at the vector widths that this machine does not have."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.kernels.targets import others

HERE = Path(__file__).parent


@pytest.mark.parametrize(("lanes", "dot"), others())
def test_other_vector_widths(lanes, dot):
    environment = others()[lanes, dot]
    program = "from depthbatch.backends.cpu import target; print(target.LANES, target.BFLOAT16_DOT)"
    chosen = subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)
    assert chosen == f"{lanes} {dot}\n"
    files = [HERE / f"test_{name}.py" for name in ("ops", "integers", "quantized", "sampler")]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "-x", "-p", "no:cacheprovider", *files],
        env=environment,
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:]


def test_a_second_start_compiles_nothing():
    program = (
        "from depthbatch.backends.cpu import threads; threads.ThreadPool(1);"
        "print(len(threads._entry().stats.cache_hits), len(threads._work.signatures))"
    )
    for _ in range(2):
        output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output.split() == ["1", "0"]
