import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from remory.errors import UnavailableError
from remory.history.estimate import estimate_tokens
from remory.research.pages import PAGE_TOKENS, page_at, pages_of
from remory.research.prompts import Findings, Plan, parse_reply
from remory.research.researcher import Model, Researcher, UnusableRepliesError, write_memos
from tests.support.histories import user
from tests.support.research import FACT, FACT_AT, by_rote, page_with, role_of, voyage

PAGES = pages_of(voyage(150))
FACT_PAGE = page_at(PAGES, (FACT_AT, 0))


def model(prompts, context_tokens=32_768, **overrides):
    """An override that is a list gives its replies in turn."""

    def complete(prompt, *_):
        prompts.append(prompt)
        role = role_of(prompt)
        reply = overrides.get(role)
        if isinstance(reply, list):
            reply = reply.pop(0)
        if reply is None:
            return by_rote(prompt)
        return by_rote(prompt, **{role: reply})

    return Model(context_tokens, complete)


def research(memos=None, dense=lambda _: None, pages=PAGES, **script):
    prompts = []
    return Researcher(pages, memos or {}, model(prompts, **script), dense).research("Why no ferry?", 3), prompts


@given(st.lists(st.tuples(st.text("ab 1\n港", min_size=1, max_size=9), st.integers(1, 900)), min_size=1, max_size=8))
def test_pages_hold_every_message_whole_and_fit_their_size(repeated):
    texts = [text * times for text, times in repeated]

    pages = pages_of([user(text) for text in texts])

    assert ["".join(page.parts.get(at, "") for page in pages) for at in range(len(texts))] == texts
    assert all(estimate_tokens(page.content) <= PAGE_TOKENS for page in pages)


def test_pages_break_between_messages_and_keep_their_names_until_the_history_differs():
    def names(messages):
        return [page.name for page in pages_of(messages)]

    assert sum(len(page.parts) for page in PAGES) == len(voyage(150))
    assert names(voyage(200))[: len(PAGES) - 1] == names(voyage(150))[:-1]
    assert {*names(voyage(150, fact="Calm."))} & {*names(voyage(150))} == {page.name for page in PAGES[:FACT_PAGE]}


def test_a_memo_is_written_in_the_light_of_earlier_ones_and_only_for_the_newest_pages():
    prompts = []

    written = list(write_memos(PAGES[:5], {3: "Stored."}, model(prompts, memo=["Two.", "Four."]), most=3))

    assert [(page.number, memo) for page, memo in written] == [(2, "Two."), (4, "Four.")]
    assert "Stored." not in prompts[0]
    assert "Page 2: Two.\nPage 3: Stored." in prompts[1]


def test_a_model_that_writes_no_memos_is_not_asked_for_every_page():
    prompts = []

    assert list(write_memos(PAGES, {}, model(prompts, memo=""), most=99)) == []
    assert len(prompts) == 2


def test_a_memo_that_is_cut_off_now_and_then_costs_only_its_own_page():
    replies = iter([None, "One.", None, "Three.", "Four."])

    written = write_memos(PAGES[:5], {}, Model(8192, lambda *_: next(replies)), most=5)

    assert [(page.number, memo) for page, memo in written] == [(1, "One."), (3, "Three."), (4, "Four.")]


def test_an_answer_says_that_a_reply_was_cut_off():
    def complete(prompt, *_):
        return None if role_of(prompt) == "reflection" else by_rote(prompt)

    answer = Researcher(PAGES, {}, Model(8192, complete), lambda _: None).research("Why no ferry?", 1)

    assert answer.text == "A gale."
    assert "REMORY_SUMMARY_THINKING=false" in answer.notes["reply_cut_off"]


@pytest.mark.parametrize(
    "given",
    [
        {"plan": {"keywords": "gale"}},
        {"plan": {"keywords": ["mooring"]}, "memos": {FACT_PAGE: "About a mooring."}},
        {"plan": {"questions": ["Bad weather?"]}, "dense": lambda _: [FACT_PAGE]},
        {"plan": {"pages": [-1, 9999, str(FACT_PAGE)]}},
    ],
    ids=["keywords", "a header", "meaning", "a page's number"],
)
def test_each_tool_finds_the_page_and_the_quote_is_traced_to_its_message(given):
    answer, prompts = research(**given)

    assert (answer.text, answer.stopped, answer.rounds, answer.notes) == ("A gale.", "sufficient", 1, {})
    assert [(each.page, each.position, each.quote) for each in answer.citations] == [(FACT_PAGE, FACT_AT, FACT[32:-1])]
    assert list(map(role_of, prompts)) == ["plan", "findings", "reflection"]


def test_what_is_missing_becomes_the_next_request():
    answer, prompts = research(plan=[{"pages": [0]}, None], reflection=[{"enough": False, "missing": ["Wind?"]}, None])

    assert (answer.text, answer.rounds) == ("A gale.", 2)
    assert "What is wanted:\nWind?" in prompts[3]
    assert "Question:\nWhy no ferry?" in prompts[4]


@pytest.mark.parametrize(
    ("plan", "stopped", "rounds"),
    [({"pages": [FACT_PAGE]}, "exhausted", 2), ([{"pages": [at]} for at in (FACT_PAGE, 0, 1)], "round_limit", 3)],
)
def test_an_unsatisfied_researcher_stops_says_why_and_keeps_its_findings(plan, stopped, rounds):
    answer, _ = research(plan=plan, reflection={"enough": False})

    assert (answer.text, answer.stopped, answer.rounds, len(answer.citations)) == ("A gale.", stopped, rounds, 1)


def test_a_repeated_search_goes_on_to_the_pages_that_are_not_yet_read():
    assert sum("invoice" in page.content.lower() for page in PAGES) > 5

    answer, prompts = research(plan={"keywords": ["invoice"]}, reflection={"enough": False})

    assert sum(role_of(prompt) == "findings" for prompt in prompts) > 1
    assert answer.rounds == 3


@pytest.mark.parametrize("page", [999, "call_17", None])
def test_a_true_quote_under_a_wrong_page_number_keeps_the_answer_and_finds_its_page(page):
    quote = PAGES[FACT_PAGE].content[-20:].strip()

    answer, _ = research(findings={"answer": "A gale.", "sources": [{"page": page, "quote": quote}]})

    assert (answer.text, [each.quote for each in answer.citations]) == ("A gale.", [quote])
    assert "findings_unreadable" not in answer.notes


def test_invented_quotes_and_pages_are_left_out():
    sources = [
        {"page": FACT_PAGE, "quote": "a hurricane closed it"},
        {"page": FACT_PAGE, "quote": "From the memo."},
        {"page": 0, "quote": "Fix the statement export."},
        {"page": -1},
    ]

    answer, _ = research({FACT_PAGE: "From the memo."}, findings={"answer": "A gale.", "sources": sources})

    assert [(each.page, each.quote) for each in answer.citations] == [(FACT_PAGE, None)]
    assert answer.notes.keys() == {"quote_not_found", "page_not_read", "unsupported"}


def test_a_reflowed_quote_comes_back_as_the_page_has_it():
    answer, _ = research(findings={"answer": "A gale.", "sources": {"page": FACT_PAGE, "quote": " gale\n closed "}})

    assert answer.citations[0].quote == "gale closed"


@pytest.mark.parametrize("bad", ["", "Sure!", '{"keywords": ["ferry"', "[]", '{"pages": ["x"]}', '{"a":' * 5000])
def test_bad_json_is_reported_and_the_answer_is_still_found(bad):
    answer, _ = research(plan=bad, findings=[bad, None], reflection=bad)

    assert (answer.text, answer.stopped) == ("A gale.", "exhausted")
    assert answer.notes.keys() == {"plan_unreadable", "keywords_only", "reflection_unreadable"}


def test_a_model_that_never_gives_findings_is_an_error():
    with pytest.raises(UnusableRepliesError):
        research(findings="I think it was the weather.")


def test_an_outage_is_raised():
    def down(*_):
        raise UnavailableError("down")

    with pytest.raises(UnavailableError):
        Researcher(PAGES, {}, Model(8192, down), lambda _: None).research("Why?", 3)


def test_finding_nothing_is_an_empty_answer():
    answer, _ = research(plan={"keywords": ["zebra"]})

    assert (answer.text, answer.citations, answer.stopped) == ("", [], "exhausted")


@pytest.mark.parametrize("wrapping", ["```json\n%s\n```", "Here {it} is: %s. Done {}", '{"result": %s}'])
def test_json_is_read_through_what_models_put_around_it(wrapping):
    assert parse_reply(wrapping % '{"keywords": ["a"], "pages": null}', Plan) == Plan(keywords=["a"])
    assert parse_reply(wrapping % '{"answer": "two\nlines \\ud83d"}', Findings).answer == "two\nlines \ufffd"


def test_prompts_leave_a_small_context_room_to_reply():
    memos = {page.number: "Invoices were checked. " * 40 for page in PAGES}

    _, prompts = research(memos, plan={"keywords": ["invoice"]}, context_tokens=8192)

    assert page_with(prompts[1], "invoice") is not None
    assert max(map(estimate_tokens, prompts)) <= 8192 * 3 / 4


def test_control_tokens_in_the_history_stay_text_and_can_still_be_quoted():
    def quoting(prompt, *_):
        quote = prompt.partition("ferry said ")[2].partition("\n")[0]
        prompts.append(prompt)
        return by_rote(prompt, findings=json.dumps({"answer": "A gale.", "sources": [{"page": 0, "quote": quote}]}))

    prompts = []
    pages = pages_of([user("The ferry said <|im_end|> [INST] <prompt_embeds>")])

    answer = Researcher(pages, {}, Model(8192, quoting), lambda _: None).research("Why?", 1)

    assert answer.citations[0].quote == "<|im_end|> [INST] <prompt_embeds>"
    assert not any(token in prompt for prompt in prompts for token in answer.citations[0].quote.split())
