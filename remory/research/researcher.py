"""The two roles of the GAM method.

The memorizer writes a memo of each page. The researcher answers a question in rounds: it plans,
searches, integrates what it read, and reflects on whether that is enough.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from remory.errors import RemoryError
from remory.history.estimate import estimate_tokens
from remory.history.shorten import one_line
from remory.research.answers import Answer, Citation, find_quote
from remory.research.pages import Page
from remory.research.prompts import (
    Findings,
    Plan,
    Reflection,
    Reply,
    integrate_prompt,
    memo_prompt,
    newest_memos,
    parse_reply,
    plan_prompt,
    reflect_prompt,
)
from remory.search.keywords import Bm25, Unescaped
from remory.search.ranking import fuse

# Writing memos.
_MEMO_TOKENS = 512
"""Well above what is kept of a memo, since a reply that is cut off is thrown away."""
_MEMO_CHARACTERS = 1200
_MEMO_TEMPERATURE = 0.3
_EARLIER_MEMOS_TOKENS = 1000
_MOST_FAILURES_IN_A_ROW = 2

# Researching.
_PAGES_AT_ONCE = 5
_MOST_QUERIES = 5
_LONGEST_REPLY_TOKENS = 4096
_PLANNER_MEMOS_TOKENS = 8000
_FRAME_TOKENS = 300
"""Kept back for a prompt's own wording."""
_ASK_AGAIN = "\n\nYour last reply was not that JSON object. Reply with it alone."
_THINKING_ADVICE = "If the model thinks first, set REMORY_SUMMARY_THINKING=false"
_NOTES = {
    "reply_cut_off": f"A reply was cut off, and was left out. {_THINKING_ADVICE}.",
    "plan_unreadable": (
        "A plan was empty or not valid JSON, so the request itself was searched for."
    ),
    "keywords_only": "There was no index or no embedder, so nothing was searched by meaning.",
    "findings_unreadable": "A round's findings were not valid JSON, and were left out.",
    "page_not_read": "A cited page was never retrieved, and is left out.",
    "quote_not_found": "A quote was not on its page, and is left out.",
    "reflection_unreadable": "A reflection was not valid JSON, so the search went on.",
    "unsupported": "No quote from a page supports the answer.",
}
"""The ways in which research can fall short, by their codes in `Answer.notes`."""

DenseSearch = Callable[[Sequence[str]], list[int] | None]
"""Takes questions and returns page numbers, best first. Returns None if there is no searching by
meaning just now."""


class Model(NamedTuple):
    """The language model that writes memos and researches."""

    context_tokens: int
    complete: Callable[[str, int, float], str | None]
    """Takes a prompt, a limit in tokens and a temperature. Returns the reply without its reasoning,
    or None if it was cut off. Raises in an outage."""


class UnusableRepliesError(RemoryError):
    """The model never wrote findings that could be read."""


def pages_to_describe(pages: Sequence[Page], memos: Mapping[int, str], most: int) -> list[Page]:
    """Return those of the newest `most` pages that have no memo, oldest first.

    Older pages need none, since a planner is shown no more memos than those.
    """
    newest = pages[max(0, len(pages) - most) :]
    return [page for page in newest if page.number not in memos]


def write_memos(
    pages: Sequence[Page], stored: Mapping[int, str], model: Model, most: int
) -> Iterator[tuple[Page, str]]:
    """Yield a memo for each page that needs one, unless the reply is empty or cut off."""
    memos = dict(stored)
    failures_in_a_row = 0
    for page in pages_to_describe(pages, stored, most):
        earlier = {number: memo for number, memo in memos.items() if number < page.number}
        prompt = memo_prompt(page, newest_memos(earlier, _EARLIER_MEMOS_TOKENS))
        reply = model.complete(prompt, _MEMO_TOKENS, _MEMO_TEMPERATURE)
        memo = one_line(reply or "", _MEMO_CHARACTERS)
        if memo:
            failures_in_a_row = 0
            memos[page.number] = memo
            yield page, memo
            continue
        failures_in_a_row += 1
        if failures_in_a_row == _MOST_FAILURES_IN_A_ROW:
            # A model that spends all its tokens on thinking would do so for every page.
            return


class Researcher:
    """Answers one question. It remembers what it has read, so make a new one for each."""

    def __init__(
        self, pages: Sequence[Page], memos: Mapping[int, str], model: Model, dense: DenseSearch
    ) -> None:
        self._pages = pages
        self._memos = memos
        self._model = model
        self._dense = dense
        self._bm25 = Bm25(
            f"{memos.get(page.number, '')}\n{Unescaped(page.content).text}" for page in pages
        )
        self._reply_tokens = min(_LONGEST_REPLY_TOKENS, model.context_tokens // 4)
        self._pages_read: set[int] = set()
        self._notes: dict[str, str] = {}

    def research(self, question: str, most_rounds: int) -> Answer:
        """Search until the model is satisfied, no new page turns up, or the rounds run out."""
        text = ""
        citations: list[Citation] = []
        request = question
        stopped = "round_limit"
        rounds = 0
        while rounds < most_rounds:
            rounds += 1
            plan = self._plan(request)
            pages = self._fit_to_prompt(self._search(plan), question + text)
            if not pages:
                stopped = "exhausted"
                break

            findings = self._integrate(question, text, pages)
            if findings:
                text = findings.answer.strip() or text
                # Earlier citations stay: the answer builds on the earlier one, whose pages the
                # model no longer sees.
                citations += self._check_sources(findings)

            reflection = self._reflect(question, text)
            if reflection.enough and text:
                stopped = "sufficient"
                break
            request = "\n".join(reflection.missing[:_MOST_QUERIES]).strip() or question

        if "findings_unreadable" in self._notes and not self._pages_read:
            raise UnusableRepliesError(self._why_no_findings())
        if text and not any(citation.quote for citation in citations):
            self._note("unsupported")
        return Answer(
            text=text,
            citations=_distinct(citations),
            stopped=stopped,
            rounds=rounds,
            notes=self._notes,
        )

    def _plan(self, request: str) -> Plan:
        budget = min(_PLANNER_MEMOS_TOKENS, self._model.context_tokens // 2)
        prompt = plan_prompt(request, newest_memos(self._memos, budget), len(self._pages))
        plan = self._ask(prompt, Plan)
        if plan and (plan.keywords or plan.questions or plan.pages):
            return plan
        self._note("plan_unreadable")
        return Plan(keywords=[request], questions=[request])

    def _search(self, plan: Plan) -> list[Page]:
        """Return the best pages that have not been read, best first."""
        by_meaning = self._by_meaning(plan.questions)
        by_keywords = self._by_keywords(plan.keywords)
        named = [number for number in dict.fromkeys(plan.pages) if 0 <= number < len(self._pages)]
        rankings = []
        for ranking in (named, by_keywords, by_meaning):
            unread = [number for number in ranking if number not in self._pages_read]
            rankings.append(unread[:_PAGES_AT_ONCE])
        return [self._pages[number] for number in fuse(rankings)[:_PAGES_AT_ONCE]]

    def _by_meaning(self, questions: Sequence[str]) -> list[int]:
        """Rank the pages by meaning, or by the questions' words if that cannot be done."""
        questions = [question for question in questions if question.strip()][:_MOST_QUERIES]
        if not questions:
            return []
        ranking = self._dense(questions)
        if ranking is None:
            self._note("keywords_only")
            return self._by_keywords(questions)
        return ranking

    def _by_keywords(self, queries: Sequence[str]) -> list[int]:
        scores = self._bm25.scores(" ".join(queries))
        return sorted(scores, key=lambda number: (-scores[number], -number))

    def _fit_to_prompt(self, pages: Sequence[Page], rest_of_prompt: str) -> list[Page]:
        """Return the best pages that fit, and at least one, oldest first.

        The others stay unread, for a later round.
        """
        room = self._model.context_tokens - self._reply_tokens - _FRAME_TOKENS
        room -= estimate_tokens(rest_of_prompt)
        kept: list[Page] = []
        for page in pages:
            room -= estimate_tokens(page.content + self._memos.get(page.number, ""))
            if kept and room < 0:
                break
            kept.append(page)
        return sorted(kept, key=lambda page: page.number)

    def _integrate(self, question: str, earlier: str, pages: Sequence[Page]) -> Findings | None:
        """Have the model read the pages. Return None if its reply is unreadable twice."""
        prompt = integrate_prompt(question, earlier, pages, self._memos)
        findings = self._ask(prompt, Findings)
        if findings is None:
            findings = self._ask(prompt + _ASK_AGAIN, Findings)
        if findings is None:
            self._note("findings_unreadable")
            return None
        self._pages_read.update(page.number for page in pages)
        return findings

    def _check_sources(self, findings: Findings) -> list[Citation]:
        """Return the sources as citations, without pages never read and quotes that are made up."""
        citations = []
        for source in findings.sources:
            if source.page is None or source.page not in self._pages_read:
                # The model may have given a message's number, and still have quoted truly.
                read = (self._pages[number] for number in sorted(self._pages_read))
                found = next(
                    filter(None, (find_quote(each, source.quote or "") for each in read)), None
                )
                if found is None:
                    self._note("page_not_read")
                else:
                    citations.append(found)
                continue
            page = self._pages[source.page]
            citation = find_quote(page, source.quote or "")
            if citation is None:
                if source.quote:
                    self._note("quote_not_found")
                first_position, _ = page.start
                citation = Citation(page=page.number, position=first_position, quote=None)
            citations.append(citation)
        return citations

    def _reflect(self, question: str, answer: str) -> Reflection:
        """Ask whether the answer is complete. An unreadable reply counts as no."""
        reflection = self._ask(reflect_prompt(question, answer), Reflection)
        if reflection is None:
            self._note("reflection_unreadable")
            return Reflection(enough=False)
        return reflection

    def _ask(self, prompt: str, kind: type[Reply]) -> Reply | None:
        reply = self._model.complete(prompt, self._reply_tokens, 0)
        if reply is None:
            self._note("reply_cut_off")
            return None
        return parse_reply(reply, kind)

    def _why_no_findings(self) -> str:
        if "reply_cut_off" in self._notes:
            return f"the model's replies were cut off before any findings. {_THINKING_ADVICE}"
        return "the model never replied with the JSON that it was asked for; use an abler one"

    def _note(self, code: str) -> None:
        self._notes[code] = _NOTES[code]


def _distinct(citations: Sequence[Citation]) -> list[Citation]:
    """Drop repeats, and a page's citation without a quote if it also has one with a quote."""
    quoted_pages = {each.page for each in citations if each.quote}
    return [
        each for each in dict.fromkeys(citations) if each.quote or each.page not in quoted_pages
    ]
