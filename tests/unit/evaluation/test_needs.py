import json

import pytest

from remory.evaluation.needs import find_needs, readable_text
from remory.history.messages import Call
from tests.support.histories import result, user
from tests.support.runs import tool_step

BOOKING = json.dumps({"reservation_id": "XEWRDA", "flight_number": "HAT069", "price": 1210, "cabin": "economy"})
OLD_LINE = 'raise ValueError("the café is closed")'


def needs(*history, prefix="Help me.", **arguments):
    messages = [result("c", text) for text in history]
    action = Call("c", "act", json.dumps(arguments))
    return find_needs([action], readable_text([user(prefix)]), readable_text(messages))


def kept(found, *texts):
    return set(found.values_in(readable_text([user(text) for text in texts])))


def test_a_value_is_needed_if_it_is_an_identifier_that_only_the_history_held():
    found = needs(
        BOOKING,
        "customer mia_li_3668",
        prefix="I am mia_li_3668.",
        reservation="XEWRDA",
        legs=[{"flight": "HAT069"}, {"flight": "HAT999"}],
        amount=1210,
        cabin="economy",
        customer="mia_li_3668",
    )

    assert set(found.values) == {"XEWRDA", "HAT069", "1210"}


def test_a_command_needs_paths_symbols_and_urls_but_no_words_or_line_numbers():
    history = "line 120 of file src/app.py calls parseOrder, see https://example.com/a?b=1 for ERROR codes in export"
    command = "sed -n 120p /repo/src/app.py | grep 120 ERROR export self.parseOrder https://example.com/a?b=1"

    found = needs(history, command=command, offset=120)

    assert set(found.values) == {"src/app.py", "parseOrder", "https://example.com/a?b=1"}


@pytest.mark.parametrize(
    ("context", "expected"),
    [
        ([BOOKING], {"XEWRDA", "HAT069"}),
        (["Reservation XEWRDA is on flight HAT069."], {"XEWRDA", "HAT069"}),
        (["flight_number=HAT069"], {"HAT069"}),
        (["XEWRDA, HAT069, 1210"], set()),
        (["The hotel is XEWRDA and the car is HAT069."], set()),
        (["flight HAT0690"], set()),
        (["flight", "HAT069"], set()),
        (["flight one two three four five HAT069"], set()),
    ],
    ids=["verbatim", "prose", "key", "bare list", "wrong labels", "longer id", "another message", "far away"],
)
def test_a_value_counts_only_near_a_word_that_labelled_it(context, expected):
    assert kept(needs(BOOKING, reservation="XEWRDA", flight="HAT069"), *context) == expected


def test_values_that_were_neighbours_do_not_label_each_other():
    found = needs("changed /repo/src/a.py /repo/src/b.py load_rows(x)", command="cat src/a.py src/b.py load_rows")

    assert kept(found, "/repo/src/a.py /repo/src/b.py load_rows") == set()
    assert kept(found, "changed /repo/src/a.py /repo/src/b.py load_rows") == {"src/a.py", "src/b.py", "load_rows"}


def test_a_line_is_needed_if_it_is_long_and_quoted_from_the_history():
    in_task = "this line is long, but the task holds it"
    file = f"  7→    {OLD_LINE}\n  8→    return None\n  9→{in_task}"

    found = needs(file, prefix=in_task, old=f"    {OLD_LINE}\n    return None\n{in_task}", new="x = 1  # " + "new " * 9)

    assert found.lines == {OLD_LINE}


@pytest.mark.parametrize(
    "context",
    [
        [result("c", json.dumps({"text": f"a\n  {OLD_LINE}\nb"}))],
        [result("c", json.dumps({"text": f"{OLD_LINE}\nand more"})[:-6])],
        tool_step("write", content=f"\t{OLD_LINE}\n"),
    ],
    ids=["a JSON result", "JSON that was cut", "arguments"],
)
def test_lines_are_compared_as_decoded_text(context):
    found = needs(json.dumps({"content": f"try:\n    {OLD_LINE}"}), old=OLD_LINE)

    assert found.lines_in(readable_text(context)) == [OLD_LINE]
    assert found.lines_in(readable_text([user(OLD_LINE[:-1])])) == []
