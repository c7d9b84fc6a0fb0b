import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from depthbatch.core.errors import RequestError
from depthbatch.frontend import bounded_json
from depthbatch.frontend.bounded_json import JsonReader

strings = st.text('[]{},"\\é\n', max_size=6)
values = st.recursive(
    strings | st.integers() | st.floats(allow_nan=False),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(strings, inner, max_size=3),
    max_leaves=8,
)


def shape(value):
    """Its nesting, and its number of strings, lists and objects."""
    if not isinstance(value, list | dict):
        return 0, isinstance(value, str)
    inner = [shape(v) for v in (value if isinstance(value, list) else [*value, *value.values()])]
    return 1 + max((depth for depth, _ in inner), default=0), 1 + sum(items for _, items in inner)


@settings(max_examples=150)
@given(values, st.integers(1, 9), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_limits_are_exact_wherever_the_slices_fall(value, size, encoding):
    data = json.dumps([value], ensure_ascii=False).encode(encoding)
    for name, least in zip(("MAX_NESTING", "MAX_ITEMS"), shape([value]), strict=True):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(bounded_json, "_SLICE", size)
            patch.setattr(bounded_json, name, least)
            assert JsonReader().read(data, "it") == [value]
            patch.setattr(bounded_json, name, least - 1)
            with pytest.raises(RequestError, match="it is over the limit"):
                JsonReader().read(data, "it")


def test_one_readers_counts_add_up():
    reader, text = JsonReader(), json.dumps([[]] * 150_000)
    assert len(reader.read(text, "it")) == 150_000
    with pytest.raises(RequestError, match="250,000"):
        reader.read(text, "it")
