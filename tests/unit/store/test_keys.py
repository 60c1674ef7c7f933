import re

from hypothesis import given
from hypothesis import strategies as st

from remory.store.keys import number_of, numbered_key, safe_name

AWKWARD = ["a", "A", "a/b", "a-b", "a b", "../x", ".", "..", "~", "\x00", "a\n", "🙂", "\ud83d", "x" * 2000, "x" * 2001]


@given(st.lists(st.text(min_size=1) | st.sampled_from(AWKWARD), unique=True))
def test_any_id_is_one_safe_segment_and_no_two_collide_even_without_case(ids):
    names = [safe_name(each) for each in ids]

    assert all(re.fullmatch(r"[\w~-][\w.@=~-]{0,99}", name, re.ASCII) for name in names)
    assert len({name.lower() for name in names}) == len(ids)
    assert not {safe_name(name) for name in names if "~" in name} & set(names)


def test_ordinary_ids_stay_readable():
    assert safe_name("run-7_a.b") == "run-7_a.b"
    assert safe_name("Team/Run 7").startswith("Team-Run-7~")


def test_keys_sort_newest_first():
    assert [number_of(key) for key in sorted(numbered_key("p/", n) for n in (1, 9, 10, 1000))] == [1000, 10, 9, 1]
