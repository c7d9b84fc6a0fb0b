"""Perplexity with `--quantization int8` against bfloat16, on the texts of a JSONL file.

Usage: perplexity.py MODEL FILE [TEXTS]. A line's text is its string fields, joined.
"""

import json
import sys
from pathlib import Path

import numpy as np

from depthbatch import LLM, SamplingParams
from depthbatch.calibration.intervals import ratio_of_sums


def losses(model, texts, quantization):
    """Each text's summed loss, and its count of scored tokens."""
    llm = LLM(model, dtype="bfloat16", quantization=quantization, prefix_caching=False)
    params = SamplingParams(max_tokens=1, logprobs=0, temperature=0)
    results = llm.generate(texts, params, echo=True, progress=False)
    scored = [[token.logprob for token in r.outputs[0].logprobs[1:-1]] for r in results]
    return np.array([-sum(text) for text in scored]), np.array([len(text) for text in scored])


def main(model, file, most=None):
    lines = map(json.loads, Path(file).read_text().splitlines()[: most and int(most)])
    texts = ["\n".join(v for v in line.values() if isinstance(v, str)) for line in lines]
    (exact, counts), (rounded, _) = (losses(model, texts, kind) for kind in (None, "int8"))
    _, low, high = np.expm1(ratio_of_sums(rounded - exact, counts))
    before, after = (np.exp(loss.sum() / counts.sum()) for loss in (exact, rounded))
    print(
        f"{counts.sum():,} tokens: bfloat16 {before:.3f}, int8 {after:.3f},"
        f" {after / before - 1:+.2%} (95%: {low:+.2%} to {high:+.2%})"
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
