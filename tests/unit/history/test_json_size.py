import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.errors import InvalidInputError
from remory.history import json_size
from remory.history.formats.fields import embedded_json
from remory.history.json_size import has_too_many_values
from remory.history.messages import parse_arguments
from tests.support.caps import memory_cap

# In UTF-16, the last two characters hold the bytes of a quote and of a backslash.
TEXTS = st.text('a,[{"\\\n\u2022\u015c', max_size=8)
VALUES = st.recursive(
    TEXTS | st.integers(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(TEXTS, inner, min_size=1),
    max_leaves=12,
)


def values_inside(value):
    if not isinstance(value, list | dict):
        return 0
    items = value.values() if isinstance(value, dict) else value
    return sum(1 + values_inside(item) for item in items)


@given(VALUES, st.integers(1, 9), st.sampled_from([None, "utf-8", "utf-16", "utf-32-be"]))
def test_the_count_is_the_parsers_wherever_the_text_is_sliced(value, slice_length, encoding):
    text = json.dumps([value], ensure_ascii=False)
    text = text.encode(encoding) if encoding else text
    count = values_inside([value])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_size, "_SLICE", slice_length)
        assert not has_too_many_values(text, count)
        assert has_too_many_values(text, count - 1)


def test_json_inside_a_string_is_counted_before_it_is_parsed():
    arguments = '{"rows": [' + "[]," * 3_000_000 + "[]]}"

    with memory_cap(5):
        assert parse_arguments(arguments) is None
        with pytest.raises(InvalidInputError, match="too many JSON values"):
            embedded_json(arguments)
