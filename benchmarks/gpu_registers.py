"""The registers and spills of every kernel at real shapes, compiled for Hopper without a card.

    python benchmarks/gpu_registers.py                     every case below
    python benchmarks/gpu_registers.py llama-3.1-8b:int4   one of them

An engine of the default size chooses the variants. Triton's own ptxas compiles them, and its
cuobjdump reads what each thread takes. A kernel that spills has a stack.
"""

import json
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
INKLING = {"layer_types": ["hybrid_sliding", "hybrid"], "n_layers_per_attn_res_block": 1}
INKLING |= {"loop_layer_index_start": 1, "loop_layer_index_end": 2, "n_routed_experts": 8}
CASES = {
    "ouro-1.4b": {},
    "llama-3.1-8b": {},
    "llama-3.1-8b:int8": {"quantization": "int8", "kv_cache_dtype": "int8"},
    "llama-3.1-8b:fp8": {"quantization": "fp8", "kv_cache_dtype": "fp8"},
    "llama-3.1-8b:int4": {"quantization": "int4"},
    "huginn-0125": {},
    "qwen3-30b-a3b": {},
    "qwen3-30b-a3b:int4": {"quantization": "int4"},
    "qwen3.5-0.8b": {"config": {"full_attention_interval": 2}},
    "gemma-3-1b": {},
    "inkling-2-mini": {"config": INKLING},
}


def kernels(case: str) -> list[dict]:
    settings = {"max_num_seqs": 256, "max_num_batched_tokens": 2048} | CASES[case]
    command = [sys.executable, "-m", "tests.gpu.compile_ahead", "90", case.split(":")[0]]
    command += [f"{name}={json.dumps(value)}" for name, value in settings.items()]
    lines = subprocess.check_output(command, cwd=ROOT, env=os.environ | {"TRITON_INTERPRET": "0"})
    return [json.loads(line) for line in lines.splitlines()]


def main() -> None:
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"there is no case {min(unknown)!r}; choose from {', '.join(CASES)}")
    for case in sys.argv[1:] or CASES:
        by_name = defaultdict(list)
        for kernel in kernels(case):
            by_name[kernel["name"][1:]].append(kernel)
        print(f"{case:<20} variants  registers  that spill  most bytes of stack", flush=True)
        for name, variants in by_name.items():
            registers = sorted(each["registers"] for each in variants)
            stacks = [each["stack_bytes"] for each in variants]
            print(
                f"  {name:<18} {len(variants):8}  {registers[0]:3} to {registers[-1]:3}"
                f" {sum(map(bool, stacks)):10}  {max(stacks):19}",
                flush=True,
            )


if __name__ == "__main__":
    main()
