"""What research returns, and checking its quotes against their pages."""

import re
from dataclasses import dataclass

from remory.research.pages import Page


@dataclass(frozen=True, kw_only=True)
class Citation:
    """A page of the raw history that an answer rests on."""

    page: int
    position: int
    """The position of the message that holds the quote, or else of the page's first message."""
    quote: str | None
    """The page's own text. It is None if the model named the page but quoted nothing from it."""


@dataclass(frozen=True, kw_only=True)
class Answer:
    """A model's answer from a session's raw history. Get it from `Research.result`."""

    text: str
    """Empty if no page bore on the question."""
    citations: list[Citation]
    stopped: str
    """`sufficient`, `exhausted` (a round found no new page) or `round_limit`."""
    rounds: int
    notes: dict[str, str]
    """Each way in which the research fell short: a stable code, and a sentence."""


def render_answer(answer: Answer) -> str:
    """Return the answer's text, and below it each citation."""
    parts = [answer.text or "Nothing in the raw history bears on that."]
    for each in answer.citations:
        source = f"[page {each.page}, message {each.position}]"
        parts.append(f"{source}\n{each.quote}" if each.quote else source)
    return "\n\n".join(parts)


def find_quote(page: Page, quote: str) -> Citation | None:
    """Return a citation of the quote, or None if the page does not hold it.

    Models reflow what they copy, so any run of white space stands for any other.
    """
    words = quote.split()
    if not words:
        return None
    pattern = re.compile(r"\s+".join(re.escape(word) for word in words))
    for position, text in page.parts.items():
        found = pattern.search(text)
        if found:
            return Citation(page=page.number, position=position, quote=found[0])
    return None
