"""GAM's memorizer. One call writes a page's memo, which is also its header."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from remory.history.shorten import one_line
from remory.research.pages import Page
from remory.research.prompts import memo_prompt, newest_memos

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
