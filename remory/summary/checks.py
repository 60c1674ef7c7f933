"""What may be stored as a summary."""

import re

from remory.errors import InvalidInputError, RemoryError
from remory.history.messages import valid_unicode

_LEADING_THOUGHT = re.compile(r"\s*<(think|thinking)>.*?(</\1>|\Z)", re.DOTALL)


class UnusableSummaryError(RemoryError):
    """A model's summary was empty, cut off, or nothing but thinking."""


def _without_thought(text: str) -> str:
    while thought := _LEADING_THOUGHT.match(text):
        text = text[thought.end() :]
    return text


def check_given_summary(summary: object) -> str:
    if not isinstance(summary, str):
        raise InvalidInputError(f"a summary must be a string, got {type(summary).__name__}")
    if not (text := valid_unicode(_without_thought(summary)).strip()):
        problem = "holds only thinking" if summary.strip() else "is empty"
        raise InvalidInputError(f"the summary {problem}; leave it out to have one written")
    return text


def answer_of(reply: str) -> str:
    """A model's reply without its reasoning."""
    thought, closed, answer = reply.partition("</think>")
    # Some templates open the thought in the prompt, so that the reply only closes it.
    return valid_unicode(answer if closed and "<think>" not in thought else _without_thought(reply)).strip()


def check_written_summary(reply: str, *, finished: bool) -> str:
    if not finished:
        raise UnusableSummaryError("the model's summary was cut off")
    if not (text := answer_of(reply)):
        raise UnusableSummaryError(f"the model's summary {'held only thinking' if reply.strip() else 'was empty'}")
    return text
