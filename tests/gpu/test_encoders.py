"""Whole encoders with `device="cuda"`, against the reference back end."""

import numpy as np
import pytest

from depthbatch import LLM
from tests.encoders.tiny import add_modules, scores, texts, tiny_encoder, vectors
from tests.gpu.support import ON_GPU

TEXTS = texts(1, 200, 70, 9) if ON_GPU else texts(1, 9)
SMALL = {} if ON_GPU else {"num_hidden_layers": 1}


@pytest.mark.parametrize("family", ["mpnet", "qwen3"])
def test_vectors(tmp_path, family):
    tiny_encoder(tmp_path, family, **SMALL)
    add_modules(tmp_path, Pooling={"pooling_mode": "mean"}, Normalize=None)
    llm, reference = LLM(tmp_path, device="cuda"), LLM(tmp_path, kernels="reference")
    ours = vectors(llm.embed(TEXTS))
    np.testing.assert_allclose((ours * vectors(reference.embed(TEXTS))).sum(1), 1, atol=1e-3)
    np.testing.assert_array_equal(vectors(llm.embed(TEXTS[-1]))[0], ours[-1])


def test_scores(tmp_path):
    tiny_encoder(tmp_path, "bert", "ModelForSequenceClassification", num_labels=1, **SMALL)
    ours, expected = (
        scores(LLM(tmp_path, dtype="float32", **where).score("w1 w2", TEXTS))
        for where in ({"device": "cuda"}, {"kernels": "reference"})
    )
    np.testing.assert_allclose(ours, expected, atol=1e-4)
