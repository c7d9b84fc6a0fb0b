"""Real embedders and a real reranker, against sentence-transformers."""

import numpy as np
import pytest
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer import modules

from depthbatch import LLM
from tests.encoders.tiny import scores, texts, tiny_encoder, vectors
from tests.support import MINI_PROMPTS

TEXTS = [
    *MINI_PROMPTS[:12],
    "How many people live in Berlin?",
    "Berlin has 3,520,031 registered inhabitants, in an area of 891.82 square kilometres.",
    "Wie viele Menschen leben in Berlin?",
    "柏林有多少人？ Le café est très bon. Привет, мир! 😀",
    "  Spaces,\ttabs\r\nand a last space ",
    "a",
    " ".join(MINI_PROMPTS) * 20,
]
EMBEDDERS = [
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"


@pytest.mark.parametrize("name", EMBEDDERS)
def test_vectors_match(name):
    expected = SentenceTransformer(name, device="cpu").encode(TEXTS, batch_size=1)
    lengths = np.linalg.norm(expected, axis=1)
    for dtype, least in (("float32", 0.9999), ("auto", 0.999)):
        llm = LLM(name, dtype=dtype)
        ours = vectors(llm.embed(TEXTS, truncate_prompt_tokens=-1))
        cosines = (ours * expected).sum(1) / np.linalg.norm(ours, axis=1) / lengths
        print(name, dtype, cosines.min())
        assert cosines.min() > least
        np.testing.assert_allclose(np.linalg.norm(ours, axis=1), lengths, rtol=0.02)
        np.testing.assert_array_equal(vectors(llm.embed(TEXTS[3]))[0], ours[3])


def test_the_reranker_gives_the_same_order():
    query, documents = TEXTS[12], TEXTS[11:]
    expected = CrossEncoder(RERANKER, device="cpu").predict([(query, text) for text in documents])
    for dtype, tolerance in (("float32", 1e-3), ("auto", 0.1)):
        llm = LLM(RERANKER, dtype=dtype)
        ours = scores(llm.score(query, documents, truncate_prompt_tokens=-1))
        print(dtype, abs(ours - expected).max())
        np.testing.assert_allclose(ours, expected, atol=tolerance)
        assert ours.argsort().tolist() == expected.argsort().tolist()


@pytest.mark.parametrize("family", ["bert", "qwen3"])
def test_what_sentence_transformers_saves_today_is_read(tmp_path, family):
    tiny_encoder(tmp_path / "body", family)
    parts = [
        modules.Transformer(str(tmp_path / "body"), max_seq_length=20),
        modules.Pooling(48, ("lasttoken", "mean", "weightedmean"), include_prompt=False),
        modules.Dense(144, 30),
        modules.LayerNorm(30),
        modules.Normalize(),
    ]
    model = SentenceTransformer(modules=parts, prompts={"query": "w1 w2 "}, device="cpu")
    model.save(str(tmp_path / "saved"), create_model_card=False)
    inputs, llm = texts(3, 9, 40), LLM(tmp_path / "saved", dtype="float32")
    for prompt in (None, "query"):
        ours = vectors(llm.embed(inputs, prompt_name=prompt, truncate_prompt_tokens=-1))
        expected = model.encode(inputs, prompt_name=prompt, batch_size=1)
        np.testing.assert_allclose(ours, expected, atol=1e-4)
