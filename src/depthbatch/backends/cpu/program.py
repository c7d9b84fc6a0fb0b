"""A program is a list of operations' records, each in a cell of fixed size, ended by END."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthbatch.backends.cpu import attention, integers, linear, pairs, rowwise, sampler, slots
from depthbatch.backends.cpu.jit import batch_at, kernel, longs
from depthbatch.backends.cpu.linear import linear_at
from depthbatch.backends.cpu.rowwise import rowwise_at
from depthbatch.backends.cpu.sampler import sample_at
from depthbatch.backends.cpu.slots import attention_at

END, LINEAR, SAMPLE, GROUPING, CACHE_WRITE, ATTENTION = range(6)
EMBED, ROTATION, NORM, QUANTIZE, PAIRING = range(6, 11)
CELL_BYTES = 256

_RECORDS = {
    LINEAR: linear.LINEAR,
    SAMPLE: sampler.SAMPLE,
    **dict.fromkeys((EMBED, ROTATION, NORM, QUANTIZE, PAIRING), rowwise.ROWWISE),
    **dict.fromkeys((GROUPING, CACHE_WRITE, ATTENTION), slots.ATTENTION),
}


def assemble(operations: Sequence[dict[str, Any]]) -> NDArray[np.uint8]:
    """Arguments that an operation leaves out are zero."""
    program = np.zeros((len(operations) + 1, CELL_BYTES), np.uint8)
    for cell, operation in zip(program, operations, strict=False):
        dtype = _RECORDS[operation["kind"]]
        record = cell[: dtype.itemsize].view(dtype)
        for name, value in operation.items():
            record[name] = value
    return program


@kernel
def count_tasks(op: int) -> int:
    kind = longs(op, 0)[0]
    if kind == LINEAR:
        return linear.linear_tasks(linear_at(op))
    if kind == ATTENTION:
        return attention.attention_tasks(attention_at(op))
    if kind == SAMPLE:
        return int(batch_at(sample_at(op).batch).rows)
    if kind == GROUPING:
        return 1
    return rowwise.rowwise_tasks(rowwise_at(op))


@kernel
def run_task(op: int, task: int, scratch: int) -> None:
    kind = longs(op, 0)[0]
    if kind == LINEAR:
        linear.run_linear(linear_at(op), task, scratch)
    elif kind == ATTENTION:
        attention.run_attention(attention_at(op), task, scratch)
    elif kind == NORM:
        rowwise.run_norm(rowwise_at(op), task)
    elif kind == QUANTIZE:
        integers.run_quantize(rowwise_at(op), task)
    elif kind == PAIRING:
        pairs.run_pairing(rowwise_at(op), task)
    elif kind == CACHE_WRITE:
        slots.run_cache_write(attention_at(op), task, scratch)
    elif kind == GROUPING:
        attention.run_grouping(attention_at(op))
    elif kind == EMBED:
        rowwise.run_embed(rowwise_at(op), task)
    elif kind == ROTATION:
        rowwise.run_rotation(rowwise_at(op), task)
    elif kind == SAMPLE:
        sampler.run_sample(sample_at(op), task, scratch)
