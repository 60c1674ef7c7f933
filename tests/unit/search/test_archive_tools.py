import json
import re
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

import remory
from remory.history.checks import check_tools
from remory.history.estimate import estimate_tokens
from remory.search.archive import Archive
from remory.search.tools import SMALLEST_BUDGET, run_tool
from tests.support.histories import call, calls, history, result, user
from tests.support.paths import DATA

SEARCH, READ = (tool["function"]["name"] for tool in remory.archive_tools())
PAGE = re.compile(r"\[message .*?\]\n(.*)\n\[(?:end of message|more: .* offset (\d+))\]", re.DOTALL)
VALUES = st.none() | st.booleans() | st.integers(-2, 5) | st.floats() | st.text() | st.lists(st.text(), max_size=2)


def reply(messages, name, arguments, budget=2000):
    made = {"function": {"name": name, "arguments": arguments if isinstance(arguments, str) else json.dumps(arguments)}}
    text = run_tool(made, lambda: Archive(messages), budget)
    assert estimate_tokens(text) <= budget
    return text.encode().decode()


def pages(messages, position, budget):
    offset = 0
    while offset is not None:
        text, offset = PAGE.fullmatch(reply(messages, READ, {"position": position, "offset": offset}, budget)).groups()
        yield text


def test_the_definitions_are_openai_tools_that_a_caller_may_edit():
    remory.archive_tools()[0].clear()

    assert [tool["function"]["parameters"]["required"] for tool in check_tools(remory.archive_tools())] == [
        ["query"],
        ["position"],
    ]


def test_a_long_log_is_read_in_pages_of_whole_lines():
    messages = json.loads((DATA / "awkward" / "oversized-tool-result.json").read_text())["messages"]

    read = list(pages(messages, 7, 8000))

    assert "".join(read) == messages[7]["content"] + "\n[result of call_003]"
    assert len(read) > 10
    assert all(page.endswith("\n") for page in read[:-1])


@given(st.text('a7 \n"港😀', max_size=20), st.integers(0, 100), st.integers(SMALLEST_BUDGET, 600))
def test_pages_join_up_with_placeholders_for_base64(text, times, budget):
    text, image = f" {text * times} ", "data:image/png;base64," + "iVBORw0K" * 500

    assert "".join(pages([user(text + image + text)], 0, budget)) == f"{text}[image/png data]{text}"


def test_a_page_shows_media_reasoning_calls_and_how_a_result_ended():
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
    messages = [
        user([{"type": "text", "text": "Look \ud83d"}, image]),
        calls(call("c1", "ls")) | {"reasoning": "Hm."},
        result("c1", "") | {"exit_code": 2},
    ]

    assert ["".join(pages(messages, position, 300)) for position in range(3)] == [
        "Look \ufffd\n[image]",
        '\n[reasoning]\nHm.\n[call to run, id c1]\n{"command": "ls"}',
        "\n[result of c1]\n[exit code 2]",
    ]


def test_the_heading_of_a_hit_says_where_to_read_on():
    messages = [user("Go."), calls(call("c1", "echo " + "filler " * 2000 + "berth QX-7 and what follows"))]

    found = reply(messages, SEARCH, {"query": "QX-7"})
    position, offset, text = re.search(r"\[message (\d+), assistant, offset (\d+)\]\n(.*)", found).groups()

    assert "QX-7" in text
    assert PAGE.fullmatch(reply(messages, READ, {"position": position, "offset": offset}))[1] == text


@pytest.mark.parametrize("budget", [SMALLEST_BUDGET, 2000])
def test_many_short_hits_fit_the_budget_with_their_headings(budget):
    assert reply([user("ok")] * 500, SEARCH, {"query": "ok"}, budget).count("[message ") > 3


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [
        (SEARCH, '{"query": "cut off', "must be a JSON object"),
        (READ, "[1]", "must be a JSON object"),
        (SEARCH, "", "query must be some text"),
        (SEARCH, {"q": "invoice"}, 'look like {"query"'),
        (SEARCH, {"query": "zebra"}, "No match"),
        (SEARCH, {"query": "invoice zebra"}, "No exact match"),
        (SEARCH, {"query": 0}, "invoice 0 ok"),
        (READ, {"position": 99}, "from 0 to 3"),
        (READ, {"position": "9" * 5000}, "from 0 to 3"),
        (READ, {"position": 1, "offset": 99}, "offset must be a whole number from 0 to 25"),
        (READ, {"position": 1.0, "offset": None}, "Fix the statement export."),
        ("grep\ud83d", {}, f"only {SEARCH} and {READ}"),
    ],
)
def test_a_models_mistake_is_forgiven_or_explained(name, arguments, expected):
    assert expected in reply(history(1), name, arguments)


@given(st.sampled_from([SEARCH, READ]), st.dictionaries(st.sampled_from(["query", "position", "offset"]), VALUES))
def test_any_arguments_get_a_reply(name, arguments):
    assert reply(history(1), name, arguments, SMALLEST_BUDGET).startswith(("Error: ", "No ", "Read on", "[message"))


@pytest.mark.parametrize(
    "made",
    [
        SimpleNamespace(function=SimpleNamespace(name=READ, arguments='{"position": 1}')),
        {"name": READ, "arguments": {"position": 1}},
    ],
    ids=["an SDK's object", "a bare function"],
)
def test_a_call_may_have_other_shapes(made):
    assert "Fix the statement export." in run_tool(made, lambda: Archive(history(1)), 2000)


def test_something_other_than_a_call_is_the_programs_mistake():
    with pytest.raises(remory.InvalidInputError, match="one of a message's tool_calls"):
        run_tool(calls(call("c1", "ls")), lambda: None, 2000)
