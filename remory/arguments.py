"""Checks of the ids, numbers and cursors that callers pass to a tenant."""

from remory.errors import InvalidInputError, not_a_cursor
from remory.store.keys import LAST_NUMBER
from remory.store.subagents import MOST_SUBAGENTS


def check_session(session: object) -> None:
    if not isinstance(session, str) or not session:
        raise InvalidInputError(f"a session id must be a non-empty string, got {session!r}")


def check_subagents(subagents: object, parent: str) -> list[str]:
    if subagents is None:
        return []
    if not isinstance(subagents, list | tuple):
        raise InvalidInputError(f"subagents must be a list of session ids, got {subagents!r:.40}")
    if len(subagents) > MOST_SUBAGENTS:
        raise InvalidInputError(
            f"at most {MOST_SUBAGENTS} sub-agents can be folded at once, got {len(subagents)}"
        )
    for session_id in subagents:
        check_session(session_id)
    if parent in subagents:
        raise InvalidInputError("a session cannot be its own sub-agent: give each an id of its own")
    return list(dict.fromkeys(subagents))


def check_paging(limit: object, after: object) -> str:
    if limit is not None:
        check_number("limit", limit)
    if after is not None and not (isinstance(after, str) and after.isascii()):
        raise not_a_cursor(after)
    return after or ""


def check_number(name: str, value: object, least: int = 1) -> None:
    if type(value) is not int or not least <= value <= LAST_NUMBER:
        raise InvalidInputError(
            f"{name} must be a whole number from {least} to {LAST_NUMBER:,}, got {value!r}"
        )
