"""What may be stored as a summary. Agents run these checks too, so they need no Jinja."""

from remory.errors import InvalidInputError, RemoryError
from remory.summary.calls import is_tool_call, without_last_calls
from remory.summary.non_answers import is_deliberation, is_error, is_placeholder, is_refusal
from remory.summary.thinking import answer_of, without_thoughts


class UnusableSummaryError(RemoryError):
    """A model's reply was cut off, or was no summary."""


def check_given_summary(summary: object) -> str:
    """Return a caller's summary without any leading thought, or raise `InvalidInputError`."""
    if not isinstance(summary, str):
        raise InvalidInputError(f"a summary must be a string, got {type(summary).__name__}")
    text = without_thoughts(summary)
    instead = _what_instead(text) if summary.strip() else "empty"
    if instead:
        raise InvalidInputError(f"the summary is {instead}; leave it out to have one written")
    return text


def check_written_summary(reply: str, *, finished: bool) -> str:
    """Return the summary in a model's reply, or raise `UnusableSummaryError`."""
    if not finished:
        raise UnusableSummaryError("the model's summary was cut off")
    text = answer_of(reply)
    instead = "empty" if is_placeholder(text or reply.strip()) else _what_instead(text)
    if instead:
        raise UnusableSummaryError(f"the model's summary was {instead}")
    return without_last_calls(text)


def _what_instead(text: str) -> str | None:
    """Say what a text without its marked thoughts is, or return None if it may be a summary."""
    if not text or is_deliberation(text):
        return "only thinking"
    if is_tool_call(text):
        return "a tool call"
    if is_refusal(text):
        return "a refusal"
    if is_error(text):
        return "an error message"
    return None
