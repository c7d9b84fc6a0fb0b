"""Compiles every kernel that an engine would launch, for a GPU that is not there.

    TRITON_INTERPRET=0 python -m tests.gpu.compile_ahead 90 ouro-1.4b [OPTION=JSON ...]
    TRITON_INTERPRET=0 python -m tests.gpu.compile_ahead 90 encoder config=JSON

The engine is built on tensors without storage, so the real launches choose the variants.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from depthbatch.backends.cuda.backend import TritonBackend
from depthbatch.backends.cuda.eager import EagerStage
from depthbatch.backends.quantizing import QuantizingBackend
from depthbatch.core.options import EngineOptions
from depthbatch.engine.runner.device.stages import DeviceStages
from depthbatch.engine.steps import Layout
from depthbatch.layers.basic import Scope
from depthbatch.models.config import Config
from depthbatch.models.encoders.encoder import BACKBONES
from depthbatch.models.families import model_for
from depthbatch.weights.weight import Weight, as_matrix

SHAPES = Path(__file__).parents[2] / "benchmarks" / "shapes"


class AbsentGpu:
    place, processors = torch.device("meta"), 132

    def write(self, target, source):
        pass

    def capture(self, programs):
        for program in programs.values():
            program()


class AbsentWeights:
    def __contains__(self, name):
        return False

    def take(self, name, *shape):
        shape = as_matrix(shape)
        return Weight(
            "float32", shape, lambda start, stop: np.zeros((stop - start, *shape[1:]), "f")
        )

    def skip(self, prefix):
        pass


def pretend_gpu(capability):
    driver = mock.Mock(get_current_target=lambda: GPUTarget("cuda", capability, 32))
    driver.get_current_device.return_value = capability  # Triton keeps a target for each
    triton.runtime.driver.set_active(driver)


def compiled(capability, work, left_out=()):
    """The kernels that `work` launches."""
    pretend_gpu(capability)
    kernels, launch = {}, triton.JITFunction.run

    def only_compile(function, *arguments, warmup, **keywords):
        if function.__name__ not in left_out:
            kernel = launch(function, *arguments, warmup=True, **keywords)
            kernels[kernel.hash] = kernel

    with mock.patch.object(triton.JITFunction, "run", only_compile):
        work()
    return [describe(kernel) for kernel in kernels.values()]


def compile_encoder(capability, config):
    config = Config(config | {"num_hidden_layers": 1, "vocab_size": 64})
    backbone = BACKBONES[config.get("model_type")](config)

    def work():
        backend = TritonBackend(AbsentGpu(), "bfloat16", False, None)
        with mock.patch.object(Weight, "slice_bounds", return_value=[]):
            backbone.load(Scope(AbsentWeights(), backend))
        EagerStage(backend, lambda ops: [backbone(ops)], [], 256).launch(256)

    return compiled(capability, work, ("_product", "_norm_add_norm", "_rotation"))  # as a decoder's


def compile_engine(capability, shape, settings):
    pretend_gpu(capability)
    config = json.loads((SHAPES / f"{shape}.json").read_text()) | {"num_hidden_layers": 2}
    config |= settings.pop("config", {})
    model, options = model_for(Config(config)), EngineOptions(**settings)
    dtype = settings.get("dtype", "bfloat16")
    coding = settings.get("kv_cache_dtype")
    backend = TritonBackend(AbsentGpu(), dtype, options.quantization == "int8", coding)
    rounds = options.quantization in ("int4", "fp8")
    loader = (
        QuantizingBackend(backend, options.quantization, model.vocabulary) if rounds else backend
    )
    with mock.patch.object(Weight, "slice_bounds", return_value=[(0, 1)] * rounds):
        model.load_from(AbsentWeights(), loader)
    sizes = options.max_num_seqs, options.max_num_batched_tokens, 64, model.loops
    layout = Layout(*sizes, model.cache.groups(), 99)
    return compiled(capability, lambda: DeviceStages(model, backend, layout, options, None))


def unset_registers(sass):
    """The uniform registers that are read above any line that sets them."""
    known, unset = set(), set()
    for opcode, operands in re.findall(r"\*/\s+(?:@\S+ )?([A-Z][\w.]*) ([^;]*);", sass):
        target = re.match(r"(?:U?P\w, )?UR(\d+)", operands)
        sources = re.findall(r"UR(\d+)", operands[target.end() if target else 0 :])
        unset |= set(map(int, sources)) - known
        if target:
            is_pair = ".64" in opcode or "WIDE" in opcode
            known |= {int(target[1]), int(target[1]) + is_pair}
    return sorted(unset)


def describe(kernel):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        words = subprocess.check_output(command, text=True).split()
        command = [triton.knobs.nvidia.nvdisasm.path, file.name]
        sass = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    usage, ptx = dict(word.split(":") for word in words if word.count(":") == 1), kernel.asm["ptx"]
    return {
        "name": kernel.name,
        "registers": int(usage["REG"]),
        "stack_bytes": int(usage["STACK"]),
        "unset_registers": unset_registers(sass),
        "shared_bytes": kernel.metadata.shared,
        "uses": [
            word
            for word in (
                "wgmma.mma",
                "mma.sync",
                "cp.async.cg",
                "cp.async.bulk",
                "ld.global.v4",
                "cos.approx",
            )
            if word in ptx
        ],
    }


if __name__ == "__main__":
    pairs = (argument.split("=", 1) for argument in sys.argv[3:])
    settings = {name: json.loads(value) for name, value in pairs}
    capability, shape = int(sys.argv[1]), sys.argv[2]
    if shape == "encoder":
        lines = compile_encoder(capability, settings["config"])
    else:
        lines = compile_engine(capability, shape, settings)
    for line in lines:
        print(json.dumps(line))
