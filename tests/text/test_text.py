"""Tokens become the text that the tokenizer itself would decode, with stops cut exactly."""

import random

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models

from depthbatch import SamplingParams
from depthbatch.core.checkpoint import Checkpoint
from depthbatch.core.errors import ConfigError
from depthbatch.core.protocol import Finished, Output, Request
from depthbatch.core.sampling import Samples
from depthbatch.core.timings import Timings
from depthbatch.frontend.choice import Choice
from depthbatch.frontend.echo import Echo
from depthbatch.frontend.events import gather
from depthbatch.frontend.stops import StopFilter
from depthbatch.frontend.tokenizer import Tokenizer
from depthbatch.frontend.turn import TurnShape
from tests.support import OURO_MINI, SMOLLM2, edited_copy


def pieces(tokenizer, tokens, is_chat=False, **settings):
    request = Request(0, np.array([1]), 99, 1, 0, sampling=SamplingParams(**settings))
    choice, texts = Choice(0, request, tokenizer, TurnShape() if is_chat else None), []
    for token in tokens:
        samples = Samples.zeros(1)
        samples.tokens[0] = token
        choice.add(Output(np.array([0]), samples, np.array([1])), 0)
        texts.append(gather(0, choice.read()).content)
    choice.finish(Finished(0, "length", Timings(), 0))
    return [*texts, gather(0, choice.read()).content]


@pytest.fixture(scope="module")
def smollm2():
    return Checkpoint.open(SMOLLM2)


def test_a_split_character_is_sent_once_and_whole(smollm2):
    tokenizer = Tokenizer(smollm2)
    assert pieces(tokenizer, [10813, 242, 218]) == ["", "", "😀", ""]
    assert pieces(tokenizer, [10813, 242]) == ["", "", "\ufffd"]


def test_any_tokens_decode_as_the_library_decodes_them(smollm2):
    ours = Tokenizer(smollm2)
    theirs = tokenizers.Tokenizer.from_file(str(smollm2.folder / "tokenizer.json"))
    rng = random.Random(0)
    for _ in range(2000):
        tokens = [rng.randrange(rng.choice([260, 49152])) for _ in range(8)]
        assert "".join(pieces(ours, tokens)) == theirs.decode(tokens)


@pytest.fixture(scope="module")
def mini():
    return Tokenizer(Checkpoint(OURO_MINI))


@settings(max_examples=300)
@given(st.lists(st.text("ab é😀\u2028\n", max_size=4)), st.text("ab é😀", min_size=1, max_size=3))
def test_any_text_streams_back_up_to_its_stop(mini, parts, stop):
    tokens = [token for part in parts for token in mini.encode(part, False, "prompt")]
    text = "".join(parts)
    assert "".join(pieces(mini, tokens)) == text
    assert "".join(pieces(mini, tokens, stop=stop)) == text.partition(stop)[0]


def test_an_echo_leaves_out_an_opening_token_that_was_added(mini):
    tokens = [0, *mini.encode("Once upon", False, "prompt")]
    typed, as_ids = (Echo.of(mini, tokens, text, False) for text in ("Once upon", None))
    assert (typed.text, typed.offsets[:2]) == ("Once upon", [0, 0])
    assert (as_ids.text, as_ids.offsets[:2]) == ("<|endoftext|>Once upon", [0, 13])


def test_sentencepiece_spaces_and_bytes(tmp_path):
    vocabulary = ["▁Hello", "▁", "world", "<0xC3>", "<0xA9>"]
    inner = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(vocabulary)}, []))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    inner.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    inner.save(str(tmp_path / "tokenizer.json"))
    tokenizer, tokens = Tokenizer(Checkpoint(tmp_path)), [0, 1, 2, 3, 4, 0, 77]
    assert "".join(pieces(tokenizer, tokens)) == " Hello worldé Hello"
    assert "".join(pieces(tokenizer, tokens, is_chat=True)) == "Hello worldé Hello"


def test_tokens_declared_only_in_the_tokenizers_config(tmp_path):
    def declaring(token_id):
        added = {token_id: {"content": "<think>", "special": False, "normalized": False}}
        edited_copy(OURO_MINI, tmp_path, "tokenizer_config.json", added_tokens_decoder=added)
        return Tokenizer(Checkpoint(tmp_path))

    assert declaring(4096).encode("<think>", False, "prompt") == [4096]
    assert pieces(declaring(4096), [4096]) == ["<think>", ""]
    with pytest.raises(ConfigError, match="the id 5000"):
        declaring(5000)


def test_stops_against_a_search_of_the_whole_text():
    rng = random.Random(0)

    def word(longest):
        return "".join(rng.choices("ab", k=rng.randint(1, longest)))

    for _ in range(3000):
        stops, parts = [word(6) + "b" for _ in range(2)], [word(3) for _ in range(5)]
        stop_filter, sent, text = StopFilter(stops), "", ""
        for part in parts:
            sent, text = sent + stop_filter.feed(part), text + part
            if starts := [text.index(stop) for stop in stops if stop in text]:
                assert (stop_filter.matched, sent) == (True, text[: min(starts)])
                break
            assert sent == text or any(stop.startswith(text[len(sent) :]) for stop in stops)
        else:
            assert (stop_filter.matched, sent + stop_filter.flush()) == (False, text)
