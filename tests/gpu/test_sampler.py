"""The sampler draws the reference's tokens, with every row on other settings."""

import numpy as np
import pytest
import torch

from depthbatch import SamplingParams
from depthbatch.backends.cuda.sampler import RESULT_WORDS, sample, unpack
from depthbatch.backends.cuda.seats import SeatTables
from depthbatch.backends.reference.sampler import sample as reference
from depthbatch.core.sampling import FAILED, SamplingTable
from tests.gpu.support import DEVICE, ON_GPU, records, send

VOCABULARY, DRAWS = (128_257, 16) if ON_GPU else (4100, 3)
POSITION = 30
SETTINGS = [
    {"temperature": 0, "logprobs": 4},
    {"temperature": 1e-30},
    {"temperature": 1.5, "logprobs": 0},
    {"temperature": 100, "top_k": 3},
    {"temperature": 3, "top_k": 5},
    {"top_k": 200_000},
    {"temperature": 3, "top_p": 0.1},
    {"top_p": 0},
    {"temperature": 2, "min_p": 0.3},
    {"min_p": 1},
    {"temperature": 4, "top_k": 40, "top_p": 0.2, "min_p": 0.05},
    {"presence_penalty": 2, "temperature": 0, "logprobs": 1},
    {"frequency_penalty": -2, "temperature": 0},
    {"repetition_penalty": 1.4, "temperature": 0},
    {"logit_bias": {4099: 14, 3: -100}},
    {"min_tokens": 21, "temperature": 0},
]


def both(logits, settings, positions=None, masks=None):
    """Ours and the reference's, and the history that ours left."""
    count, vocabulary = logits.shape
    table, seats = SamplingTable(count, 64, vocabulary), np.arange(count)[::-1]
    table.tokens[:] = np.random.default_rng(1).integers(0, 20, (1, 64))
    on_device = SeatTables(DEVICE, table)
    positions = np.full(count, POSITION) if positions is None else np.array(positions)
    for seat, chosen, position in zip(seats.tolist(), settings, positions.tolist(), strict=True):
        table.seat(seat, SamplingParams(**chosen), 2**64 - 1 - seat, range(18), prompt_length=10)
        if masks is not None:
            table.settings["masked"][seat], table.masks[seat] = True, masks[seat]
            on_device.send_mask(seat, position)
        on_device.send(seat, 64)
    rows = send(records(count, 1, seat=seats, position=positions - 1))
    results = torch.full((count + 1, RESULT_WORDS.value), 77, dtype=torch.int32).to(DEVICE.place)
    sample(send(np.concatenate([logits, logits[:1]])), rows, on_device, results)
    assert (results[-1] == 77).all()
    ours = unpack(results[:-1].cpu().numpy())
    written = on_device.tokens.cpu().numpy()[seats, positions]
    return ours, reference(logits, table, seats, positions), written


def random_logits(count, vocabulary=VOCABULARY):
    logits = np.random.default_rng(0).normal(0, 2, (count, vocabulary)).astype(np.float32)
    logits[:, :20] += 6  # the tokens of the history, so that penalties matter
    return logits


@pytest.mark.parametrize("ties", [False, True])
def test_equals_the_reference(ties):
    settings = SETTINGS * (1 if ties and not ON_GPU else DRAWS)
    logits = random_logits(len(settings))
    ours, expected, written = both(logits.round() if ties else logits, settings)
    assert ours.tokens.tolist() == written.tolist() == expected.tokens.tolist()
    for row, chosen in enumerate(settings):
        if (count := chosen.get("logprobs")) is not None:
            assert (
                ours.top_tokens[row, :count].tolist() == expected.top_tokens[row, :count].tolist()
            )
            np.testing.assert_allclose(
                [ours.logprobs[row], *ours.top_logprobs[row, :count]],
                [expected.logprobs[row], *expected.top_logprobs[row, :count]],
                atol=5e-5,
            )


def test_masks_and_the_prompt_s_own_tokens():
    masks = np.random.default_rng(2).integers(0, 2**32, (5, 4, 10), np.uint32)
    masks = np.bitwise_and.reduce(masks, axis=1)
    settings = [{"temperature": 0}, {"top_k": 100}, {"top_p": 0.9}, {}, {"logprobs": 0}]
    ours, expected, written = both(random_logits(5, 300), settings, [30, 30, 30, 10, 9], masks)
    assert ours.tokens.tolist() == written.tolist() == expected.tokens.tolist()
    assert ours.logprobs[-1] == pytest.approx(expected.logprobs[-1], abs=1e-5)


def test_rows_that_are_not_finite_fail_alone():
    logits = random_logits(4, 300)
    logits[1:, -1] = np.nan, np.inf, -np.inf
    ours, expected, written = both(logits, [{"top_p": 0.5}] * 4)
    assert ours.tokens.tolist() == [expected.tokens[0], FAILED, FAILED, FAILED]
    assert written.tolist() == [expected.tokens[0], 0, 0, 0]
