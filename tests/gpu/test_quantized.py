"""Quantized weights and the 8-bit cache in Triton, against the reference."""

import numpy as np
import pytest
import torch

from depthbatch import SamplingParams
from tests import quantized
from tests.gpu.support import ON_GPU
from tests.gpu.test_engine import tiny
from tests.gpu.test_ops import check_rowwise
from tests.support import run

# The interpreter is slow, so it takes one format of each kind.
SOME = (
    "Q3_K",
    "Q5_1",
    "IQ4_XS",
    "MXFP4",
    "gptq3",
    "w8",
    "fp8",
    "nvfp4",
    "act-order",
    "gated",
    "joined",
)


@pytest.mark.parametrize("case", quantized.PRODUCTS if ON_GPU else SOME)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16][not ON_GPU :], ids=str)
def test_products(dtype, case):
    check_rowwise(dtype, *quantized.PRODUCTS[case], count=5)


def test_experts_in_act_order():
    check_rowwise(torch.bfloat16, *quantized.PRODUCTS["experts in act-order"], count=1)


@pytest.mark.parametrize("name", quantized.FORMATS)
def test_an_embedding_has_the_values_of_its_format(name):
    check_rowwise(torch.float32, *quantized.embedding(name), count=2)


@pytest.mark.parametrize("coding", ["int8", "fp8"])
def test_an_8_bit_cache_gives_the_references_answer(coding, tmp_path):
    params = SamplingParams(max_tokens=2, temperature=0, logprobs=0, ignore_eos=True)
    ours, expected = (
        [entry.logprob for entry in run(llm, [[5, 6, 7, 8]], params)[0].outputs[0].logprobs]
        for llm in tiny("one loop", tmp_path, kv_cache_dtype=coding)
    )
    np.testing.assert_allclose(ours, expected, atol=1e-4)
