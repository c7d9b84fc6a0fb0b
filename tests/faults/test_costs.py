"""Work that a request could make far larger than its job needs, counted and not timed."""

from depthbatch.core.checkpoint import Checkpoint
from depthbatch.frontend.stops import StopFilter
from depthbatch.frontend.tokenizer import Tokenizer
from tests.support import OURO_MINI


def test_held_text_is_not_searched_again_at_every_token():
    comparisons = []

    class Stop(str):
        def startswith(self, text):
            comparisons.append(len(text))
            return super().startswith(text)

    stops = StopFilter([Stop("a" * 999 + "b"), Stop("a" + "b" * 999)])
    assert "".join(stops.feed("a") for _ in range(2000)) == "a" * 1001
    assert 0 < len(comparisons) <= 2 * 2 * 2000


def test_a_prompt_far_past_the_context_is_not_tokenized_whole(monkeypatch):
    tokenizer, lengths = Tokenizer(Checkpoint(OURO_MINI)), []
    sparse = ("\n" + " " * 15 + "return") * 10_000
    count = len(tokenizer.encode(sparse, False, ""))
    assert len(sparse) > max(4 * count, 100_000)
    assert not tokenizer.surely_exceeds(sparse, count)

    encode = tokenizer.encode
    monkeypatch.setattr(tokenizer, "encode", lambda t, *o: lengths.append(len(t)) or encode(t, *o))
    assert tokenizer.surely_exceeds("a," * 2_000_000, 100_000)
    assert sum(lengths) < 200_000
