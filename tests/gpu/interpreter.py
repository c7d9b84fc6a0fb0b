"""Makes Triton's interpreter treat bfloat16 as a GPU does, and spares it some repeated work."""

import contextlib
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpretedFunction, InterpreterBuilder, TensorHandle

_cast, _dot = InterpreterBuilder.cast_impl, InterpreterBuilder.create_dot
_patch_lang, _patch_tensor = interpreter._patch_lang, interpreter._patch_lang_tensor


def _cast_to_nearest(builder, source, target):
    """Its own cuts the low bits off, and takes an integer for the bits."""
    if (source.dtype.scalar, target.scalar) == (tl.int8, tl.bfloat16):
        source = _cast(builder, source, tl.float32)
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
        rounded = torch.tensor(source.data).bfloat16().view(torch.uint16)
        return TensorHandle(rounded.numpy(), tl.bfloat16)
    if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
        return TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    return _cast(builder, source, target)


def _dot_by_rows(builder, a, b, total, *options):
    """Its own multiplies bfloat16's bits as integers, and BLAS rounds a row by where it lies."""
    a, b = (_cast_to_nearest(builder, x, tl.float32).data.astype(np.float64) for x in (a, b))
    return TensorHandle((a @ b + total.data).astype(np.float32), tl.float32)


def _index_by_item(tensor, scope):
    """Triton 3.6 calls `int` on an array, which NumPy no longer allows."""
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))


def _patch_all(function):
    """Both of the language's namespaces, once for a launch and not at each inner call."""
    return _patch_lang(mock.Mock(__globals__={"tl": tl, "core": tl.core}))


@contextlib.contextmanager
def mended():
    with (
        mock.patch.multiple(
            InterpreterBuilder, cast_impl=_cast_to_nearest, create_dot=_dot_by_rows
        ),
        mock.patch.multiple(interpreter, _patch_lang=_patch_all, _patch_lang_tensor=_index_by_item),
        mock.patch.object(
            InterpretedFunction, "__call__", lambda self, *a, **k: self.rewrite()(*a, **k)
        ),
    ):
        yield
