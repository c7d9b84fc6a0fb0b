"""Says which tensor-core instructions Triton chooses for each tile that may serve a row.

    TRITON_INTERPRET=0 python -m tests.gpu.compile_tiles 80 90 100

The choice is made in Triton's GPU IR, so compiling stops there, which saves most of its time.
"""

import json
import re
import sys
from unittest import mock

import torch
import triton
from triton.backends.nvidia.compiler import CUDABackend

from depthbatch.backends.cuda.attention import Tiling, attend
from depthbatch.backends.cuda.cache import LayerCache
from depthbatch.backends.cuda.matrix import Matrix
from depthbatch.backends.cuda.product import product
from depthbatch.backends.cuda.tiles import choose_tile
from depthbatch.backends.interface import Attention
from depthbatch.core.groups import KVShape
from tests.gpu.compile_ahead import pretend_gpu

INSTRUCTIONS = {"tt.dot": "mma.sync", "ttng.warp_group_dot": "wgmma", "ttng.tc_gen5_mma": "tcgen05"}


class Lowered(Exception):
    pass


def stop(backend, module, *_):
    raise Lowered(str(module))


def instructions(launch, *arguments):
    try:
        launch(*arguments)
    except Lowered as lowered:
        code = str(lowered)
    found = {name for op, name in INSTRUCTIONS.items() if f"{op} " in code}
    # With a kWidth over 2, each instruction takes other inputs than the next 16.
    found |= {f"kWidth {n}" for n in re.findall(r"kWidth = (\d+)", code) if n != "2"}
    return " + ".join(sorted(found))


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def products(outputs, inputs, int8):
    weight = empty(outputs, inputs, dtype=torch.int8 if int8 else torch.bfloat16)
    matrix = Matrix(weight, scales=empty(outputs, dtype=torch.float32) if int8 else None)
    for tile in {choose_tile(n, outputs, inputs, torch.bfloat16, 132) for n in range(1, 2049)}:
        yield instructions(product, empty(1, inputs), matrix, torch.bfloat16, tile)


def attentions(group, size):
    qkv, keys = empty(1, (group + 2) * size), empty(9, size)
    cache = LayerCache(KVShape(1, size), 0, keys, keys)
    rows, slots, arrivals = (empty(1, n, dtype=torch.int32) for n in (32, 4096, 1))
    # Decoding a few streams, some and many, and a prefill chunk.
    for count, lanes in [(1, 16), (32, 16), (256, 16), (256, 64)]:
        tiling, layer = Tiling.of(count, count, group, lanes, 32), Attention(0, group)
        yield instructions(attend, qkv, rows, cache, slots, layer, tiling, arrivals)


def survey(capability):
    pretend_gpu(capability)
    kernels = {
        "bfloat16": products(4096, 4096, False),
        "int8": products(4096, 4096, True),
        "attention": attentions(4, 128),
    }
    if capability == 90:
        kernels["int8 without TMA"] = products(4096, 4104, True)
    return {name: sorted(set(tiles)) for name, tiles in kernels.items()}


if __name__ == "__main__":
    triton.knobs.compilation.always_compile = True
    with mock.patch.object(CUDABackend, "make_llir", stop):
        print(json.dumps({capability: survey(int(capability)) for capability in sys.argv[1:]}))
