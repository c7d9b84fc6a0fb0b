import numpy as np
import pytest
import torch

from depthbatch import SamplingParams
from depthbatch.core.sampling import FAILED, SamplingTable
from tests.backends import CpuBackend, ReferenceBackend

VOCABULARY, ROWS, POSITION = 1003, 200, 30


def draw(backend, logits, seeds=None, positions=None, stops=(), **settings):
    seats = np.arange(len(logits))
    table = SamplingTable(len(logits), 64)
    table.tokens[:] = np.random.default_rng(1).integers(0, min(20, logits.shape[1]), (1, 64))
    for seat, seed in zip(seats, seats if seeds is None else seeds, strict=True):
        table.seat(seat, SamplingParams(**settings), seed, stops, prompt_length=10)
    positions = np.full(len(logits), POSITION) if positions is None else positions
    return backend.sample(logits, table, seats, positions)


@pytest.fixture(scope="module")
def cpu():
    return CpuBackend(torch.float32, 2)


@pytest.fixture(scope="module")
def logits():
    values = np.random.default_rng(0).normal(0, 2, (ROWS, VOCABULARY)).astype(np.float32)
    values[:, :20] += 4  # the tokens of the history, so that penalties matter
    return values


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 0},
        {"temperature": 0.5},
        {"temperature": 100, "top_k": 3},
        {"top_k": 5},
        {"top_k": 5000},
        {"top_p": 0.4},
        {"min_p": 0.3},
        {"temperature": 1.7, "top_k": 40, "top_p": 0.7, "min_p": 0.05},
        {"presence_penalty": 1.5},
        {"frequency_penalty": -1.0},
        {"repetition_penalty": 1.4, "temperature": 0},
        {"logit_bias": {1002: 8, 3: -100}},
        {"min_tokens": 21, "stops": (1, 2, 3, 4)},
    ],
    ids=str,
)
@pytest.mark.parametrize("whole_vectors", [False, True])
def test_equals_the_reference(cpu, logits, settings, whole_vectors):
    if whole_vectors:  # as real vocabularies are, so that no lane is padding
        logits = np.pad(logits, ((0, 0), (0, 1008 - VOCABULARY)), constant_values=-1)
    ours = draw(cpu, logits, logprobs=4, **settings)
    expected = draw(ReferenceBackend(torch.float32), logits, logprobs=4, **settings)
    np.testing.assert_array_equal(ours.tokens, expected.tokens)
    np.testing.assert_array_equal(ours.top_tokens[:, :4], expected.top_tokens[:, :4])
    np.testing.assert_allclose(ours.logprobs, expected.logprobs, atol=1e-5)
    np.testing.assert_allclose(ours.top_logprobs[:, :4], expected.top_logprobs[:, :4], atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.5, 0.25, 0.15, 0.1]),
        ({"temperature": 0.5}, [0.25, 0.0625, 0.0225, 0.01]),
        ({"top_k": 3}, [0.5, 0.25, 0.15, 0]),
        ({"top_p": 0.6}, [0.5, 0.25, 0, 0]),
        ({"min_p": 0.25}, [0.5, 0.25, 0.15, 0]),
        ({"top_k": 2, "top_p": 0.6}, [1, 0, 0, 0]),
    ],
    ids=str,
)
def test_draws_follow_the_distribution(cpu, settings, expected):
    count = 6000
    logits = np.tile(np.log([0.5, 0.25, 0.15, 0.1], dtype=np.float32), (count, 1))
    seeds, positions = np.divmod(np.arange(count), 50)
    tokens = draw(cpu, logits, seeds, 10 + positions, **settings).tokens  # past the prompt
    shares = np.bincount(tokens, minlength=4) / count
    np.testing.assert_allclose(shares, np.array(expected) / sum(expected), atol=0.025)
    assert not shares[np.array(expected) == 0].any()


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 1e-30}, {"top_p": 1e-9}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1}],
    ids=str,
)
def test_extreme_settings_are_greedy(cpu, logits, settings):
    np.testing.assert_array_equal(draw(cpu, logits, **settings).tokens, logits.argmax(axis=1))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_row_that_is_not_finite_fails_alone(cpu, logits, bad):
    broken = logits[:3].copy()
    broken[1, -1] = bad
    expected = draw(cpu, logits[:3]).tokens
    assert draw(cpu, broken).tokens.tolist() == [expected[0], FAILED, expected[2]]
