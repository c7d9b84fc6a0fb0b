"""Our answers and llama.cpp's on one GGUF file, against float32 arithmetic on the same values.

    python benchmarks/gguf_fidelity.py FILE.gguf http://127.0.0.1:8080

The URL is that of a llama-server with the same file. It continues each prompt, and the logprobs of
its tokens are compared. So are the tokens of awkward text.
"""

import json
import sys
from pathlib import Path

import httpx
import numpy as np

from depthbatch import LLM, SamplingParams

PROMPTS = Path(__file__).parents[1] / "tests" / "data" / "ouro-mini-prompts.jsonl"
AWKWARD = [
    " ",
    "  two  spaces \n\n\t tab\r\n",
    "I'M can't we'Ve 'd",
    "1234567 3.14 ½ ٣٤ x2y   42",
    "é e\u0301 ß İ ﬁ \u00a0\u200b\ufeff",
    "你好, мир! مرحبا हिन्दी 🦙👩‍👩‍👧",
    "<|im_start|>user<|endoftext|> <|end_of_role|>",
    "def f(x):\n        return x**2  # !!!???...",
]


def last_logprobs(llm, sequences, count):
    params = SamplingParams(max_tokens=1, logprobs=0)
    results = llm.generate(sequences, params, echo=True, progress=False)
    return np.array([[e.logprob for e in r.outputs[0].logprobs[-count - 1 : -1]] for r in results])


def main(file, url, count=32):
    llm, peer = LLM(file, kv_cache_tokens=4096), httpx.Client(base_url=url, timeout=600)

    def tokenize(text):
        return peer.post("/tokenize", json={"content": text, "add_special": True}).json()["tokens"]

    ours = llm.generate(AWKWARD, SamplingParams(max_tokens=1), progress=False)
    pairs = zip(AWKWARD, ours, strict=True)
    print("Tokenized otherwise:", [x for x, r in pairs if r.prompt_token_ids != tokenize(x)])

    sequences, theirs = [], []
    for line in PROMPTS.read_text().splitlines()[:16]:
        prompt = tokenize(json.loads(line)["prompt"])
        body = {"prompt": prompt, "n_predict": count, "n_probs": 1, "temperature": 0}
        made = peer.post("/completion", json=body).json()["completion_probabilities"]
        if len(made) == count:
            sequences.append(prompt + [token["id"] for token in made])
            theirs.append([token["logprob"] for token in made])
    exact = LLM(file, kernels="reference", dtype="float32", kv_cache_tokens=4096)
    expected = last_logprobs(exact, sequences, count)
    for name, found in ("depthbatch", last_logprobs(llm, sequences, count)), ("llama.cpp", theirs):
        print(f"{name}: mean distance {np.abs(found - expected).mean():.4f} of {expected.size}")


if __name__ == "__main__":
    main(*sys.argv[1:])
