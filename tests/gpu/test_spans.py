import torch
import triton
import triton.language as tl

from depthbatch.backends.cuda import attention
from tests.gpu.support import send


@triton.jit
def _locate(positions, found):
    at = tl.program_id(0)
    span = attention.span_of(tl.load(positions + at))
    tl.store(found + 3 * at, span)
    tl.store(found + 3 * at + 1, attention.start_of(span))
    tl.store(found + 3 * at + 2, attention.start_of(span + 1))


def test_each_position_lies_in_its_span_which_is_the_last_that_is_counted():
    positions = [0, 255, 256, 2047, 2048, 2560, 4095, 4096, 7000, 131_071, 1 << 20]
    found = send(torch.zeros(len(positions), 3, dtype=torch.int32))
    _locate[(len(positions),)](send(positions).int(), found)
    for position, (span, start, end) in zip(positions, found.tolist(), strict=True):
        assert start <= position < end <= start + max(256, position // 4)
        assert attention.count_spans(position + 1) == span + 1
