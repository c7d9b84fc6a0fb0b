import json

import pytest

from depthbatch.replicas import placement
from depthbatch.replicas.placement import MAX_MARKED_BYTES, Placement, prefix_marks


def marks(owner="", **body):
    return prefix_marks(json.dumps(body).encode(), owner)


def chat(*texts):
    return marks(messages=[{"role": "user", "content": text} for text in texts])


def test_a_later_turn_begins_with_the_marks_of_an_earlier_one():
    earlier, later = chat("a" * 300, "Hi"), chat("a" * 300, "Hi", "Hello", "And?")
    assert later[: len(earlier)] == earlier and len(later) == len(earlier) + 2
    assert not set(chat("b" * 300, "Hi")) & set(earlier)


def test_the_other_dialects_are_marked_by_what_was_said():
    def said(text, **others):
        return {"role": "user", "content": [{"type": "text", "text": text, **others}]}

    assert marks(input="a" * 300) == chat("a" * 300)
    earlier = [said("a" * 300) | {"id": "item_1"}]
    assert marks(previous_items=earlier, input=[said("Hi")]) == chat("a" * 300, "Hi")
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: 1", "Rules")]
    assert marks(system=system, messages=[said("Hi", cache_control={})]) == chat("Rules", "Hi")


def test_requests_with_one_prompt_cache_key_go_to_one_replica():
    placement, idle = Placement(8), dict.fromkeys("abcdefgh", 0)
    for replica in idle:
        placement.remember(replica, marks(input="Hi", prompt_cache_key=f"task {replica}"))
    for replica in idle:
        other_prompt = marks(prompt="Bye", prompt_cache_key=f"task {replica}")
        assert placement.choose(other_prompt, idle) == replica


@pytest.mark.parametrize("prompt", ["abc" * 100, list(range(80))])
def test_a_longer_prompt_shares_the_whole_pieces_of_a_shorter_one(prompt):
    assert len(marks(prompt=prompt)) == 3
    assert marks(prompt=prompt * 2)[:2] == marks(prompt=prompt)[:2]
    assert marks(prompt=[prompt, prompt[1:]]) == marks(prompt=prompt)
    assert not set(marks("another key", prompt=prompt)) & set(marks(prompt=prompt))


@pytest.mark.parametrize(
    "body",
    [
        *(b"", b"\xff", b"[1]", b'{"prompt":3}', b'{"prompt":[]}', b'{"messages":"a"}'),
        b"[" * 100_000,
        b'{"prompt":[' + b"9" * 5000 + b"]}",
        b'{"prompt":"' + b"a" * MAX_MARKED_BYTES + b'"}',
    ],
    ids=lambda body: ascii(body[:16]),
)
def test_what_cannot_be_read_has_no_marks(body):
    assert prefix_marks(body, "") == []


def test_half_a_surrogate_pair_has_marks():
    assert len(marks(prompt="\ud83d")) == len(chat("\ud83d")) == 1


@pytest.mark.parametrize(
    ("home", "other", "stays"),
    [
        *[(2, 0, True), (3, 0, False), (46, 30, True), (47, 30, False)],
        *[(63, 60, True), (64, 63, False), (80, 64, True), (81, 64, False)],
    ],
)
def test_a_conversation_stays_unless_its_replica_is_overloaded(home, other, stays):
    places = Placement(seats=64)
    places.remember("home", chat("system", "mine"))
    places.remember("other", chat("system", "theirs"))
    chosen = places.choose(chat("system", "mine", "more"), {"other": other, "home": home})
    assert chosen == ("home" if stays else "other")


def test_load_decides_between_equal_prefixes():
    places = Placement(seats=64)
    for name in "ab":
        places.remember(name, chat("system", name))
    assert places.choose(chat("system", "new"), {"a": 2, "b": 1, "c": 0}) == "b"
    assert places.choose(chat("another system"), {"a": 2, "b": 1, "c": 0}) == "c"


def test_old_prefixes_and_lost_replicas_are_forgotten(monkeypatch):
    monkeypatch.setattr(placement, "_REMEMBERED_MARKS", 3)
    places, loads = Placement(seats=64), {"a": 1, "b": 0}
    for text in "1234":
        places.remember("a", chat(text))
    assert [places.choose(chat(text), loads) for text in "1234"] == ["b", "a", "a", "a"]
    places.keep_only({"b"})
    assert places.choose(chat("4"), loads) == "b"
