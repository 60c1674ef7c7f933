"""The message that carries the user's folded instructions, word for word."""

import re
from collections.abc import Callable, Sequence

from remory.history.messages import Message, text_of
from remory.history.shorten import archived_at, largest, shorten_text
from remory.history.turns import origin_of

_HEADING = "What the user said earlier, word for word:"
_SHORTEST_CHARACTERS = 200
_MOST_BURIED_RULES = 3
_RULE = re.compile(
    r"\b(never|always|must|do not|don['\u2019]t|avoid|from now on|going forward|make sure|remember|no matter"
    r"|under no|not allowed|off.limits|forbidden|only use|use only|stop \w+ing)\b|不要|禁止|必须|务必|絶対|必ず",
    re.IGNORECASE,
)
_SENTENCE_END = re.compile(r"(?<=[.!?])\s|(?<=\u3002)|\n")


def instructions_in(history: Sequence[Message], start: int, end: int) -> list[tuple[int, str]]:
    said = ((at, text_of(history[at])) for at in range(start, end) if origin_of(history, at) == "user")
    return [(at, text) for at, text in said if text.strip()]


def write_instructions(history: Sequence[Message], start: int, end: int, fits: Callable[[str], bool]) -> str | None:
    """Over the cap, repeats go first, then the middles of long turns, then the oldest turns. Rules go last."""
    said = instructions_in(history, start, end)
    if not said:
        return None
    if largest(len(said), lambda count: fits(_write(said[:count], [], None))) == len(said):
        return _write(said, [], None)
    last_said = {text: at for at, text in said}
    by_worth = sorted(((at, text) for text, at in last_said.items()), key=lambda each: (_is_rule(each[1]), each[0]))
    by_worth.reverse()

    def write(count: int, extra_characters: int) -> str:
        return _write(by_worth[:count], by_worth[count:], _SHORTEST_CHARACTERS + extra_characters)

    count = largest(len(by_worth), lambda count: fits(write(count, 0)))
    if count is None:
        notice = f"[{len(said)} user turns left out]"
        return notice if fits(notice) else None
    longest = max((len(text) for _, text in by_worth[:count]), default=0)
    return write(count, largest(longest, lambda extra: fits(write(count, extra))) or 0)


def _write(kept: list[tuple[int, str]], left_out: list[tuple[int, str]], keep: int | None) -> str:
    lines = [_HEADING]
    if left_out:
        lines.append(f"[{len(left_out)} left out; see the raw history up to message {max(left_out)[0]}]")
    lines += [f"- {text if keep is None else _shorten(text, keep, at)}" for at, text in sorted(kept)]
    return "\n".join(lines)


def _is_rule(text: str) -> bool:
    return bool(_RULE.search(text))


def _shorten(text: str, keep: int, position: int) -> str:
    """A rule in the middle of a long turn is quoted after it."""
    short = shorten_text(text, keep, archived_at(position))
    if short == text:
        return text
    sentences = (each.strip() for each in _SENTENCE_END.split(text) if len(each) <= _SHORTEST_CHARACTERS)
    buried = list(dict.fromkeys(each for each in sentences if _is_rule(each) and each not in short))
    quoted = " ".join([short, "[From the part left out:]", *buried[:_MOST_BURIED_RULES]]) if buried else short
    return min(text, quoted, key=len)
