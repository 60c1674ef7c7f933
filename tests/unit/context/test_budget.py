import json
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.context.budget import Budget
from remory.errors import BudgetError
from remory.history.messages import text_of
from remory.history.shorten import largest_fitting
from tests.support.contexts import MARKER, check_context, plan, renderer
from tests.support.histories import assistant, call, calls, history, result, steps, user
from tests.support.notes import chatter, tool


def test_a_fixed_part_over_the_budget_gives_both_numbers_and_one_that_works():
    messages = [{"role": "system", "content": "Follow the policy. " * 200}, *history(30)[1:]]

    with pytest.raises(BudgetError, match=r"take \d{4} tokens .* budget of 500 .* at least \d+$") as caught:
        plan(messages, 500)

    check_context(messages, *plan(messages, int(str(caught.value).split()[-1])))


def test_a_summary_whose_shortest_form_is_over_its_cap_is_kept_while_the_budget_holds():
    budget, _ = plan(history(30), 900)
    draft = budget.draft(folded_until=0, node_rows=16, summary=None)

    fold = budget.add_summary(replace(draft, summary_cap=1), "Read the parts.", MARKER)

    assert fold.summary == "Read the parts."
    check_context(history(30), budget, fold)


def test_instructions_are_kept_in_order_and_observations_are_not():
    said = [user("Never edit migrations/."), user("<returncode>0</returncode> noise"), user("Use 24-hour times.")]
    _, fold = plan([*history(2), *said, *steps(2, 30)], 1200)

    assert fold.instructions.splitlines()[1:] == ["- Never edit migrations/.", "- Use 24-hour times."]


def test_instructions_over_their_cap_say_what_was_left_out():
    _, fold = plan([*history(0), *(user(f"Rule {number}.") for number in range(200)), *steps(0, 10)], 1200)

    kept = fold.instructions.splitlines()[2:]
    newest_left_out = max(number for number in range(200) if f"- Rule {number}." not in kept)
    assert f"[{200 - len(kept)} left out; see the raw history up to message {newest_left_out + 2}]" in fold.instructions
    assert kept[-1] == "- Rule 199."


def test_a_huge_running_call_stays_last_with_its_id_and_valid_arguments():
    messages = [*history(5), calls(call("running", "echo " + "invoice " * 5000))]

    last = check_context(messages, *plan(messages, 800))[-1]["tool_calls"][0]

    assert last["id"] == "running"
    assert "see message 12 of the raw history" in json.loads(last["function"]["arguments"])["command"]


def test_a_running_call_is_kept_when_the_user_speaks_before_its_result():
    messages = [*history(20), calls(call("running", "echo " + "invoice " * 300)), user("Also check the logs.")]
    budget, fold = plan(messages, 1000)

    assert fold.end == len(messages) - 2
    assert not budget.can_cut_at(len(messages) - 1)


def test_a_call_that_was_given_up_is_folded():
    messages = [*history(1), calls(call("lost", "ls")), user("Go on."), *steps(1, 30)]

    assert plan(messages, 1000)[1].end > 40


def test_a_late_first_user_message_does_not_make_all_before_it_the_prefix():
    messages = [history(0)[0], *(assistant(f"Thought {n}. " * 9) for n in range(80)), user("Status?")]

    assert check_context(messages, *plan(messages, 1500))[-1] == user("Status?")


def test_a_huge_task_is_shortened_and_points_into_the_archive():
    messages = history(3, task="Start. " + "invoice " * 5000 + "End.")

    task = text_of(check_context(messages, *plan(messages, 800))[1])

    assert task.startswith("Start.")
    assert task.endswith("End.")
    assert "see message 1 of the raw history" in task


def test_an_edit_to_a_shortened_message_is_kept():
    messages = [*history(5), user("invoice " * 5000)]
    _, fold = plan(messages, 800)
    edited = [*messages[:-1], user("Never mind.")]

    assert fold.context(edited, MARKER)[-1] == user("Never mind.")
    assert fold.unfold(fold.context(edited, MARKER), fold.start, messages) == edited


@given(st.integers(0, 300), st.integers(-1, 400), st.integers(0, 400))
def test_largest_finds_the_boundary(limit, boundary, likely):
    expected = None if boundary < 0 else min(limit, boundary)

    assert largest_fitting(limit, lambda size: size <= boundary, likely) == expected


def beside_soft_tokens(num_lines, node_rows):
    """The last result as it was and as it is shown, and the room for soft tokens that may have half of it all."""
    output = "\n".join(f"berth {number} holds the vessel Tern{number}" for number in range(num_lines))
    messages = [*history(0), *chatter(30), *tool("last", "list_berths", output)]
    budget = Budget(1500, messages, [], renderer(), renderer().derive_layout())
    draft = budget.draft(folded_until=0, node_rows=node_rows, summary="", share=0.5)
    fold = budget.add_summary(draft, "So far, so good.", MARKER)
    shown = fold.context(messages, MARKER)[-1]["content"]
    return output, shown, budget.soft_token_room(draft, fold, MARKER)


def test_soft_tokens_make_way_for_a_result_that_the_agent_has_not_read():
    output, shown, room = beside_soft_tokens(40, node_rows=8)

    assert len(renderer().encode(output)) > 750
    assert shown == output
    assert room >= 8


@pytest.mark.parametrize(("node_rows", "least"), [(8, 150), (512, 512)])
def test_a_huge_result_leaves_soft_tokens_a_quarter_of_their_share_or_one_node(node_rows, least):
    output, shown, room = beside_soft_tokens(600, node_rows)

    assert len(shown) < len(output)
    assert room >= least


@pytest.mark.parametrize("is_known", [False, True], ids=["a model's", "a caller's"])
@pytest.mark.parametrize(("tokens", "node_rows"), [(900, 32), (1500, 128), (3000, 64)])
def test_a_long_summary_and_a_long_result_leave_the_first_node(tokens, node_rows, is_known):
    failed = [calls(call("f", "make tides")), result("f", "Error: no rule for tides") | {"exit_code": 2}]
    output = "\n".join(f"berth {number} holds the vessel Tern{number}" for number in range(150))
    messages = [*history(0), *failed, *chatter(30), *tool("last", "list_berths", output)]
    summary = "The tide came in. " * (tokens // 30 if is_known else 900)
    budget = Budget(tokens, messages, [], renderer(), renderer().derive_layout())

    draft = budget.draft(folded_until=0, node_rows=node_rows, summary=summary if is_known else None, share=0.5)

    assert draft.essentials
    assert budget.soft_token_room(draft, budget.add_summary(draft, summary, MARKER), MARKER) >= node_rows
