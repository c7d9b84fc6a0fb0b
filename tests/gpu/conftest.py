"""These tests run in Triton's interpreter, or with TRITON_INTERPRET=0 on a GPU and at length."""

import numpy as np
import pytest

triton = pytest.importorskip("triton")


@pytest.fixture(scope="module", autouse=True)
def interpreter():
    from tests.gpu.interpreter import mended

    with mended(), np.errstate(all="ignore"):  # masked lanes compute on whatever is there
        yield
