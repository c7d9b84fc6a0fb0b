"""Settings that compile the kernels for other processors. Run as a script, it compiles them all."""

import os
import subprocess
import sys

from llvmlite import binding

from depthbatch.backends.cpu.target import BFLOAT16_DOT, LANES

KINDS = {(4, False), (8, False), (16, False), (16, True)}  # lanes, and bfloat16 dot products


def others():
    """The environment for each kind of processor that this one is not."""
    targets = {}
    for lanes, dot in sorted(KINDS - {(LANES, BFLOAT16_DOT)}):
        forced = {"DEPTHBATCH_VECTOR_LANES": str(lanes), "DEPTHBATCH_BFLOAT16_DOT": str(int(dot))}
        if lanes == 8 and binding.get_host_cpu_features().get("avx2"):
            # The very instructions of an AVX2 machine, and the width that we choose for them.
            forced = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma,+f16c"}
        targets[lanes, dot] = os.environ | forced
    return targets


if __name__ == "__main__":
    program = "from depthbatch.backends.cpu.threads import ThreadPool; ThreadPool(1)"
    for environment in [os.environ, *others().values()]:  # in turn, as they share a cache
        subprocess.check_call([sys.executable, "-c", program], env=environment)
