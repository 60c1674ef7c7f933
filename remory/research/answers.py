"""What research returns, and checking its quotes against their pages."""

import re
from dataclasses import dataclass

from remory.research.pages import Page


@dataclass(frozen=True, kw_only=True)
class Citation:
    page: int
    position: int
    """Of the message that holds the quote, or else of the page's first."""
    quote: str | None
    """The page's own text. None if the model named the page and quoted nothing that is on it."""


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


def find_quote(page: Page, quote: str) -> Citation | None:
    """Models reflow what they copy, so any run of white space stands for any other."""
    if not (words := quote.split()):
        return None
    pattern = re.compile(r"\s+".join(map(re.escape, words)))
    for position, text in page.parts.items():
        if found := pattern.search(text):
            return Citation(page=page.number, position=position, quote=found[0])
    return None
