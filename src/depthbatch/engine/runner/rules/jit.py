"""Compiles the rules, so that a call from Python costs about as much as a call of `len`.

Numba's dispatcher inspects every argument of every call. We skip it: a function is compiled once,
for the types in its annotations, and its many arrays travel together in one `Shared` record.
"""

import functools
import hashlib
import inspect
import struct
from collections.abc import Callable
from pathlib import Path
from types import FunctionType
from typing import Annotated, Any, ClassVar, TypeVar, cast

import numba
import numpy as np
from numba.core import types
from numba.extending import models, register_jitable, register_model
from numpy.typing import NDArray

from depthbatch.core import sampling
from depthbatch.engine import steps

_Function = TypeVar("_Function", bound=Callable[..., Any])

# No rule allocates, so none needs reference counts. A bad index raises, as it would in NumPy.
_OPTIONS = {"_nrt": False, "boundscheck": True, "error_model": "numpy"}
_SCALARS = {int: types.int64, float: types.float64, bool: types.boolean}

Flags = Annotated[NDArray[Any], types.boolean[:]]
Int32s = Annotated[NDArray[Any], types.int32[:]]
Int64s = Annotated[NDArray[Any], types.int64[:]]
Int32Grid = Annotated[NDArray[Any], types.int32[:, :]]
DoubleGrid = Annotated[NDArray[Any], types.float64[:, :]]
FloatGrid = Annotated[NDArray[Any], types.float32[:, :]]
Int64Grid = Annotated[NDArray[Any], types.int64[:, :]]


def rule(function: _Function) -> _Function:
    """Let compiled code call a function."""
    return cast(_Function, register_jitable(**_OPTIONS)(function))


def inlined(function: _Function) -> _Function:
    """A rule that returns a view. Without reference counts, Numba allows that only inline."""
    return cast(_Function, numba.njit(function, inline="always"))


def compiled(function: _Function) -> _Function:
    """A function's machine code, for Python to call. It is compiled once and kept on disk."""
    return cast(_Function, _compile(function))


@functools.cache
def _compile(function: FunctionType) -> Any:
    signature = tuple(map(_numba_type, _annotations(function).values()))
    # Numba misses edits in other files, but it names its cache files after the function.
    sources = sorted(Path(__file__).parent.glob("*.py"))
    sources += [Path(inspect.getfile(each)) for each in (function, steps, sampling)]
    digest = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()
    named = FunctionType(function.__code__, function.__globals__)
    named.__qualname__ = f"{function.__name__}_{digest[:12]}"
    options = _OPTIONS | {"no_cfunc_wrapper": True}
    try:
        return numba.njit(named, cache=True, **options).compile(signature)
    except (RuntimeError, OSError):  # nowhere to keep the cache
        return numba.njit(named, **options).compile(signature)


class _Record(types.Record):  # type: ignore[misc]
    """A record whose fields may be arrays, so that NumPy has no type for it but its bytes."""

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(f"V{self.size}")


register_model(_Record)(models.RecordModel)


class Shared:
    """Arrays and numbers that Python and compiled code both see. A subclass annotates them.

    Its `data` is a record that holds each number, and Numba's own header for each array.
    """

    record: ClassVar[Any]

    def __init_subclass__(cls) -> None:
        fields, size = [], 0
        for name, annotation in _annotations(cls).items():
            kind = _numba_type(annotation)
            fields.append((name, {"type": kind, "offset": size}))
            if isinstance(kind, types.Array):
                size += 8 * (5 + 2 * kind.ndim)
            else:
                setattr(cls, name, _number("d" if annotation is float else "q", size))
                size += 8
        cls.record = _Record(fields, size, aligned=True)

    def __init__(self, **values: Any) -> None:
        """Numbers start at zero. Every array is given here, and is never replaced."""
        self.data = bytearray(self.record.size)
        for name, kind in self.record.members:
            if isinstance(kind, types.Array):
                array, given = values[name], numba.typeof(values[name])
                if kind not in (given, given.copy(layout="A")):
                    raise TypeError(f"{name} must be {kind}, not {given}")
                header = 0, 0, array.size, array.itemsize, array.ctypes.data  # it has no owner
                words = *header, *array.shape, *array.strides
                struct.pack_into(f"{len(words)}q", self.data, self.record.offset(name), *words)
        for name, value in values.items():
            setattr(self, name, value)


def _number(code: str, offset: int) -> property:
    return property(
        lambda self: struct.unpack_from(code, self.data, offset)[0],
        lambda self, value: struct.pack_into(code, self.data, offset, value),
    )


def _annotations(owner: Any) -> dict[str, Any]:
    return {name: each for name, each in inspect.get_annotations(owner).items() if name != "return"}


def _numba_type(annotation: Any) -> Any:
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    return getattr(annotation, "record", None) or annotation.__metadata__[0]
