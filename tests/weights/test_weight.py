"""Lazy weights give the numbers that NumPy gives, and loading holds only a slice at a time."""

import tracemalloc

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from depthbatch.backends.cpu.backend import CpuBackend
from depthbatch.weights import weight as module
from depthbatch.weights.formats import FP8_VALUES, to_bfloat16, to_floats
from depthbatch.weights.safetensors import read_safetensors
from depthbatch.weights.weight import Weight, concat


@pytest.mark.parametrize("format", ["float16", "bfloat16", "float32", "float64"])
def test_cutting_and_joining_in_slices(tmp_path, monkeypatch, format):
    monkeypatch.setattr(module, "_SLICE_NUMBERS", 50)
    generator, path = np.random.default_rng(0), tmp_path / "model.safetensors"
    a, b = torch.randn(23, 12).to(getattr(torch, format)), torch.randn(9, 12).bfloat16()
    save_file({"a": a, "b": b}, path)
    reader, order = read_safetensors([path]), generator.permutation(32)[:30]
    joined = concat(reader.take("a", 23, 12), reader.take("b", 9, 12))
    weight = joined.rows(order).columns(2, 9)

    wanted = np.concatenate([a.float(), b.float()])
    starts, slices = zip(*weight.slices(unit=4), strict=True)
    assert starts == tuple(range(0, 30, 4))
    np.testing.assert_array_equal(
        to_floats(weight.format, np.concatenate(slices)), wanted[order, 2:9]
    )
    others = joined, joined.rows(order), joined.rows(order[::-1]).columns(2, 9)
    assert len({w.origin for w in (weight, *others, joined.rows(order).columns(3, 10))}) == 5


def test_number_types_that_numpy_lacks_are_torchs():
    bits = np.random.default_rng(0).integers(1 << 32, size=10_000, dtype=np.uint32)
    values = np.append(bits, bits >> 15 << 15).view(np.float32)  # the second half has ties
    rounded = torch.tensor(values).bfloat16().float()
    np.testing.assert_array_equal(to_floats("bfloat16", to_bfloat16(values)), rounded)
    codes = torch.arange(256).to(torch.uint8)
    np.testing.assert_array_equal(FP8_VALUES, codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("int8", [False, True])
def test_packing_makes_no_copy_of_a_whole_matrix(int8):
    array = np.broadcast_to(np.ones(1024, "float16"), (32_768, 1024))
    backend = CpuBackend("bfloat16", 1, int8)
    backend.matrix(concat(Weight.of(array), Weight.of(array[:100])))
    tracemalloc.start()  # it sees NumPy's arrays, but not the mapped memory that they go into
    try:
        backend.pack()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert 0 < peak < array.size / 2
