"""Granite's real weights, which are too large for `make test`. `make test-real` runs this."""

import transformers

from depthbatch import LLM, SamplingParams
from tests.models.tiny import assert_matches
from tests.support import HI

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def test_it_matches_transformers():
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(GRANITE)
    llm = LLM(GRANITE, dtype="float32", kv_cache_tokens=2048)
    chat = tokenizer.apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    [result] = llm.chat(HI, SamplingParams(max_tokens=1), progress=False)
    assert result.prompt_token_ids == chat
    assert_matches(llm, model, [chat, "def fibonacci(n):", "Le café 你好"], 24)
