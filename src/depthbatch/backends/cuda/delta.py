"""Convolutions and Gated DeltaNet, token by token, so that a prompt may be cut anywhere.

There is a program for each row. That of a sequence's first row goes through all its rows, and the
others end at once.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from depthbatch.backends.cuda.overlap import overlaps, wait_for_previous
from depthbatch.backends.cuda.rows import SEAT, SOURCE, TARGET, WORDS
from depthbatch.backends.cuda.rowwise import activate, constant
from depthbatch.backends.interface import Convolution, DeltaRule

_CHANNELS = 128  # of one program


def convolve(
    x: Tensor, extra: Tensor | None, rows: Tensor, states: Tensor, layer: Convolution
) -> Tensor:
    out, count = torch.empty_like(x, dtype=torch.float32), len(rows)
    _convolve[(count, triton.cdiv(layer.channels, _CHANNELS))](
        x, extra, rows, states[:, layer.state_offset :], layer.weights, out, count,
        states.stride(0), layer.channels, layer.taps,
        1 if extra is None else extra.shape[1] // layer.taps, constant(layer.activation),
        _CHANNELS, launch_pdl=overlaps(),
    )  # fmt: skip
    return out


def delta_rule(
    qkv: Tensor, gates: Tensor, z: Tensor, rows: Tensor, states: Tensor, layer: DeltaRule
) -> Tensor:
    out, count = torch.empty_like(z), len(rows)
    _delta[(count, layer.value_heads)](
        qkv, gates, z, rows, states[:, layer.state_offset :], layer.decay_rates,
        layer.decay_biases, layer.norm, out, layer.epsilon, count,
        states.stride(0), layer.key_heads, layer.value_heads, layer.key_size, layer.value_size,
        triton.next_power_of_2(layer.key_size), triton.next_power_of_2(layer.value_size),
        num_warps=8, launch_pdl=overlaps(),
    )  # fmt: skip
    return out


@triton.jit
def _word(rows: tl.tensor, row: tl.tensor, count: tl.tensor, WORD: tl.constexpr) -> tl.tensor:
    """-1 outside the batch."""
    return tl.load(rows + row * WORDS + WORD, (row >= 0) & (row < count), -1).to(tl.int64)


@triton.jit(do_not_specialize=["count"])
def _convolve(
    inputs: tl.tensor, extra: tl.tensor, rows: tl.tensor, states: tl.tensor, weights: tl.tensor,
    out: tl.tensor, count: tl.tensor,
    STRIDE: tl.constexpr, CHANNELS: tl.constexpr, TAPS: tl.constexpr, RUNS: tl.constexpr,
    ACTIVATION: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, seat = channel < CHANNELS, _word(rows, row, count, SEAT)
    wait_for_previous()
    if seat < 0:  # padding, which later kernels still compute with
        tl.store(out + row * CHANNELS + channel, 0.0, inside)
    if (seat < 0) | (_word(rows, row - 1, count, SEAT) == seat):
        return
    while _word(rows, row, count, SEAT) == seat:
        source = states + _word(rows, row, count, SOURCE) * STRIDE + channel
        target = states + _word(rows, row, count, TARGET) * STRIDE + channel
        total = tl.zeros((BLOCK,), tl.float32)
        for tap in tl.static_range(TAPS):
            if tap + 1 < TAPS:
                x = tl.load(source + tap * CHANNELS, inside, 0.0)
            else:
                x = tl.load(inputs + row * CHANNELS + channel, inside, 0.0).to(tl.float32)
            weight = tl.load(weights + tap * CHANNELS + channel, inside, 0.0)
            if extra is not None:
                run = row * RUNS + channel // (CHANNELS // RUNS)
                weight += tl.load(extra + run * TAPS + TAPS - 1 - tap, inside, 0.0).to(tl.float32)
            total += x * weight
            if tap > 0:
                tl.store(target + (tap - 1) * CHANNELS, x, inside)
        tl.store(out + row * CHANNELS + channel, activate(total, ACTIVATION), inside)
        tl.debug_barrier()  # the next row reads what this one wrote
        row += 1


@triton.jit(do_not_specialize=["count"])
def _delta(
    mixed: tl.tensor, gates: tl.tensor, z: tl.tensor, rows: tl.tensor, states: tl.tensor,
    decay_rates: tl.tensor, decay_biases: tl.tensor, norm: tl.tensor, out: tl.tensor,
    epsilon: tl.tensor, count: tl.tensor, STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, KEY_SIZE: tl.constexpr, SIZE: tl.constexpr,
    KEY_LANES: tl.constexpr, LANES: tl.constexpr,
) -> None:  # fmt: skip
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    seat = _word(rows, row, count, SEAT)
    wait_for_previous()
    if (seat < 0) | (_word(rows, row - 1, count, SEAT) == seat):
        return
    down, across = tl.arange(0, KEY_LANES)[:, None], tl.arange(0, LANES)[None, :]
    in_key, in_value = down < KEY_SIZE, across < SIZE
    cells = states + (head * KEY_SIZE + down) * SIZE + across
    state = tl.load(cells + _word(rows, row, count, SOURCE) * STRIDE, in_key & in_value, 0.0)
    while _word(rows, row, count, SEAT) == seat:
        x = mixed + row * (2 * KEY_HEADS * KEY_SIZE + HEADS * SIZE)
        at = head // (HEADS // KEY_HEADS) * KEY_SIZE + down
        query = tl.load(x + at, in_key, 0.0)
        key = tl.load(x + KEY_HEADS * KEY_SIZE + at, in_key, 0.0)
        value = tl.load(x + 2 * KEY_HEADS * KEY_SIZE + head * SIZE + across, in_value, 0.0)
        query *= tl.rsqrt((tl.sum(query * query) + 1e-6) * KEY_SIZE)
        key *= tl.rsqrt(tl.sum(key * key) + 1e-6)
        strength = tl.sigmoid(tl.load(gates + row * 2 * HEADS + head).to(tl.float32))
        step = tl.load(gates + (row * 2 + 1) * HEADS + head) + tl.load(decay_biases + head)
        softplus = tl.maximum(step, 0.0) + tl.log(1 + tl.exp(-tl.abs(step)))
        state *= tl.exp(tl.load(decay_rates + head) * softplus)
        state += key * ((value - tl.sum(key * state, 0)[None, :]) * strength)

        y = tl.sum(query * state, 0)[None, :]
        y *= tl.rsqrt(tl.sum(y * y) / SIZE + epsilon) * tl.load(norm + across, in_value, 0.0)
        where = (row * HEADS + head) * SIZE + across
        gate = tl.load(z + where, in_value, 0.0).to(tl.float32)
        tl.store(out + where, y * gate * tl.sigmoid(gate), in_value)
        target = _word(rows, row, count, TARGET)
        row += 1
        if _word(rows, row, count, TARGET) != target:  # or the next row would write over it
            tl.store(cells + target * STRIDE, state, in_key & in_value)
