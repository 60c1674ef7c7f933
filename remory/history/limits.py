"""The most that a request may hold. Each limit is far above what agents send."""

from typing import Any

from remory.errors import InvalidInputError

MAX_BYTES = 256_000_000
"""The size of any one input, such as a history or its tools written as JSON."""
MAX_MESSAGES = 200_000
MAX_VALUES = 5_000_000
"""The JSON values in one request or log. Real logs have one in 60 bytes at most."""
MAX_SUMMARY_BYTES = 32_000_000
"""The size of a summary's file, once it is unpacked."""
MAX_DEPTH = 100
"""How many lists and objects may lie inside one another."""


def check_bytes(num_bytes: int, what: str, limit: int | None = None) -> None:
    """Refuse an input that is too large.

    Callers count as they go and stop at the limit, so the message gives a lower bound.
    """
    limit = limit or MAX_BYTES
    if num_bytes > limit:
        raise InvalidInputError(
            f"{what} takes at least {num_bytes:,} bytes; the limit is {limit:,}"
        )


def check_count(num_messages: int) -> None:
    """Refuse a history that has too many messages."""
    if num_messages > MAX_MESSAGES:
        raise InvalidInputError(
            f"the history has at least {num_messages:,} messages; the limit is {MAX_MESSAGES:,}"
        )


def check_depth(value: Any, what: str) -> None:
    """Refuse a JSON value that is nested too deeply."""
    depth = depth_of(value)
    if depth > MAX_DEPTH:
        raise too_deep(what, str(depth))


def too_deep(what: str, depth: str = "hundreds of") -> InvalidInputError:
    """Make the error for deep nesting. The depth is unknown if Python's own JSON code gave up."""
    return InvalidInputError(f"{what} is nested {depth} levels deep; the limit is {MAX_DEPTH}")


def depth_of(value: Any) -> int:
    """Count the levels of lists and objects in a JSON value, without recursion."""
    depth = 0
    level = [value]
    while True:
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return depth
        depth += 1
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
