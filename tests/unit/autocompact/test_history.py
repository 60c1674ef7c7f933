import copy

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.autocompact.history import History, HistoryReader
from remory.errors import InvalidInputError
from remory.history.checks import check_messages
from tests.support.caps import count_calls
from tests.support.histories import assistant, call, calls, history, result, user

MESSAGES = [
    user("Go on."),
    assistant("Next."),
    assistant(""),
    calls(call("a", "ls")),
    result("a", "ok"),
    {"type": "function_call", "call_id": "b", "name": "run", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "b", "output": "ok"},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
    {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "run", "input": {}}]},
]


@given(st.lists(st.tuples(st.integers(0, 2), st.lists(st.sampled_from(MESSAGES), max_size=3)), max_size=6))
def test_a_history_that_grows_and_is_rewound_reads_as_it_would_alone(moves):
    reader, messages = HistoryReader(), history(1)
    for num_dropped, added in moves:
        messages = copy.deepcopy([*messages[: max(2, len(messages) - num_dropped)], *added])

        assert reader.read("tenant", "", messages) == History.of(check_messages(messages))


def test_only_what_was_added_is_read():
    def calls_to_add_a_turn(num_steps):
        reader, longer = HistoryReader(), history(num_steps + 1)
        reader.read("tenant", "session", history(num_steps))
        return count_calls(lambda: reader.read("tenant", "session", longer))

    assert calls_to_add_a_turn(200) < 1.2 * calls_to_add_a_turn(2)


def test_a_faulty_addition_is_named_by_its_place_in_the_whole_history():
    reader = HistoryReader()
    reader.read("tenant", "session", history(3))

    with pytest.raises(InvalidInputError, match="message 8"):
        reader.read("tenant", "session", [*history(3), {"role": "nobody", "content": "Hello."}])


def test_an_agent_that_edits_its_list_in_place_is_read_anew():
    reader, messages = HistoryReader(), history(3)
    reader.read("tenant", "session", messages)
    messages[3]["content"] = "Edited."

    assert reader.read("tenant", "session", messages) == History.of(messages)


@pytest.mark.parametrize("num_kept", [0, 3, 8])
def test_a_changed_history_has_the_chain_of_its_own_messages(num_kept):
    stored = History.of(history(3))

    for messages in (stored.messages[:num_kept], [*stored.messages[:num_kept], user("Other.")]):
        assert stored.changed_to(messages) == History.of(messages)
