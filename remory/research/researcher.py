"""GAM's memorizer and researcher: write a memo of each page, then plan, search, integrate and reflect."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple, TypeVar

from pydantic import BaseModel

from remory.errors import RemoryError
from remory.history.estimate import estimate_tokens
from remory.history.shorten import one_line
from remory.research import prompts
from remory.research.answers import Answer, Citation, find_quote
from remory.research.pages import Page
from remory.research.prompts import Findings, Plan, Reflection, memo_prompt, newest_memos
from remory.search.keywords import Bm25, Unescaped
from remory.search.ranking import fuse

_MEMO_TOKENS = 256
_MEMO_CHARACTERS = 1200
_EARLIER_MEMOS_TOKENS = 1000
_MOST_EMPTY_REPLIES = 2


class Model(NamedTuple):
    context_tokens: int
    complete: Callable[[str, int, float], str]
    """From a prompt, the most tokens and a temperature to the reply, without its reasoning. An outage is raised."""


def write_memos(
    pages: Sequence[Page], stored: Mapping[int, str], model: Model, most: int
) -> Iterator[tuple[Page, str]]:
    """For those of the newest `most` pages that have none, oldest first. A planner is shown no more than those."""
    memos, num_empty = dict(stored), 0
    for page in pages[max(0, len(pages) - most) :]:
        if page.number in memos:
            continue
        earlier = newest_memos({at: memo for at, memo in memos.items() if at < page.number}, _EARLIER_MEMOS_TOKENS)
        if memo := one_line(model.complete(memo_prompt(page, earlier), _MEMO_TOKENS, 0.3), _MEMO_CHARACTERS):
            memos[page.number] = memo
            yield page, memo
        elif (num_empty := num_empty + 1) == _MOST_EMPTY_REPLIES:
            # A model that spends all its tokens on thinking would do so for every page.
            return


R = TypeVar("R", bound=BaseModel)

_PAGES_AT_ONCE = 5
_MOST_QUERIES = 5
_LONGEST_REPLY_TOKENS = 4096
_MEMOS_TOKENS = 8000
_FRAME_TOKENS = 300
_ASK_AGAIN = "\n\nYour last reply was not that JSON object. Reply with it alone."

DenseSearch = Callable[[Sequence[str]], list[int] | None]
"""From questions to page numbers, best first. None if there is no searching by meaning just now."""


class UnusableRepliesError(RemoryError):
    """The model never wrote findings that could be read."""


class Researcher:
    """Serves one question."""

    def __init__(self, pages: Sequence[Page], memos: Mapping[int, str], model: Model, dense: DenseSearch) -> None:
        self._pages, self._memos, self._model, self._dense = pages, memos, model, dense
        self._bm25 = Bm25(f"{memos.get(page.number, '')}\n{Unescaped(page.content).text}" for page in pages)
        self._reply_tokens = min(_LONGEST_REPLY_TOKENS, model.context_tokens // 4)
        self._read: set[int] = set()
        self._notes: dict[str, str] = {}

    def research(self, question: str, most_rounds: int) -> Answer:
        text, request, stopped, rounds = "", question, "round_limit", 0
        citations: list[Citation] = []
        while rounds < most_rounds:
            rounds += 1
            if not (pages := self._fitting(self._search(self._plan(request)), question + text)):
                stopped = "exhausted"
                break
            if findings := self._integrate(question, text, pages):
                # The answer builds on the earlier one, whose pages the model no longer sees.
                text, citations = findings.answer.strip() or text, citations + self._checked(findings)
            reflection = self._ask(prompts.reflect_prompt(question, text), Reflection)
            if reflection is None:
                self._notes["reflection_unreadable"] = "A reflection was not valid JSON, so the search went on."
            elif reflection.enough and text:
                stopped = "sufficient"
                break
            request = "\n".join(reflection.missing[:_MOST_QUERIES] if reflection else ()).strip() or question
        if "findings_unreadable" in self._notes and not self._read:
            raise UnusableRepliesError("the model never replied with the JSON that it was asked for; use an abler one")
        if text and not any(each.quote for each in citations):
            self._notes["unsupported"] = "No quote from a page supports the answer."
        return Answer(text=text, citations=_distinct(citations), stopped=stopped, rounds=rounds, notes=self._notes)

    def _plan(self, request: str) -> Plan:
        memos = prompts.newest_memos(self._memos, min(_MEMOS_TOKENS, self._model.context_tokens // 2))
        plan = self._ask(prompts.plan_prompt(request, memos, len(self._pages)), Plan)
        if plan and (plan.keywords or plan.questions or plan.pages):
            return plan
        self._notes["plan_unreadable"] = "A plan was empty or not valid JSON, so the request itself was searched for."
        return Plan(keywords=[request], questions=[request])

    def _search(self, plan: Plan) -> list[Page]:
        """The pages that have not been read, best first."""
        questions = [each for each in plan.questions if each.strip()][:_MOST_QUERIES]
        if (by_meaning := self._dense(questions) if questions else []) is None:
            self._notes["keywords_only"] = "There was no index or no embedder, so nothing was searched by meaning."
            by_meaning = self._by_keywords(questions)
        by_number = [number for number in dict.fromkeys(plan.pages) if 0 <= number < len(self._pages)]
        rankings = (by_number, self._by_keywords(plan.keywords), by_meaning)
        found = fuse([number for number in each if number not in self._read][:_PAGES_AT_ONCE] for each in rankings)
        return [self._pages[number] for number in found][:_PAGES_AT_ONCE]

    def _by_keywords(self, queries: Sequence[str]) -> list[int]:
        scores = self._bm25.scores(" ".join(queries))
        return sorted(scores, key=lambda number: (-scores[number], -number))

    def _fitting(self, pages: Sequence[Page], rest_of_prompt: str) -> list[Page]:
        """At least one. The others stay unread, for a later round."""
        room = self._model.context_tokens - self._reply_tokens - _FRAME_TOKENS - estimate_tokens(rest_of_prompt)
        kept: list[Page] = []
        for page in pages:
            room -= estimate_tokens(page.content + self._memos.get(page.number, ""))
            if kept and room < 0:
                break
            kept.append(page)
        return sorted(kept, key=lambda page: page.number)

    def _integrate(self, question: str, earlier: str, pages: Sequence[Page]) -> Findings | None:
        prompt = prompts.integrate_prompt(question, earlier, pages, self._memos)
        if findings := self._ask(prompt, Findings) or self._ask(prompt + _ASK_AGAIN, Findings):
            self._read.update(page.number for page in pages)
        else:
            self._notes["findings_unreadable"] = "A round's findings were not valid JSON, and were left out."
        return findings

    def _checked(self, findings: Findings) -> list[Citation]:
        citations = []
        for source in findings.sources:
            if source.page not in self._read:
                self._notes["page_not_read"] = "A cited page was never retrieved, and is left out."
                continue
            page = self._pages[source.page]
            quoted = find_quote(page, source.quote or "")
            if source.quote and not quoted:
                self._notes["quote_not_found"] = "A quote was not on its page, and is left out."
            citations.append(quoted or Citation(page=page.number, position=page.start[0], quote=None))
        return citations

    def _ask(self, prompt: str, kind: type[R]) -> R | None:
        return prompts.parse_reply(self._model.complete(prompt, self._reply_tokens, 0), kind)


def _distinct(citations: Sequence[Citation]) -> list[Citation]:
    quoted = {each.page for each in citations if each.quote}
    return [each for each in dict.fromkeys(citations) if each.quote or each.page not in quoted]
