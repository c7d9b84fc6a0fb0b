"""The innermost loops for quantized weights, compiled for each format when a model first has it.

There are too many formats to compile with the other kernels, so these are plain LLVM functions,
which a kernel calls by address. Integer sums are exact. They join the float sums a unit at a time,
in order of input, so a row gets the same bits in any batch.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import binding, ir
from numba.core import cgutils

from depthbatch.backends.cpu.integers import emit_add_pairs, emit_byte_pairs, emit_lookup
from depthbatch.backends.cpu.jit import I8, I32, I64, TILE, call
from depthbatch.backends.cpu.quantized import LARGEST_BYTE, StripLayout, largest_level, unit_words
from depthbatch.backends.cpu.target import BYTE_DOT, LANES, PANEL, STRIP, target_machine
from depthbatch.backends.cpu.vectors import (
    FLOATS,
    NEAR_BYTES,
    SHORTS,
    WORDS,
    emit_address,
    emit_fma,
    emit_load,
    emit_numbers,
    emit_prefetches,
    emit_splat,
    emit_store,
)
from depthbatch.weights.formats import UNIT, numpy_type

_HEIGHT = 4  # rows that share each load of a weight
_AHEAD_BYTES = 4096
_engines: list[Any] = []  # they own the machine code


@functools.cache
def product_tiles(layouts: tuple[StripLayout, StripLayout], is_gated: bool) -> tuple[int, int]:
    """`(weights, units, x, x_stride, rows, sums)`: one panel times any rows, and two times one.

    In a gated matrix, a panel's first strip holds the gates.
    """
    columns = (0, 2 * LANES, LANES, 3 * LANES) if is_gated else range(0, PANEL, LANES)
    return (
        _compile(functools.partial(_emit_product, layouts, columns)),
        _compile(functools.partial(_emit_twins, layouts, columns)),
    )


@functools.cache
def column_tile(layout: StripLayout) -> int:
    """`(weights, units, column, 0, 0, out)`: one column of a matrix, as floats."""
    return _compile(functools.partial(_emit_column, layout))


def _compile(emit: Callable[..., None]) -> int:
    """With no passes over the IR, which is in the order that keeps its values in registers."""
    module = ir.Module()
    module.triple = binding.get_process_triple()
    function = ir.Function(module, TILE, "tile")
    builder = ir.IRBuilder(function.append_basic_block())
    emit(builder, *function.args)
    builder.ret_void()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), target_machine())
    engine.finalize_object()
    _engines.append(engine)
    return int(engine.get_function_address("tile"))


class _Unit:
    """Emits the reading of one unit of a strip."""

    def __init__(self, b: ir.IRBuilder, layout: StripLayout, strip: ir.Value, unit: ir.Value):
        self.b, self.layout, self.format = b, layout, layout.format
        block_type, span_type = layout.block_type, layout.span_type

        def divide(start: ir.Value, index: ir.Value, units: int, size: int) -> tuple[Any, Any]:
            whole, rest = b.udiv(index, I64(units)), b.urem(index, I64(units))
            return b.add(start, b.mul(whole, I64(size))), rest

        self._block, rest = divide(strip, unit, layout.block_units, block_type.itemsize)
        spans = _at(b, self._block, _offset(block_type, "spans"))
        self._span, rest = divide(spans, rest, layout.span_units, span_type.itemsize)
        codes = _at(b, self._span, _offset(span_type, "codes"))
        self._codes = b.add(codes, b.mul(rest, I64(4 * self.format.bits * STRIP)))
        self._cached: dict[tuple[int, int], ir.Value] = {}

    def fields(self, group: int, vector: int) -> dict[str, ir.Value]:
        """A group's scales, and any offsets and zeros."""
        b, format = self.b, self.format

        def read(name: str, kind: str) -> ir.Value:
            first = group * STRIP + vector * LANES
            values = self._numbers(self._span, _offset(self.layout.span_type, name), kind, first)
            if (outer := f"block_{name}") not in format.block_fields:
                return values
            offset = _offset(self.layout.block_type, outer)
            return b.fmul(
                values, self._numbers(self._block, offset, format.block_type, vector * LANES)
            )

        fields = {name: read(name, kind) for name, kind in format.group_fields.items()}
        return fields | ({"zeros": FLOATS(float(format.zero))} if format.zero else {})

    def factors(self, group: int, vector: int) -> tuple[ir.Value, ir.Value | None]:
        """The scale, and what each value has less than its level times the scale."""
        b, fields = self.b, self.fields(group, vector)
        scale, less = fields["scales"], fields.get("offsets")
        if "zeros" in fields:
            shift = b.fmul(scale, fields["zeros"])
            less = shift if less is None else b.fadd(less, shift)
        return scale, less

    def levels(self, step: int, vector: int) -> ir.Value:
        """Floats for one input, or else words that hold an integer for each input of the step."""
        b, bits = self.b, self.layout.input_bits
        if bits == 32:
            return self._numbers(self._codes, 0, "e4m3", step * STRIP + vector * LANES)
        codes, below, each = None, 0, 0xFFFFFFFF // (2**bits - 1)
        for plane in self.format.planes:
            word, field = divmod(step, bits // plane)
            if (below + word, vector) not in self._cached:
                address = _at(b, self._codes, 4 * ((below + word) * STRIP + vector * LANES))
                self._cached[below + word, vector] = emit_load(b, emit_address(b, address), WORDS)
            part, shift = self._cached[below + word, vector], field * plane - below
            part = b.lshr(part, WORDS(shift)) if shift >= 0 else b.shl(part, WORDS(-shift))
            part = b.and_(part, WORDS((2**plane - 1 << below) * each))
            codes, below = part if codes is None else b.or_(codes, part), below + plane
        if self.format.table:
            codes = emit_lookup(b, self.format.table, codes)
            return codes if bits == 8 else b.and_(codes, WORDS(0xFF * each))
        return codes

    def _numbers(self, base: ir.Value, offset: int, kind: str, first: int) -> ir.Value:
        address = _at(self.b, base, offset + first * numpy_type(kind).itemsize)
        return emit_numbers(self.b, address, kind)


def _emit_product(
    layouts: Sequence[StripLayout], columns: Sequence[int], b: ir.IRBuilder, weights: ir.Value,
    units: ir.Value, x: ir.Value, x_stride: ir.Value, rows: ir.Value, sums: ir.Value,
) -> None:  # fmt: skip
    sizes = [_strip_bytes(b, layout, units) for layout in layouts]
    strips, row_bytes = [weights, b.add(weights, sizes[0])], b.mul(x_stride, I64(4))
    _emit_zeros(b, sums, rows)
    with b.if_else(b.icmp_signed("==", rows, I64(1))) as (one_row, more_rows):
        with one_row:
            _emit_row(layouts, columns, b, weights, units, x, sums)
        with more_rows, cgutils.for_range(b, units) as loop:
            for strip, layout in enumerate(layouts):
                # Past its end, go on in the next panel: most likely this thread's next task.
                lead = _at(b, b.mul(loop.index, I64(layout.unit_bytes)), _AHEAD_BYTES)
                is_inside = b.icmp_signed("<", lead, sizes[strip])
                ahead = b.add(lead, b.select(is_inside, I64(0), sizes[1 - strip]))
                emit_prefetches(b, b.add(strips[strip], ahead), layout.unit_bytes)
                unit = _Unit(b, layout, strips[strip], loop.index)
                own = columns[2 * strip :][:2]
                _emit_rows(b, unit, _inputs(b, layout, x, loop.index), row_bytes, rows, sums, own)


def _emit_twins(
    layouts: tuple[StripLayout, ...], columns: Sequence[int], b: ir.IRBuilder, weights: ir.Value,
    units: ir.Value, x: ir.Value, _: ir.Value, __: ir.Value, sums: ir.Value,
) -> None:  # fmt: skip
    _emit_zeros(b, sums, I64(2))
    _emit_row(layouts * 2, [*columns, *(PANEL + c for c in columns)], b, weights, units, x, sums)


def _emit_row(
    layouts: Sequence[StripLayout], columns: Sequence[int], b: ir.IRBuilder, weights: ir.Value,
    units: ir.Value, x: ir.Value, sums: ir.Value,
) -> None:  # fmt: skip
    """A single row times adjacent strips, each of which is a stream from memory."""
    sizes = [_strip_bytes(b, layout, units) for layout in layouts[:-1]]
    strips = list(itertools.accumulate(sizes, b.add, initial=weights))
    with cgutils.for_range(b, units) as loop:
        for index, (layout, strip) in enumerate(zip(layouts, strips, strict=True)):
            ahead = _at(b, b.mul(loop.index, I64(layout.unit_bytes)), NEAR_BYTES)
            emit_prefetches(b, b.add(strip, ahead), layout.unit_bytes)
            unit, inputs = _Unit(b, layout, strip, loop.index), _inputs(b, layout, x, loop.index)
            places = [[_at(b, sums, 4 * column) for column in columns[2 * index :][:2]]]
            _emit_sums(b, layout, unit.levels, unit.factors, [inputs], places)


def _emit_zeros(b: ir.IRBuilder, sums: ir.Value, panels: ir.Value) -> None:
    with cgutils.for_range(b, b.mul(panels, I64(PANEL // LANES))) as loop:
        emit_store(b, emit_address(b, b.add(sums, b.mul(loop.index, I64(4 * LANES)))), FLOATS(0.0))


def _inputs(b: ir.IRBuilder, layout: StripLayout, x: ir.Value, unit: ir.Value) -> ir.Value:
    return b.add(x, b.mul(unit, I64(4 * unit_words(layout.input_bits))))


def _emit_rows(
    b: ir.IRBuilder, unit: _Unit, inputs: ir.Value, row_bytes: ir.Value, rows: ir.Value,
    sums: ir.Value, columns: Sequence[int],
) -> None:  # fmt: skip
    """Decode a unit once, and multiply all the rows by it."""
    layout = unit.layout
    levels = {(s, v): unit.levels(s, v) for s in range(layout.input_bits) for v in (0, 1)}
    factors = {(g, v): unit.factors(g, v) for g in range(layout.groups) for v in (0, 1)}
    whole = b.sub(rows, b.urem(rows, I64(_HEIGHT)))
    for first, end, height in (I64(0), whole, _HEIGHT), (whole, rows, 1):
        with cgutils.for_range_slice(b, first, end, I64(height)) as (top, _):
            own = b.add(sums, b.mul(top, I64(4 * PANEL)))
            x = b.add(inputs, b.mul(top, row_bytes))
            _emit_sums(
                b, layout, lambda *key: levels[key], lambda *key: factors[key],
                [b.add(x, b.mul(row_bytes, I64(row))) for row in range(height)],
                [[_at(b, own, 4 * (row * PANEL + c)) for c in columns] for row in range(height)],
            )  # fmt: skip


def _emit_sums(
    b: ir.IRBuilder,
    layout: StripLayout,
    levels: Callable[[int, int], ir.Value],
    factors: Callable[[int, int], tuple[ir.Value, ir.Value | None]],
    inputs: list[ir.Value],
    places: list[list[ir.Value]],
) -> None:
    """Add one unit's products to the sums at `places`, which are by row and then by vector."""
    bits, steps = layout.input_bits, layout.input_bits // layout.groups

    def word(row: int, index: int, kind: ir.Type) -> ir.Value:
        return emit_splat(b, emit_load(b, emit_address(b, _at(b, inputs[row], 4 * index)), kind))

    for group in range(layout.groups):
        dots = [[_Dot(b, layout) for _ in row] for row in places]
        for step in range(group * steps, (group + 1) * steps):
            weights = [levels(step, vector) for vector in (0, 1)]
            for row, own in enumerate(dots):
                x = word(row, step, ir.FloatType() if bits == 32 else I32)
                for dot, vector in zip(own, weights, strict=True):
                    dot.add(vector, x)
        scales = [factors(group, vector) for vector in (0, 1)]
        for row, own in enumerate(dots):
            for dot, (scale, less), place in zip(own, scales, places[row], strict=True):
                product, total = dot.result(), emit_load(b, emit_address(b, place))
                if bits < 32:
                    product = b.fmul(product, word(row, bits, ir.FloatType()))
                total = emit_fma(b, product, scale, total)
                if less is not None:
                    x_sum = word(row, bits + layout.groups + group, ir.FloatType())
                    total = emit_fma(b, b.fneg(x_sum), less, total)
                emit_store(b, emit_address(b, place), total)


class _Dot:
    """A running sum of products. Those of bytes stay in 16 bits for as long as they surely fit."""

    def __init__(self, b: ir.IRBuilder, layout: StripLayout) -> None:
        self._b, self._bits = b, layout.input_bits
        self._room = (2**15 - 1) // (2 * LARGEST_BYTE * largest_level(layout.format))
        self._total = FLOATS(0.0) if self._bits == 32 else WORDS(0)
        self._short, self._count = SHORTS(0), 0

    def add(self, levels: ir.Value, x: ir.Value) -> None:
        b = self._b
        if self._bits == 32:
            self._total = emit_fma(b, levels, x, self._total)
        elif self._bits == 16:
            self._total = emit_add_pairs(
                b, b.bitcast(x, SHORTS), b.bitcast(levels, SHORTS), self._total
            )
        elif BYTE_DOT:
            self._total = call(b, BYTE_DOT, WORDS, self._total, levels, x)
        else:
            self._short = b.add(self._short, emit_byte_pairs(b, levels, x))
            self._count += 1
            if self._count == self._room:
                self._widen()

    def result(self) -> ir.Value:
        if self._count:
            self._widen()
        return self._total if self._bits == 32 else self._b.sitofp(self._total, FLOATS)

    def _widen(self) -> None:
        self._total = emit_add_pairs(self._b, self._short, SHORTS(1), self._total)
        self._short, self._count = SHORTS(0), 0


def _emit_column(
    layout: StripLayout, b: ir.IRBuilder, weights: ir.Value, units: ir.Value, column: ir.Value,
    _: ir.Value, __: ir.Value, out: ir.Value,
) -> None:  # fmt: skip
    bits, lane = layout.input_bits, b.urem(column, I64(LANES))
    strip = b.add(weights, b.mul(b.udiv(column, I64(STRIP)), _strip_bytes(b, layout, units)))
    is_second = b.icmp_unsigned(">=", b.urem(column, I64(STRIP)), I64(LANES))

    def own(first: ir.Value, second: ir.Value) -> ir.Value:
        return b.extract_element(b.select(is_second, second, first), lane)

    with cgutils.for_range(b, units) as loop:
        unit, start = _Unit(b, layout, strip, loop.index), b.mul(loop.index, I64(4 * UNIT))
        pairs = [(unit.fields(group, 0), unit.fields(group, 1)) for group in range(layout.groups)]
        groups = [
            {name: own(first[name], second[name]) for name in first} for first, second in pairs
        ]
        for step in range(bits):
            word, count = own(unit.levels(step, 0), unit.levels(step, 1)), 32 // bits
            group, none = groups[step * layout.groups // bits], ir.FloatType()(0.0)
            for index in range(count):
                level = word
                if bits < 32:
                    level = b.uitofp(b.trunc(b.lshr(word, I32(index * bits)), I8), ir.FloatType())
                place = _at(b, b.add(out, start), 4 * (step * count + index))
                value = b.fmul(b.fsub(level, group.get("zeros", none)), group["scales"])
                emit_store(b, emit_address(b, place), b.fsub(value, group.get("offsets", none)))


def _strip_bytes(b: ir.IRBuilder, layout: StripLayout, units: ir.Value) -> ir.Value:
    return b.mul(b.udiv(units, I64(layout.block_units)), I64(layout.block_type.itemsize))


def _at(b: ir.IRBuilder, address: ir.Value, offset: int) -> ir.Value:
    return b.add(address, I64(offset))


def _offset(record: Any, name: str) -> int:
    return int(record.fields[name][1])
