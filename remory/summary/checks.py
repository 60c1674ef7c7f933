"""What may be stored as a summary. Agents run these checks too, so they need no Jinja."""

import re

from remory.errors import InvalidInputError, RemoryError
from remory.history.messages import valid_unicode

# A thought runs to its closing tag, or to the end of a text that never closes it.
_LEADING_THOUGHT = re.compile(r"\s*<(think|thinking)>.*?(</\1>|\Z)", re.DOTALL)


class UnusableSummaryError(RemoryError):
    """A model's summary was empty, cut off, or nothing but thinking."""


def check_given_summary(summary: object) -> str:
    """Return a caller's summary without any leading thought, or raise `InvalidInputError`."""
    if not isinstance(summary, str):
        raise InvalidInputError(f"a summary must be a string, got {type(summary).__name__}")
    text = valid_unicode(_without_thought(summary)).strip()
    if not text:
        problem = "holds only thinking" if summary.strip() else "is empty"
        raise InvalidInputError(f"the summary {problem}; leave it out to have one written")
    return text


def check_written_summary(reply: str, *, finished: bool) -> str:
    """Return the summary in a model's reply, or raise `UnusableSummaryError`."""
    if not finished:
        raise UnusableSummaryError("the model's summary was cut off")
    text = answer_of(reply)
    if not text:
        problem = "held only thinking" if reply.strip() else "was empty"
        raise UnusableSummaryError(f"the model's summary {problem}")
    return text


def answer_of(reply: str) -> str:
    """Return a model's reply without its reasoning."""
    before, closing_tag, after = reply.partition("</think>")
    # Some templates open the thought in the prompt, so that the reply only closes it.
    only_closes = closing_tag and "<think>" not in before
    answer = after if only_closes else _without_thought(reply)
    return valid_unicode(answer).strip()


def _without_thought(text: str) -> str:
    while thought := _LEADING_THOUGHT.match(text):
        text = text[thought.end() :]
    return text
