"""The message that carries the user's folded instructions, word for word."""

from collections.abc import Callable, Sequence

from remory.history.messages import Message, text_of
from remory.history.shorten import archived_at, largest, shorten_text
from remory.history.turns import is_instruction

_HEADING = "What the user said earlier, word for word:"
_SHORTEST_CHARACTERS = 200


def instructions_in(history: Sequence[Message], start: int, end: int) -> list[tuple[int, str]]:
    return [(at, text) for at in range(start, end) if is_instruction(history[at]) and (text := text_of(history[at]))]


def write_instructions(history: Sequence[Message], start: int, end: int, fits: Callable[[str], bool]) -> str | None:
    """Long instructions are shortened first; only then are the oldest left out."""
    said = instructions_in(history, start, end)
    if not said:
        return None

    def write(count: int, extra_characters: int) -> str:
        left_out, kept = said[: len(said) - count], said[len(said) - count :]
        lines = [_HEADING]
        if left_out:
            lines.append(f"[{len(left_out)} left out; see the raw history up to message {left_out[-1][0]}]")
        keep = _SHORTEST_CHARACTERS + extra_characters
        return "\n".join(lines + [f"- {shorten_text(text, keep, archived_at(at))}" for at, text in kept])

    extra = largest(max(len(text) for _, text in said), lambda extra: fits(write(len(said), extra)))
    if extra is not None:
        return write(len(said), extra)
    count = largest(len(said), lambda count: fits(write(count, 0)))
    if count is not None:
        return write(count, 0)
    notice = f"[{len(said)} user turns left out]"
    return notice if fits(notice) else None
