"""A program is a list of operations' records, each in a cell of fixed size, ended by END."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthbatch.backends.cpu import (
    activations,
    attention,
    combining,
    convolution,
    delta,
    experts,
    integers,
    layer_norm,
    linear,
    narrowing,
    packed,
    pairs,
    rowwise,
    sampler,
    slots,
    splits,
)
from depthbatch.backends.cpu.activations import multiply_at
from depthbatch.backends.cpu.combining import combining_at
from depthbatch.backends.cpu.convolution import convolution_at
from depthbatch.backends.cpu.delta import delta_at
from depthbatch.backends.cpu.experts import experts_at
from depthbatch.backends.cpu.jit import batch_at, kernel, longs
from depthbatch.backends.cpu.layer_norm import layer_norm_at
from depthbatch.backends.cpu.linear import linear_at
from depthbatch.backends.cpu.narrowing import narrowing_at
from depthbatch.backends.cpu.packed import packed_at
from depthbatch.backends.cpu.rowwise import rowwise_at
from depthbatch.backends.cpu.sampler import sample_at
from depthbatch.backends.cpu.slots import attention_at

END, LINEAR, SAMPLE, GROUPING, CACHE_WRITE, ATTENTION = range(6)
EMBED, ROTATION, NORM, QUANTIZE, PAIRING, MULTIPLY = range(6, 12)
ROUTE, SORT, GATHER, COMBINE, CONVOLUTION, DELTA, NARROWING = range(12, 19)
CONCAT, BLEND, CLIP, PAST_FIRST_LOOP = range(19, 23)
PLACES, LAYER_NORM, CUTTING, PACKED_ATTENTION, MERGING = range(23, 28)
CELL_BYTES = 384

_RECORDS = {
    LINEAR: linear.LINEAR,
    SAMPLE: sampler.SAMPLE,
    NARROWING: narrowing.NARROWING,
    CONVOLUTION: convolution.CONVOLUTION,
    DELTA: delta.DELTA,
    MULTIPLY: activations.MULTIPLY,
    **dict.fromkeys((EMBED, ROTATION, NORM, QUANTIZE, PAIRING), rowwise.ROWWISE),
    **dict.fromkeys((CLIP, PAST_FIRST_LOOP), rowwise.ROWWISE),
    **dict.fromkeys((GROUPING, CACHE_WRITE, ATTENTION, MERGING), slots.ATTENTION),
    **dict.fromkeys((ROUTE, SORT, GATHER, COMBINE), experts.EXPERTS),
    **dict.fromkeys((CONCAT, BLEND), combining.COMBINING),
    **dict.fromkeys((PLACES, LAYER_NORM), layer_norm.LAYER_NORM),
    **dict.fromkeys((CUTTING, PACKED_ATTENTION), packed.PACKED),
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
    if kind == CACHE_WRITE:
        return slots.cache_write_tasks(attention_at(op))
    if kind == NARROWING:
        return narrowing.narrowing_tasks(narrowing_at(op))
    if kind == MERGING:
        return splits.merging_tasks(attention_at(op))
    if kind == SAMPLE:
        return int(batch_at(sample_at(op).batch).rows)
    if kind == CONVOLUTION:
        return convolution.convolution_tasks(convolution_at(op))
    if kind == DELTA:
        return delta.delta_tasks(delta_at(op))
    if kind == PACKED_ATTENTION:
        return packed.packed_tasks(packed_at(op))
    if kind in (GROUPING, SORT, CUTTING):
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
    elif kind == NARROWING:
        narrowing.run_narrowing(narrowing_at(op), task, scratch)
    elif kind == QUANTIZE:
        integers.run_quantize(rowwise_at(op), task)
    elif kind == PAIRING:
        pairs.run_pairing(rowwise_at(op), task)
    elif kind == CACHE_WRITE:
        slots.run_cache_write(attention_at(op), task, scratch)
    elif kind == MERGING:
        splits.run_merging(attention_at(op), task, scratch)
    elif kind == GROUPING:
        attention.run_grouping(attention_at(op))
    elif kind == EMBED:
        rowwise.run_embed(rowwise_at(op), task)
    elif kind == ROTATION:
        rowwise.run_rotation(rowwise_at(op), task)
    elif kind == MULTIPLY:
        activations.run_multiply(multiply_at(op), task)
    elif kind == ROUTE:
        experts.run_route(experts_at(op), task, scratch)
    elif kind == SORT:
        experts.run_sort(experts_at(op), scratch)
    elif kind == GATHER:
        experts.run_gather(experts_at(op), task)
    elif kind == COMBINE:
        experts.run_combine(experts_at(op), task)
    elif kind == CONVOLUTION:
        convolution.run_convolution(convolution_at(op), task)
    elif kind == CONCAT:
        combining.run_concat(combining_at(op), task)
    elif kind == BLEND:
        combining.run_blend(combining_at(op), task, scratch)
    elif kind == CLIP:
        rowwise.run_clip(rowwise_at(op), task)
    elif kind == PAST_FIRST_LOOP:
        rowwise.run_past_first_loop(rowwise_at(op), task)
    elif kind == DELTA:
        delta.run_delta(delta_at(op), task, scratch)
    elif kind == PACKED_ATTENTION:
        packed.run_packed(packed_at(op), task, scratch)
    elif kind == LAYER_NORM:
        layer_norm.run_layer_norm(layer_norm_at(op), task)
    elif kind == CUTTING:
        packed.run_cutting(packed_at(op))
    elif kind == PLACES:
        layer_norm.run_places(layer_norm_at(op), task)
    elif kind == SAMPLE:
        sampler.run_sample(sample_at(op), task, scratch)
