"""Exact values, such as ids, paths, symbols, amounts and URLs, and what each is worth keeping."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate

from remory.history.messages import Message, calls_of, map_strings, parse_arguments, text_of
from remory.history.turns import origin_of

# Words that are joined as in a path, a date, an address or a dotted name.
_COMPOUND = re.compile(r"\w++(?:(?:://|[./:@-])\w++)*+", re.ASCII)
_SIGN_OF_A_VALUE = re.compile(r"[\d_./@]|[a-z][A-Z]|[A-Z]{3}|-\w+-")
_SEPARATOR = re.compile("[./:@]+")
_SHORTEST = 3
_LONGEST = 200

# What a value is worth, in tokens of a file that was just read.
_SEEN_WORTH = 12.0
_USED_WORTH = 90.0
_SEEN_HALF_LIFE = 5.0
_USED_HALF_LIFE = 6.0
_USUAL_VALUES_IN_A_RESULT = 40
_NUMBER_FACTOR = 0.3


def values_in(text: str) -> set[str]:
    """Return the strings in a text that could not be guessed, and the parts of those."""
    found: set[str] = set()
    for compound in set(_COMPOUND.findall(text)):
        is_plain_word = compound.isalpha() and compound.islower()
        if not is_plain_word and len(compound) <= _LONGEST:
            found.update(_values_of(compound))
    return found


@lru_cache(maxsize=1 << 16)
def _values_of(compound: str) -> tuple[str, ...]:
    parts = (compound, compound.rpartition("/")[2], *_SEPARATOR.split(compound))
    return tuple(part for part in parts if len(part) >= _SHORTEST and _SIGN_OF_A_VALUE.search(part))


def fading(age: float, half_life: float) -> float:
    """Return 1 at age 0, a half at `half_life`, and never 0. Needs fall off with a long tail."""
    return 1 / (1 + age / half_life)


@dataclass(slots=True)
class _Sightings:
    seen: float = 0.0
    """How prominent the value has been in results, each counted by its age."""
    used: float = 0.0
    """The same for what the agent and the user wrote."""
    age_of_use: int | None = None


class Usage:
    """Where a history has its values. An age is the number of the agent's turns that came later."""

    def __init__(self, history: Sequence[Message], start: int) -> None:
        is_reply = [message["role"] == "assistant" for message in history]
        num_replies = sum(is_reply)
        self.ages = [num_replies - so_far for so_far in accumulate(is_reply)]
        self._sightings: dict[str, _Sightings] = {}
        for at in range(start, len(history)):
            is_written = origin_of(history, at) in ("assistant", "user")
            self._add(values_in(readable_text(history[at])), self.ages[at], is_written)

    def worth(self, value: str) -> float:
        """Judge how likely the agent is to need a value. Most likely is one that it has used."""
        sightings = self._sightings.get(value)
        if sightings is None:
            return 0.0
        worth = _SEEN_WORTH * min(sightings.seen, 2) + _USED_WORTH * min(sightings.used, 2)
        return worth * _NUMBER_FACTOR if value.isdigit() else worth

    def age_of_use(self, value: str) -> int | None:
        """Return how long ago the agent or the user last wrote the value, if either has."""
        sightings = self._sightings.get(value)
        return sightings.age_of_use if sightings else None

    def _add(self, values: set[str], age: int, is_written: bool) -> None:
        # One value among a thousand in a listing is less likely to matter than one among ten.
        prominence = fading(len(values), _USUAL_VALUES_IN_A_RESULT) ** 0.5
        for value in values:
            sightings = self._sightings.get(value)
            if sightings is None:
                sightings = self._sightings[value] = _Sightings()
            if is_written:
                sightings.used += prominence * fading(age, _USED_HALF_LIFE) ** 2
                sightings.age_of_use = age
            else:
                sightings.seen += prominence * fading(age, _SEEN_HALF_LIFE)


def readable_text(message: Message) -> str:
    """Return a message's text and its calls' arguments, without JSON's escapes."""
    texts = [text_of(message)]

    def collect(text: str) -> str:
        texts.append(text)
        return text

    for call in calls_of(message):
        map_strings(parse_arguments(call.arguments) or call.arguments, collect)
    return "\n".join(texts)
