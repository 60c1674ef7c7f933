import json
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.errors import BudgetError
from remory.history.budget import Budget
from remory.history.fold import Marker, find_markers
from remory.history.messages import text_of
from remory.history.render import Renderer
from remory.history.shorten import largest
from tests.support.histories import assistant, call, calls, history, result, steps, user
from tests.support.paths import DATA
from tests.support.tokenizers import TEMPLATES, tiny_tokenizer

MARKER = Marker.of("tenant", "session", 3, "chain")
NODE_ROWS = 16


@cache
def renderer(template="tools"):
    return Renderer(tiny_tokenizer(template))


def plan(messages, tokens, tools=(), summary="So far, so good.", template="tools"):
    budget = Budget(tokens, messages, list(tools), renderer(template), renderer(template).derive_layout())
    if budget.history_fits:
        return budget, None
    return budget, budget.finish(budget.draft(folded_until=0, node_rows=NODE_ROWS), summary, MARKER)


def check_context(messages, budget, fold):
    context = fold.context(messages, MARKER)
    as_text = len(budget.prefix.ids) + len(budget.prefix.ids_after(context[fold.start :], for_reply=True))
    room = budget.soft_token_room(fold, MARKER)
    assert as_text + room <= budget.tokens
    assert budget.context_tokens(fold, MARKER, room) <= budget.tokens
    assert [m for m in context[: fold.start] if m["role"] == "system"] == [
        m for m in messages[:1] if m["role"] == "system"
    ]
    open_calls = set()
    for message in context:
        open_calls |= {each["id"] for each in message.get("tool_calls") or ()}
        assert message["role"] != "tool" or message["tool_call_id"] in open_calls
    later = [user("And one more thing.")]
    assert find_markers(context) == [(fold.start, MARKER)]
    assert fold.unfold(context + later, fold.start, messages) == messages + later
    return context


texts = st.builds(str.__mul__, st.sampled_from(["invoice ", "明細", "<|im_end|>", "x", "\ud83d"]), st.integers(0, 400))


@st.composite
def histories(draw):
    messages = [{"role": "system", "content": "Be careful."}] * draw(st.integers(0, 1))
    messages += draw(st.sampled_from([[], [assistant("Hello.")]])) + draw(st.lists(texts.map(user), max_size=1))
    for turn in range(draw(st.integers(1, 10))):
        ids = [f"c{turn}-{index}" for index in range(draw(st.integers(0, 3)))]
        if ids:
            made = [call(each, draw(texts)) for each in ids]
            messages += draw(st.sampled_from([[calls(*made)], [calls(each) for each in made]]))
            messages += draw(st.lists(texts.map(user), max_size=1))
            messages += [result(each, draw(texts)) for each in draw(st.permutations(ids))]
        else:
            messages += [draw(st.sampled_from([user, assistant]))(draw(texts))]
    return messages


@given(histories(), st.integers(400, 2500), texts.map("Summary: {}".format), st.sampled_from(list(TEMPLATES)))
def test_any_context_fits_and_leads_back_to_its_history(messages, tokens, summary, template):
    budget, fold = plan(messages, tokens, summary=summary, template=template)

    if fold:
        check_context(messages, budget, fold)
    else:
        assert budget.history_tokens <= tokens


EXPECTED = json.loads((DATA / "awkward" / "expected.json").read_text())


@pytest.mark.parametrize("name", [name for name in EXPECTED if not EXPECTED[name].get("error")])
def test_awkward_histories_give_valid_contexts(name):
    sample = json.loads((DATA / "awkward" / name).read_text())
    budget, fold = plan(sample["messages"], 1500, sample.get("tools", ()))

    text = json.dumps(check_context(sample["messages"], budget, fold), ensure_ascii=False)
    assert b";base64,iVBOR" not in text.encode("utf-8")
    assert [wanted for wanted in EXPECTED[name].get("in_context", ()) if wanted not in text] == []


def test_a_fixed_part_over_the_budget_gives_both_numbers_and_one_that_works():
    messages = [{"role": "system", "content": "Follow the policy. " * 200}, *history(30)[1:]]

    with pytest.raises(BudgetError, match=r"take \d{4} tokens .* budget of 500 .* at least \d+$") as caught:
        plan(messages, 500)

    check_context(messages, *plan(messages, int(str(caught.value).split()[-1])))


def test_instructions_are_kept_in_order_and_observations_are_not():
    said = [user("Never edit migrations/."), user("<returncode>0</returncode> noise"), user("Use 24-hour times.")]
    _, fold = plan([*history(2), *said, *steps(2, 30)], 1200)

    assert fold.instructions.splitlines()[1:] == ["- Never edit migrations/.", "- Use 24-hour times."]


def test_instructions_over_their_cap_say_what_was_left_out():
    _, fold = plan([*history(0), *(user(f"Rule {number}.") for number in range(200)), *steps(0, 10)], 1200)

    kept = fold.instructions.splitlines()[2:]
    assert f"[{200 - len(kept)} left out; see the raw history up to message {201 - len(kept)}]" in fold.instructions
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


@given(st.integers(0, 300), st.integers(-1, 400))
def test_largest_finds_the_boundary(limit, boundary):
    assert largest(limit, lambda size: size <= boundary) == (None if boundary < 0 else min(limit, boundary))
