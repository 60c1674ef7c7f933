import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from remory.context.fold import split_context
from remory.errors import BudgetError
from remory.history.chain import hash_message
from remory.history.messages import text_of, valid_unicode
from remory.ledger.entries import build_ledger
from tests.support.contexts import MARKER, check_context, check_conversation, plan, renderer
from tests.support.histories import assistant, call, calls, history, result, steps, user
from tests.support.paths import DATA
from tests.support.tokenizers import TEMPLATES

EXPECTED = json.loads((DATA / "awkward" / "expected.json").read_text())
PICTURE = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "iVBORw0KGgo1" * 400}}
SYSTEM = {"role": "system", "content": "Be careful."}

words = st.sampled_from(["invoice ", "明細", "<|im_end|>", "x", "\ud83d", "Error: no\n", "iVBORw0KGgo1"])
texts = st.builds(str.__mul__, words, st.integers(0, 400))
ids = st.sampled_from("abcd")


@st.composite
def broken_calls(draw):
    made = call(draw(ids), draw(texts))
    made["function"]["arguments"] = draw(st.sampled_from([made["function"]["arguments"], "", "[1]", '{"path": "a']))
    return made


@st.composite
def exchanges(draw):
    """Results come in any order, twice or never, and the user may speak in between."""
    made = draw(st.lists(broken_calls(), min_size=1, max_size=3))
    answered = draw(st.permutations([each["id"] for each in made]))[draw(st.sampled_from([0, 0, 0, 1])) :]
    return [
        *draw(st.sampled_from([[calls(*made)], [calls(each) for each in made]])),
        *draw(st.lists(texts.map(user), max_size=1)),
        *(result(each, draw(texts)) | draw(st.sampled_from([{}, {"is_error": True}])) for each in answered),
    ]


turns = st.one_of(
    exchanges(),
    texts.map(lambda text: [user(text)]),
    texts.map(lambda text: [assistant(text)]),
    texts.map(lambda text: [user([{"type": "text", "text": text}, PICTURE])]),
    texts.map(lambda text: [assistant("```bash\nls\n```"), user(f"<returncode>1</returncode>{text}")]),
    st.builds(lambda call_id, text: [result(call_id, text)], ids, texts),
    st.just([{"role": "system", "content": "Stay in scope."}]),
)
openings = st.tuples(
    st.sampled_from([[], [SYSTEM], [SYSTEM, SYSTEM]]),
    st.sampled_from([[], [assistant("Hello.")], [user("An example.") | {"origin": "harness"}]]),
    st.lists(st.one_of(texts, texts.map("Summary of earlier work: {}".format)).map(user), max_size=2),
)
histories = st.builds(
    lambda opening, rest: [message for part in (*opening, *rest) for message in part],
    openings,
    st.lists(turns, min_size=1, max_size=10),
)


@settings(max_examples=200)
@given(
    histories,
    st.integers(900, 2500),
    st.none() | texts.map(valid_unicode).map("So: {}".format),
    st.sampled_from(list(TEMPLATES)),
)
def test_any_context_is_valid_fits_and_leads_back_to_its_history(messages, tokens, summary, template):
    budget, fold = plan(messages, tokens, summary=summary, template=template)

    if fold:
        check_context(messages, budget, fold)
    else:
        assert budget.history_tokens <= tokens


@given(histories, st.lists(turns, max_size=3), st.sampled_from(["tools", "alternating"]))
def test_whatever_comes_later_the_conversation_is_valid_and_the_archive_is_untouched(messages, later, template):
    messages = [*messages, user("invoice " * 2000), assistant("Read.")]
    _, fold = plan(messages, 1200, template=template)

    context = fold.context(messages + [message for turn in later for message in turn], MARKER)

    check_conversation(context)
    assert fold.unfold(context, split_context(context, MARKER)[1], messages)[: fold.end] == messages[: fold.end]


def awkward(name):
    sample = json.loads((DATA / "awkward" / f"{name.removesuffix('.json')}.json").read_text())
    return sample["messages"], sample.get("tools", ())


def text_in(context):
    return json.dumps(context, ensure_ascii=False)


@pytest.mark.parametrize("name", [name for name in EXPECTED if not EXPECTED[name].get("error")])
def test_awkward_histories_give_their_expected_context_and_ledger(name):
    messages, tools = awkward(name)
    expected = EXPECTED[name]

    text = text_in(check_context(messages, *plan(messages, 1500, tools, summary=None)))

    assert "iVBOR" not in text
    wanted = (*expected.get("in_context", ()), *expected.get("ledger_open", ()))
    assert [each for each in wanted if each not in text] == []
    failed = [entry.target for entry in build_ledger(messages) if entry.status == "failed"]
    assert set(expected.get("ledger_open", ())) <= set(failed)
    assert not set(expected.get("ledger_not_open", ())) & set(failed)


def test_a_fixed_part_over_the_budget_is_refused():
    messages, tools = awkward("nothing-to-fold")

    with pytest.raises(BudgetError, match=r"take \d{4,} tokens .* budget of 1500 "):
        plan(messages, 1500, tools)


@pytest.mark.parametrize("template", ["plain", "alternating"])
def test_the_template_itself_renders_the_context(template):
    talk = [message for step in range(60) for message in (user(f"Rule {step}."), user("Go."), assistant("Noted. " * 9))]
    messages = talk + (steps(0, 2) if template == "plain" else [assistant("More."), user("Next.")])

    context = check_context(messages, *plan(messages, 1200, template=template))

    assert "Rule 59." in renderer(template).tokenizer.apply_chat_template(context, tokenize=False)


def test_instructions_and_failures_survive_ten_compactions_of_the_context():
    rules = ["By the way, never edit routes/winter.csv.", "Times go in 24-hour form,\n  like 07:05."]
    failure = [calls(call("f", "make tides")), result("f", "make: *** No rule to make target 'tides'.\n[exit code 2]")]
    raw = [*history(9), user(rules[0]), *failure, user(rules[1])]
    fold = None

    for number in range(10):
        for step in range(8 * number, 8 * number + 8):
            raw += [user("Carry on."), *steps(step, step + 1)]
        budget, fold = plan(raw, 1500, summary=None, parent=fold)
        context = check_context(raw, budget, fold)
        raw = fold.unfold(context, 2, raw)

        notes = context[3]["content"]
        assert notes.index(rules[0]) < notes.index(rules[1]) < notes.index("failed: make tides -> make: *** No rule")


def test_a_rule_outlasts_newer_chatter_and_is_found_in_a_long_turn():
    paste = "Here is the log. " * 200 + "Never restart the importer. " + "More of the log. " * 200
    chatter = [user(f"How is part {number} going?") for number in range(200)]

    instructions = plan([*history(0), user("Do not push."), user(paste), *chatter, *steps(0, 9)], 1800)[1].instructions

    assert instructions.index("- Do not push.") < instructions.index("Never restart the importer.")
    assert instructions.endswith("- How is part 199 going?")


@pytest.mark.parametrize(
    ("turns", "is_instruction"),
    [
        ([assistant("```\nls\n```"), user("Observation: a.py")], False),
        ([assistant("```\nls\n```"), user("a.py\n(Open file: n/a)\nbash-$")], False),
        ([assistant("Done."), user("Observation: a.py is the wrong place for it.")], True),
        ([user("EXECUTION RESULT of [terminal]:\na.py")], False),
        ([user("<system-reminder>a.py changed</system-reminder>")], False),
        ([user("<system-reminder>It changed.</system-reminder>\nLeave a.py alone.")], True),
        ([user("This session is being continued from a previous conversation. We read a.py.")], False),
        ([user("a.py") | {"origin": "observation"}], False),
    ],
)
def test_only_what_a_person_said_is_an_instruction(turns, is_instruction):
    _, fold = plan([*history(1), *turns, *steps(1, 30)], 1200)

    assert ("a.py" in (fold.instructions or "")) == is_instruction


def test_a_later_system_message_is_kept_but_not_as_the_users():
    _, fold = plan([*history(1), {"role": "system", "content": "Leave a.py alone."}, *steps(1, 30)], 1200)

    assert fold.instructions is None
    assert "not from the user, oldest first:\n- (#4) Leave a.py alone." in fold.ledger


@pytest.mark.parametrize("summary", [None, "The caller forgot the facts."])
def test_an_opening_summary_stays_in_the_one_summary_for_good(summary):
    raw, _ = awkward("already-compacted")
    fold = None

    for number in range(4):
        budget, fold = plan(raw, 1500, summary=summary, parent=fold)
        text = text_in(check_context(raw, budget, fold))
        raw = raw + steps(number * 20, number * 20 + 20)

        assert fold.summary.startswith(raw[1]["content"])
        assert [text.count(fact) for fact in ("FT-2208", "6543", "farecalc==0.9")] == [1, 1, 1]


def test_the_task_is_kept_though_a_harness_speaks_first():
    messages = [SYSTEM, user("An example. " * 900) | {"origin": "harness"}, user("Fix the export."), *steps(0, 30)]

    assert check_context(messages, *plan(messages, 1200))[2] == user("Fix the export.")


def test_an_interrupted_call_gets_a_stub_that_its_late_result_replaces():
    messages = [*history(30), calls(call("slow", "make index")), user("Also lint.")]
    budget, fold = plan(messages, 1200)
    context = check_context(messages, budget, fold)
    late = result("slow", "Indexed.")

    assert (context[-2]["tool_call_id"], context[-1]) == ("slow", user("Also lint."))
    assert fold.context([*messages, late], MARKER)[-2:] == [late, user("Also lint.")]
    assert fold.unfold([*context, late], 2, messages) == [*messages, late]
    assert fold.unfold(fold.context([*messages, late], MARKER), 2, messages) == [*messages, late]


def test_a_result_whose_call_was_folded_long_ago_is_still_shown():
    messages = [
        *history(0),
        calls(call("slow", "make index")),
        user("Go on."),
        *steps(0, 30),
        result("slow", "Indexed."),
    ]
    budget, fold = plan(messages, 1200)

    assert "Indexed." in text_of(check_context(messages, budget, fold)[-1])
    assert fold.end < len(messages) - 2


def test_a_command_in_text_stays_with_its_observation():
    turn = [assistant("Thinking. " * 90 + "```bash\nls\n```"), user("<returncode>0</returncode>a.py")]
    messages = [*history(0), *turn * 9]

    assert "ls" in text_of(check_context(messages, *plan(messages, 1200))[-2])


@pytest.mark.parametrize("flag", [{"is_error": True}, {"exit_code": 3}])
@pytest.mark.parametrize("content", ["No credentials, exiting.", [{"type": "text", "text": "No."}, PICTURE]])
def test_a_later_results_flag_reaches_the_model_and_comes_back(flag, content):
    _, fold = plan(history(30), 1200)
    grown = [*history(30), calls(call("a", "make deploy")), result("a", content) | flag]

    context = fold.context(grown, MARKER)

    assert "[call failed" in text_of(context[-1])
    assert fold.unfold(context, 2, history(30)) == grown


@pytest.mark.parametrize("flag", [{"is_error": True}, {"exit_code": 3}])
def test_a_flag_put_on_a_message_of_the_context_corrects_the_original(flag):
    messages = history(30)
    _, fold = plan(messages, 1200)
    *context, last = fold.context(messages, MARKER)

    assert fold.unfold([*context, last | flag], 2, messages) == [*messages[:-1], messages[-1] | flag]


def test_a_shortened_message_leads_back_though_a_framework_added_fields():
    messages = [*history(5), calls(call("a", "cat log")), result("a", "invoice " * 5000)]
    _, fold = plan(messages, 1200)
    *context, last = fold.context(messages, MARKER)

    assert fold.unfold([*context, last | {"name": "run"}], 2, messages) == messages


@pytest.mark.parametrize(
    "turns",
    [
        [user("Fass die Datenbank nicht an.")],
        [user("<environment_context>cwd</environment_context>\nFass die Datenbank nicht an.")],
        [
            calls(call("a", "psql")),
            result("a", "The user doesn't want to proceed. To go on, the user said:\nFass die Datenbank nicht an."),
        ],
    ],
)
def test_the_users_words_outlast_chatter_and_results_sent_as_user_turns(turns):
    chatter = [user(f"I don't see the total in part {number} of the export yet.") for number in range(40)]
    files = [user(f"[read_file for 'f{number}.py'] Result:\n# Do not edit.") for number in range(40)]

    instructions = plan([*history(0), *turns, *chatter, *files, *steps(0, 9)], 1500)[1].instructions

    assert "- Fass die Datenbank nicht an.\n" in instructions
    assert "Do not edit" not in instructions


def test_a_rule_in_the_middle_of_a_huge_task_survives():
    messages = history(3, task="Some detail. " * 900 + "Never touch the database. " + "More detail. " * 900)

    assert "Never touch the database." in text_of(check_context(messages, *plan(messages, 1200))[1])


def test_an_opening_summary_by_the_assistant_is_kept_too():
    messages = [*history(0), assistant("Summary of earlier work: the ticket is ZED."), *steps(0, 60)]

    assert plan(messages, 1500, summary=None)[1].summary.count("ZED") == 1


def test_a_long_run_of_unanswered_calls_is_folded():
    messages = [*history(0), *(calls(call(f"c{number}", "make")) for number in range(300))]

    check_context(messages, *plan(messages, 1200))


def test_running_calls_may_take_most_of_the_budget():
    messages = [*history(30), calls(*(call(f"r{number}", f"cat part{number}.py") for number in range(40)))]

    check_context(messages, *plan(messages, 1200))


def test_images_leave_placeholders_that_give_their_position():
    bare = "iVBORw0KGgo1" * 400
    messages = [*history(0), calls(call("a", "shot")), result("a", bare), *steps(0, 30), user([PICTURE])]
    budget, fold = plan(messages, 1500, summary=None)

    text = text_in(check_context(messages, budget, fold))

    assert "[base64 #3]" in text
    assert "[image; see message 64 of the raw history]" in text
    assert "iVBOR" not in text + text_in(budget.readable)


def test_screenshots_count_against_the_budget():
    assert plan([*history(0), *[user([PICTURE])] * 9], 4000)[1] is not None


def test_signatures_and_hashes_are_not_taken_for_images():
    signed = call("iVBORw0KGgo1" * 25, "ls") | {"extra_content": {"signature": "iVBORw0KGgo1" * 99}}
    last = [calls(signed) | {"content": "Look."}, result(signed["id"], "9f86d081884c7d65" * 20)]
    messages = history(60) + last

    assert check_context(messages, *plan(messages, 4000))[-2:] == last


def test_arguments_nested_past_the_limit_are_kept_as_text():
    deep = {"id": "a", "type": "function", "function": {"name": "run", "arguments": '{"a":' * 700 + "1" + "}" * 700}}
    messages = [*history(30), calls(deep)]

    check_context(messages, *plan(messages, 1500))


def test_cache_marks_and_annotations_do_not_make_another_history():
    marked = user([{"type": "text", "text": "Go.", "cache_control": {"type": "ephemeral"}}])

    assert hash_message(marked) == hash_message(user("Go.") | {"origin": "harness"}) != hash_message(user("Stop."))
