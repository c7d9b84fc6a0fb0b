"""How kernels are declared to Numba, and how their machine code is cached."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.typing.templates import ConcreteTemplate, infer_global
from numba.extending import lower_builtin

from depthbatch.backends.cpu.target import BFLOAT16_DOT, LANES
from depthbatch.backends.interface import Rows

Function = TypeVar("Function", bound=Callable[..., Any])

# Types that exist only in compiled code.
Pointer = Any
Record = Any

I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))
INT, FLOAT, VOID = types.int64, types.float32, types.void
FLOAT_POINTER, INT32_POINTER = types.CPointer(types.float32), types.CPointer(types.int32)


def kernel(function: Function) -> Function:
    """Compile a function that only other compiled code calls."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "_nrt": False}
    return cast(Function, numba.njit(function, error_model="numpy", **options))


def source_digest() -> int:
    """A number that changes with anything that shapes the kernels' code."""
    digest = hashlib.sha256(str((LANES, BFLOAT16_DOT)).encode())
    package = Path(__file__).parents[2]
    sources = [*package.glob("backends/*.py"), *package.glob("backends/cpu/*.py")]
    sources += [package / f"core/{name}.py" for name in ("groups", "params", "sampling")]
    sources += [package / "weights/formats.py"]
    for source in sorted(sources):
        digest.update(source.read_bytes())
    return int.from_bytes(digest.digest()[:7])


def instruction(
    result: Any, *arguments: Any, of: Callable[..., Any] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Turn `emit(builder, *values)`, which writes LLVM IR, into a function for kernels.

    With `of`, it becomes that function's or operator's meaning for these argument types.
    """

    def declare(emit: Callable[..., Any]) -> Callable[..., Any]:
        def handle(*_: Any) -> Any:
            raise TypeError(f"{emit.__name__} runs only inside a kernel")

        def lower(context: Any, builder: ir.IRBuilder, _: Any, values: Any) -> Any:
            value = emit(builder, *values)
            return context.get_dummy_value() if result is VOID else value

        function = of or handle
        members = {"key": function, "cases": [result(*arguments)]}
        template = type(emit.__name__, (ConcreteTemplate,), members)
        infer_global(function, types.Function(template))
        lower_builtin(function, *arguments)(lower)
        return function

    return declare


def call(builder: ir.IRBuilder, name: str, result: ir.Type, *values: ir.Value) -> ir.Value:
    """Emit a call of an LLVM intrinsic or a C function."""
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def pointer_to(element: Any, ir_type: ir.Type) -> Callable[..., Any]:
    """A function from (address, index) to a pointer at that element."""

    @instruction(types.CPointer(element), INT, INT)
    def point(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
        return builder.gep(builder.inttoptr(address, ir_type.as_pointer()), [index])

    return point


def record_at(dtype: np.dtype[np.void]) -> Callable[..., Any]:
    """A function from an address to the record of this type that lies there."""

    @instruction(numba.from_dtype(dtype), INT)
    def view(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
        return builder.inttoptr(address, ir.ArrayType(I8, dtype.itemsize).as_pointer())

    return view


def arguments(integers: str, floats: str = "") -> np.dtype[np.void]:
    """The record of an operation's arguments. Addresses are integers; strides count elements."""
    return record_type(f"kind batch {integers}", floats)


def record_type(integers: str, floats: str = "") -> np.dtype[np.void]:
    fields = [(name, "i8") for name in integers.split()]
    return np.dtype(fields + [(name, "f4") for name in floats.split()], align=True)


floats = pointer_to(types.float32, ir.FloatType())
ints = pointer_to(types.int32, I32)
octets = pointer_to(types.int8, I8)
shorts = pointer_to(types.int16, I16)
longs = pointer_to(types.int64, I64)

# What changes between two runs of a program. Every operation points at it.
BATCH = np.dtype([(name, "i8") for name in ("rows", *Rows._fields, "groups")])
batch_at = record_at(BATCH)


@kernel
def ceil_div(count: int, size: int) -> int:
    return (count + size - 1) // size


@kernel
def least_tasks(threads: int) -> int:
    """With fewer, some threads would wait long for the last one."""
    return 2 * threads if threads > 1 else 1


TILE = ir.FunctionType(ir.VoidType(), [I64] * 6)  # see `quantized_tiles.py`


@instruction(VOID, *[INT] * 7)
def call_tile(builder: ir.IRBuilder, address: ir.Value, *values: ir.Value) -> None:
    builder.call(builder.inttoptr(address, TILE.as_pointer()), values)
