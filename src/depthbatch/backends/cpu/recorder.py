"""The operations of a stage, which only write down what they are asked for."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from depthbatch.backends.cpu import (
    attention,
    delta,
    integers,
    linear,
    packed,
    pairs,
    program,
    splits,
)
from depthbatch.backends.cpu.activations import activation_arguments
from depthbatch.backends.cpu.cache_codes import CODINGS
from depthbatch.backends.cpu.packing import PackedMatrix, QuantizedMatrix
from depthbatch.backends.cpu.quantized import unit_words
from depthbatch.backends.cpu.quantized_tiles import column_tile, product_tiles
from depthbatch.backends.cpu.stage import Batch, Buffer, Recording
from depthbatch.backends.cpu.target import BFLOAT16_DOT, LANES, PANEL, STRIP
from depthbatch.backends.cpu.tiles import TYPE_NUMBERS
from depthbatch.backends.interface import (
    Activation,
    Attention,
    Convolution,
    DeltaRule,
    Experts,
    HeadClip,
    PackedAttention,
    Rotary,
    ScoreBias,
    Segments,
    Stack,
)
from depthbatch.core.arrays import Floats, Ints, round_up
from depthbatch.core.errors import ConfigError
from depthbatch.core.groups import Banks
from depthbatch.core.host import lazy_zeros
from depthbatch.weights.formats import UNIT


@dataclass(frozen=True)
class Cache:
    banks: Banks
    kind: str  # the number type of keys and values
    data: NDArray[np.uint8]  # [bank][slot][byte]
    table: Ints
    states: Floats


class Recorder(Recording):
    def __init__(self, cache: Cache | None, threads: int, max_rows: int, dtype: str) -> None:
        super().__init__(max_rows)
        self._any_cache, self._threads, self._dtype = cache, threads, dtype
        # Operations that can write a value in pairs too, which saves a pass over it.
        self._can_pair: dict[Buffer, dict[str, Any]] = {}
        self._grouped_for = 0  # the query heads to a key head, for which rows were last grouped
        self._routing = functools.cache(functools.partial(_routing, max_rows))
        self._partials = functools.cache(lambda floats: lazy_zeros((floats,), np.float32))

    @property
    def _cache(self) -> Cache:
        assert self._any_cache, "this operation needs `allocate_cache`"
        return self._any_cache

    def embed(self, table: PackedMatrix, scale: float = 1.0) -> Buffer:
        tile = None
        if isinstance(table, QuantizedMatrix):
            if len(table.order):
                raise ConfigError("an embedding that is quantized in act-order is not implemented")
            tile = column_tile(table.layouts[0])
        return self._rowwise(
            program.EMBED,
            table.inputs,
            weights=table.data,
            item_size=table.data.itemsize,
            tile=tile,
            scales=table.scales,
            scale=scale,
        )

    def past_first_loop(self) -> Buffer:
        return self._rowwise(program.PAST_FIRST_LOOP, 1)

    def concat(self, parts: Sequence[Buffer]) -> Buffer:
        widths, strides = (
            np.array([getattr(x, name) for x in parts]) for name in ("width", "stride")
        )
        return self._rowwise(
            program.CONCAT, int(widths.sum()), parts=tuple(parts), count=len(parts), widths=widths,
            strides=strides,
        )  # fmt: skip

    def blend(self, values: Sequence[Buffer], query: Floats) -> Buffer:
        self.reserve_scratch(len(values))
        return self._rowwise(
            program.BLEND, len(query), parts=tuple(values), count=len(values), query=query
        )

    def clip_heads(self, x: Buffer, clip: HeadClip) -> Buffer:
        return self._rowwise(
            program.CLIP, x.width, x=x, size=clip.size, scale=clip.length, epsilon=1e-6,
            growth=clip.growth, floor=clip.floor,
        )  # fmt: skip

    def convolve(self, x: Buffer, layer: Convolution, extra: Buffer | None = None) -> Buffer:
        return self._rowwise(
            program.CONVOLUTION, x.width, x=x, x_stride=x.stride, extra=extra,
            extra_stride=extra and extra.stride, run=extra and x.width * layer.taps // extra.width,
            taps=layer.taps, weights=layer.weights, **self._states(layer.state_offset),
            **activation_arguments(layer.activation),
        )  # fmt: skip

    def rotation(self, rotary: Rotary) -> Buffer:
        return self._rowwise(
            program.ROTATION,
            2 * len(rotary.frequencies),
            weights=rotary.frequencies,
            long_weights=rotary.long_frequencies,
            scale=rotary.scale,
        )

    def norm(self, x: Buffer, weight: Floats, epsilon: float, add: Buffer | None = None) -> Buffer:
        return self._rowwise(program.NORM, x.width, x=x, weights=weight, epsilon=epsilon, add=add)

    def add_places(self, x: Buffer, table: Floats) -> Buffer:
        return self._rowwise(program.PLACES, x.width, x=x, weights=table)

    def layer_norm(self, x: Buffer, weight: Floats, bias: Floats, epsilon: float) -> Buffer:
        out = self._rowwise(
            program.LAYER_NORM, x.width, x=x, weights=weight, bias=bias, epsilon=epsilon
        )
        if x.width % LANES == 0:
            self._can_pair[out] = self.operations[-1]
        return out

    def feed_forward(
        self,
        x: Buffer,
        up: PackedMatrix,
        activation: Activation,
        down: PackedMatrix,
        add: Buffer | None = None,
    ) -> Buffer:
        in_pairs, out = _takes_pairs(down), Buffer(down.outputs)
        inner = Buffer(round_up(up.outputs, PANEL) // 2 if in_pairs else up.outputs)
        self._product(
            self._narrowed(x, [up]), [up], inner, in_pairs=in_pairs,
            **activation_arguments(activation),
        )  # fmt: skip
        self._product(inner if in_pairs else self._narrowed(inner, [down]), [down], out, add=add)
        return out

    def multiply(
        self,
        x: Buffer,
        by: Buffer | Floats,
        activation: Activation | None = None,
        add: Buffer | None = None,
    ) -> Buffer:
        if not isinstance(by, Buffer):
            by = np.resize(by, x.stride)  # kernels read whole vectors
        return self._rowwise(
            program.MULTIPLY,
            by.width if isinstance(by, Buffer) else x.width,
            x=x,
            x_stride=x.stride,
            spreads=x.width == 1,
            by=by,
            by_stride=by.stride if isinstance(by, Buffer) else 0,
            add=add,
            **activation_arguments(activation),
        )

    def linear(
        self, x: Buffer, matrix: PackedMatrix | Segments, add: Buffer | None = None
    ) -> Buffer:
        parts = matrix if isinstance(matrix, Segments) else [matrix]
        out, first = Buffer(sum(part.outputs for part in parts)), 0
        for part in parts:
            self._product(self._narrowed(x, [part]), [part], out, add=add, first_output=first)
            first += part.outputs
        return out

    def experts(
        self, x: Buffer, logits: Buffer, experts: Experts, add: Buffer | None = None
    ) -> Buffer:
        routing: dict[str, Any] = {"count": logits.width, **self._routing(experts.top_k)}
        batch, gate_up, down = routing["pairs"], experts.gate_up, experts.down
        self.reserve_scratch(2 * logits.width)
        self.record(
            program.ROUTE, x=logits, x_stride=logits.stride, renormalize=experts.renormalize,
            bias=experts.choice_bias, **routing,
        )  # fmt: skip
        self.record(program.SORT, tally=self.experts_read, **routing)
        is_ordered = _orders(gate_up) is not None  # each expert then wants a row in its own form
        x = x if is_ordered else self._narrowed(x, gate_up)
        y = Buffer(x.width, experts.top_k)
        self.record(
            program.GATHER, batch=batch, x=x, x_stride=x.stride, width=x.stride, out=y,
            stride=y.stride,
        )  # fmt: skip
        inner, out = (Buffer(stack[0].outputs, experts.top_k) for stack in (gate_up, down))
        y = self._narrowed(y, gate_up, batch) if is_ordered else y
        self._product(y, gate_up, inner, batch=batch)
        self._product(self._narrowed(inner, down, batch), down, out, batch=batch)
        return self._rowwise(
            program.COMBINE, out.width, x=out, x_stride=out.stride, add=add, **routing
        )

    def attention(
        self, qkv: Buffer, rotation: Buffer | None, layer: Attention, bias: ScoreBias | None = None
    ) -> Buffer:
        banks, data, table = self._cache.banks, self._cache.data, self._cache.table
        shape, plane, first_cell, cell_bytes = banks.layers[layer.cache_layer]
        padded_size, kind_of_cache = round_up(shape.head_size, STRIP), self._cache.kind
        out, shared = Buffer(layer.query_heads * shape.head_size), layer.query_heads // shape.heads
        kinds = [program.GROUPING] * (shared != self._grouped_for)
        biases: dict[str, Any] = {"sinks": layer.sinks}
        if bias and layer.distances is not None:
            biases = bias._asdict() | {"distances": attention.lay_distances(layer.distances)}
            biases |= {"relative_stride": bias.relative.stride, "sinks_stride": bias.sinks.stride}
            biases["features"], biases["extent"] = layer.distances.shape
        partials = self._partials(
            splits.kept_floats(padded_size, layer.query_heads, table.shape[1])
        )
        for kind in [*kinds, program.CACHE_WRITE, program.ATTENTION, program.MERGING]:
            self.record(
                kind,
                qkv=qkv,
                qkv_stride=qkv.stride,
                rotation=rotation,
                rotation_stride=rotation and rotation.stride,
                pairs=rotation and rotation.width // 2,
                out=out,
                out_stride=out.stride,
                query_norm=layer.query_norm,
                key_norm=layer.key_norm,
                value_norm=layer.value_norm,
                epsilon=layer.epsilon,
                scale=layer.scale or 1 / np.sqrt(np.float32(shape.head_size)),
                query_gain=layer.query_gain,
                growth=layer.growth,
                period=layer.period,
                stores=layer.stores,
                query_heads=layer.query_heads,
                heads=shape.heads,
                size=shape.head_size,
                padded_size=padded_size,
                window=shape.window or table.shape[1],
                cache=data,
                item_size=2 if kind_of_cache == "bfloat16" else 4,
                coding=CODINGS.get(kind_of_cache),
                cell_bytes=cell_bytes,
                bank_bytes=data[0].nbytes,
                slot_bytes=data[0, 0].nbytes,
                first_cell=first_cell,
                bank_cells=banks.size // cell_bytes,
                table=table[plane:],
                table_stride=table.shape[1],
                partials=partials,
                threads=self._threads,
                **biases,
            )
        self._grouped_for = shared
        self.reserve_scratch(attention.scratch_floats(padded_size, shared))
        return out

    def packed_attention(
        self, qkv: Buffer, rotation: Buffer | None, layer: PackedAttention
    ) -> Buffer:
        size, padded_size = layer.head_size, round_up(layer.head_size, STRIP)
        out, biases = Buffer(layer.query_heads * size), layer.biases
        self.record(program.CUTTING)
        self.record(
            program.PACKED_ATTENTION, qkv=qkv, qkv_stride=qkv.stride, rotation=rotation,
            rotation_stride=rotation and rotation.stride, pairs=rotation and rotation.width // 2,
            out=out, out_stride=out.stride, query_norm=layer.query_norm, key_norm=layer.key_norm,
            epsilon=layer.epsilon, scale=size**-0.5, query_heads=layer.query_heads,
            heads=layer.heads, size=size, padded_size=padded_size, causal=layer.causal,
            item_size=2 if BFLOAT16_DOT and self._dtype == "bfloat16" else 4,
            biases=None if biases is None else packed.lay_biases(biases),
            reach=0 if biases is None else biases.shape[1] // 2,
        )  # fmt: skip
        if size % LANES == 0:
            self._can_pair[out] = self.operations[-1]
        self.reserve_scratch(packed.scratch_floats(padded_size, layer.query_heads // layer.heads))
        return out

    def delta_rule(self, qkv: Buffer, gates: Buffer, z: Buffer, layer: DeltaRule) -> Buffer:
        out = Buffer(z.width)
        self.record(
            program.DELTA, x=qkv, x_stride=qkv.stride, gates=gates, gates_stride=gates.stride,
            z=z, out=out, stride=out.stride, **self._states(layer.state_offset),
            key_heads=layer.key_heads, value_heads=layer.value_heads, key_size=layer.key_size,
            value_size=layer.value_size, matrix_floats=layer.matrix_floats,
            decay_rates=layer.decay_rates, decay_biases=layer.decay_biases,
            weights=layer.norm, epsilon=layer.epsilon,
        )  # fmt: skip
        self.reserve_scratch(delta.scratch_floats(layer.key_size, layer.value_size))
        return out

    def _states(self, offset: int) -> dict[str, Any]:
        states = self._cache.states
        return {"states": states[:, offset:], "state_stride": states.shape[1]}

    def _product(
        self, x: Buffer, matrices: Sequence[PackedMatrix], out: Buffer, **arguments: Any
    ) -> None:
        first = matrices[0]
        self.kept.append(matrices)
        self.weight_bytes[len(self.operations)] = first.nbytes * x.copies
        addresses = [
            tuple(0 if array is None else array.ctypes.data for array in arrays)
            for arrays in ((each.data, each.scales, each.bias, each.gain) for each in matrices)
        ]
        if isinstance(first, QuantizedMatrix):
            tiles = product_tiles(first.layouts, bool(first.activation))
            arguments |= {"inputs": first.inputs // UNIT, "tile": tiles[0], "twin_tile": tiles[1]}
        else:
            arguments |= {"inputs": first.data.shape[1], "type": TYPE_NUMBERS[first.dtype]}
        self.record(
            program.LINEAR,
            x=x,
            x_stride=x.stride,
            matrices=np.array(addresses, linear.MATRIX),
            of_experts=isinstance(matrices, Stack),
            panels=first.panels,
            panel_bytes=first.nbytes // first.panels,
            threads=self._threads,
            out=out,
            out_stride=out.stride,
            gated=bool(first.activation),
            **activation_arguments(first.activation),
            **arguments,
        )

    def _narrowed(
        self, x: Buffer, matrices: Sequence[PackedMatrix], batch: Batch | None = None
    ) -> Buffer:
        """`x` in the form that the matrices' tiles multiply by."""
        matrix, arguments = matrices[0], dict[str, Any]()
        if isinstance(matrix, QuantizedMatrix):
            if matrix.input_bits == 32:
                return x
            kind, words = program.NARROWING, x.width // UNIT * unit_words(matrix.input_bits)
            arguments = {"bits": matrix.input_bits, "orders": _orders(matrices)}
            arguments["threads"] = self._threads
            arguments["order_stride"] = x.width if isinstance(matrices, Stack) else 0
        elif matrix.scales is not None:
            kind, words = program.QUANTIZE, integers.quantized_width(x.width)
            arguments = {"scale": integers.longest_inputs(matrix.dtype)}
        elif _takes_pairs(matrix):
            kind, words = program.PAIRING, pairs.paired_width(x.width)
        else:
            return x
        out = Buffer(words, x.copies)
        if kind == program.PAIRING and (maker := self._can_pair.pop(x, None)):
            maker |= {"paired": out, "paired_stride": out.stride}
            return out
        self.record(
            kind,
            batch=batch,
            x=x,
            x_stride=x.stride,
            width=x.width,
            out=out,
            stride=out.stride,
            **arguments,
        )
        return out

    def _rowwise(self, kind: int, width: int, **arguments: Any) -> Buffer:
        out = Buffer(width)
        self.record(kind, width=width, out=out, stride=out.stride, **arguments)
        return out


def _takes_pairs(matrix: PackedMatrix) -> bool:
    return matrix.scales is None and matrix.data.ndim == 4


def _orders(matrices: Sequence[PackedMatrix]) -> NDArray[np.int32] | None:
    """The order of each one's inputs, unless all have them as they come."""
    orders = [each.order for each in matrices if isinstance(each, QuantizedMatrix)]
    if not any(map(len, orders)):
        return None
    plain = np.arange(matrices[0].inputs)
    return np.array([order if len(order) else plain for order in orders], np.int32)


def _routing(max_rows: int, top_k: int) -> dict[str, Any]:
    """Memory for one layer's routing at a time."""
    picks, shares, places = lazy_zeros((3, max_rows * top_k), np.int32)
    pairs = Batch(max_rows * top_k)
    return {"top_k": top_k, "picks": picks, "shares": shares, "places": places, "pairs": pairs}
