"""Perplexity on the texts of a JSONL file, of a model and of its variants.

    python benchmarks/perplexity.py MODEL FILE quantization=int4 "model=a.gguf kv_cache_dtype=int8"

A line's text is its string fields, joined. A variant is options of `LLM`, and is compared with the
plain model in bfloat16.
"""

import argparse
import json
from pathlib import Path

import numpy as np

from depthbatch import LLM, SamplingParams
from depthbatch.calibration.intervals import ratio_of_sums


def losses(texts, **options):
    """Each text's summed loss, and its count of scored tokens."""
    llm = LLM(**{"dtype": "bfloat16", "prefix_caching": False, "kv_cache_tokens": 8192} | options)
    params = SamplingParams(max_tokens=1, logprobs=0, temperature=0)
    results = llm.generate(texts, params, echo=True, progress=False)
    scored = [[token.logprob for token in r.outputs[0].logprobs[1:-1]] for r in results]
    return np.array([-sum(text) for text in scored]), np.array([len(text) for text in scored])


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    parser.add_argument("variants", nargs="+")
    parser.add_argument("--texts", type=int)
    parser.add_argument("--depth", type=int)
    arguments = parser.parse_args()
    lines = map(json.loads, arguments.file.read_text().splitlines()[: arguments.texts])
    texts = ["\n".join(v for v in line.values() if isinstance(v, str)) for line in lines]
    common = {"model": arguments.model, "depth": arguments.depth}
    exact, counts = losses(texts, **common)
    before = np.exp(exact.sum() / counts.sum())
    print(f"{counts.sum():,} tokens: {before:.3f}")
    for variant in arguments.variants:
        rounded, _ = losses(texts, **common | dict(pair.split("=", 1) for pair in variant.split()))
        _, low, high = np.expm1(ratio_of_sums(rounded - exact, counts))
        after = np.exp(rounded.sum() / counts.sum())
        print(f"{variant}: {after:.3f}, {after / before - 1:+.2%} (95%: {low:+.2%} to {high:+.2%})")


if __name__ == "__main__":
    main()
