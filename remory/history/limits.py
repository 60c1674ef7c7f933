"""The most that a request may hold. Each limit is far above what agents send."""

from typing import Any

from remory.errors import InvalidInputError

MAX_BYTES = 256_000_000
"""Of a history as JSON, of its tools, and of a transcript file once unpacked."""
MAX_MESSAGES = 200_000
MAX_DEPTH = 100
"""Lists and objects inside one another."""


def check_bytes(num_bytes: int, what: str) -> None:
    """Callers count as they go and stop at the limit, so they know only a lower bound."""
    if num_bytes > MAX_BYTES:
        raise InvalidInputError(f"{what} takes at least {num_bytes:,} bytes; the limit is {MAX_BYTES:,}")


def check_count(num_messages: int) -> None:
    if num_messages > MAX_MESSAGES:
        raise InvalidInputError(f"the history has at least {num_messages:,} messages; the limit is {MAX_MESSAGES:,}")


def check_depth(value: Any, what: str) -> None:
    if (depth := depth_of(value)) > MAX_DEPTH:
        raise too_deep(what, str(depth))


def too_deep(what: str, depth: str = "hundreds of") -> InvalidInputError:
    """The depth is not known where Python's own JSON code gave up."""
    return InvalidInputError(f"{what} is nested {depth} levels deep; the limit is {MAX_DEPTH}")


def depth_of(value: Any) -> int:
    depth, level = 0, [value]
    while containers := [each for each in level if isinstance(each, dict | list)]:
        level = [item for each in containers for item in (each.values() if isinstance(each, dict) else each)]
        depth += 1
    return depth
