"""The research measure: exact answers by `research`, beside one search at equal tokens.

Both look for words alone, as they do in a deployment without an embedder.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from remory.evaluation.agent.parallel import run_all
from remory.evaluation.agent.questions import Haystack, Question
from remory.evaluation.agent.server import ModelServer
from remory.evaluation.intervals import mean_of
from remory.history.estimate import CountTokens
from remory.research.pages import pages_of
from remory.research.researcher import Model, Researcher, UnusableRepliesError, write_memos
from remory.search.archive import Archive
from remory.search.hits import render_hits
from remory.settings import RecallSettings
from remory.summary.dialect import THINKING_OFF
from remory.summary.thinking import answer_of
from remory.training.reporting import Reporter

_SEARCH_PROMPT = (
    "These passages were found in an agent's history.\n\n{passages}\n\n"
    "Answer from them alone, in one short sentence: {question}"
)
_SEARCH_FRAME_TOKENS = 100


class Answered(NamedTuple):
    text: str
    is_right: bool
    tokens: int


class Asked(NamedTuple):
    question: Question
    answers: dict[str, Answered]
    """By method."""


class _Memos(NamedTuple):
    by_page: dict[int, str]
    tokens: int


@dataclass
class _CountedModel:
    server: ModelServer
    tokens: int = 0

    def complete(self, prompt: str, max_tokens: int, temperature: float) -> str | None:
        messages = [{"role": "user", "content": prompt}]
        fields = {"messages": messages, "max_tokens": max_tokens, "temperature": temperature}
        reply = self.server.ask(fields | THINKING_OFF)
        self.tokens += reply.tokens
        return None if reply.is_cut_off else answer_of(reply.text)


@dataclass(frozen=True, kw_only=True)
class ResearchMeasure:
    context_tokens: int
    count: CountTokens
    settings: RecallSettings

    def run(
        self, haystacks: Sequence[Haystack], server: ModelServer, parallel: int, reporter: Reporter
    ) -> tuple[list[Asked], int]:
        """Return the answers, and the tokens that the memos took, which questions share."""
        memos = run_all("Memos", haystacks, self._write_memos, server, parallel, reporter)
        cases = [
            (haystack, own.by_page, question)
            for haystack, own in zip(haystacks, memos, strict=True)
            for question in haystack.questions
        ]
        asked = run_all("Questions", cases, self._ask, server, parallel, reporter)
        return asked, sum(each.tokens for each in memos)

    def _write_memos(self, haystack: Haystack, server: ModelServer) -> _Memos:
        counted = _CountedModel(server)
        model = Model(self.context_tokens, counted.complete)
        written = write_memos(pages_of(haystack.history), {}, model, self.settings.research_memos)
        return _Memos({page.number: memo for page, memo in written}, counted.tokens)

    def _ask(self, case: tuple[Haystack, dict[int, str], Question], server: ModelServer) -> Asked:
        haystack, memos, question = case
        counted = _CountedModel(server)
        model = Model(self.context_tokens, counted.complete)
        researcher = Researcher(pages_of(haystack.history), memos, model, lambda _: None)
        try:
            text = researcher.research(question.text, self.settings.research_rounds).text
        except UnusableRepliesError:
            text = ""
        researched = Answered(text, question.is_answered_by(text), counted.tokens)
        searched = self._search_once(haystack, question, researched.tokens, server)
        return Asked(question, {"research": researched, "search": searched})

    def _search_once(
        self, haystack: Haystack, question: Question, tokens: int, server: ModelServer
    ) -> Answered:
        """Give the model what one search finds, in as many tokens as research took, if they fit."""
        reply_tokens = min(server.max_tokens, self.context_tokens // 4)
        budget = min(tokens, self.context_tokens - reply_tokens) - _SEARCH_FRAME_TOKENS
        hits = Archive(haystack.history).search(question.text, max(1, budget), count=self.count)
        prompt = _SEARCH_PROMPT.format(passages=render_hits(hits), question=question.text)
        counted = _CountedModel(server)
        text = counted.complete(prompt, reply_tokens, 0) or ""
        return Answered(text, question.is_answered_by(text), counted.tokens)


def summarise_answers(asked: Sequence[Asked], memo_tokens: int) -> dict[str, Any]:
    parts = {
        "all": asked,
        "one_hop": [each for each in asked if each.question.hops == 1],
        "two_hop": [each for each in asked if each.question.hops == 2],
    }
    return {"memo_tokens": memo_tokens} | {name: _summarise(part) for name, part in parts.items()}


def _summarise(asked: Sequence[Asked]) -> dict[str, Any]:
    summary: dict[str, Any] = {"questions": len(asked)}
    for method in ("research", "search"):
        answers = [each.answers[method] for each in asked]
        summary[method] = {
            "right": fmean(answer.is_right for answer in answers),
            "tokens": fmean(answer.tokens for answer in answers),
        }
    leads = [each.answers["research"].is_right - each.answers["search"].is_right for each in asked]
    return summary | {"lead": mean_of(leads)}
