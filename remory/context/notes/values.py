"""Finding exact values, such as ids, paths, symbols, amounts and URLs, and their labels."""

import re
from collections.abc import Iterator
from functools import lru_cache

from remory.history.messages import Message, calls_of, map_strings, parse_arguments, text_of

# Words that are joined as in a path, a date, an address or a dotted name.
_COMPOUND = re.compile(r"\w++(?:(?:://|[./:@-]\.?)\w++)*+", re.ASCII)
# These hold several compounds: an address with its query, and a name with a plus or an accent.
_WIDER_VALUE = re.compile(
    r"""https?://[^\s"'`<>()\[\]{},;|]++"""
    r"|(?<![\w./@-])[\w./@-]*?[+%\u00c0-\u052f][\w./@+%\u00c0-\u052f-]++",
    re.ASCII,
)
_SIGN_OF_A_VALUE = re.compile(r"[\d_./@]|[a-z][A-Z]|[A-Z]{2}[A-Za-z]|-\w+-")
_SEPARATOR = re.compile("[./:@]+")
_SHORTEST = 3
_LONGEST = 200
_FARTHEST_LABEL = 40
"""In characters, between a value and the word that labels it."""
_QUOTES = re.compile("[\"'`]")
_SIMPLE_GAP = re.compile(r" ?(?:[:=]|=>|from|as|in|is|of|to)? ?[#:]?")
_FILLER = re.compile(
    r".|a[nst]|and|are|be|by|do|for|from|i[fnst]|not?|o[fnr]|that|the|this|to|was|with", re.I
)


def values_in(text: str) -> set[str]:
    """Return the strings in a text that could not be guessed, and the parts of those."""
    found: set[str] = set()
    for compound in set(_COMPOUND.findall(text)):
        found.update(_values_of(compound))
    return found


def whole_values_in(text: str) -> set[str]:
    """Return the values that stand alone in a text, and not only as a part of a longer one.

    The segments of a URL's path count too, since those are often the ids that a tool takes.
    """
    compounds = set(_COMPOUND.findall(text))
    segments = {part for each in compounds if "://" in each for part in each.split("/")[3:]}
    return {each for each in compounds | segments if _values_of(each)}


def labelled_values(line: str, previous: str) -> Iterator[tuple[str, str]]:
    """Yield each value of a line, with the nearest word that labels it.

    A line that has no such word, as in a chain of calls, takes it from the `previous` one.
    """
    text = f"{previous.strip()} {line.strip()}"
    line_start = len(text) - len(line.strip())
    terms = list(_COMPOUND.finditer(text))
    labels = [term for term in terms if _is_label(term[0])]
    wider = [each.span() for each in _WIDER_VALUE.finditer(text)]
    for term in terms:
        if term.start() < line_start or not _values_of(term[0]):
            continue
        around = (span for span in wider if span[0] <= term.start() and term.end() <= span[1])
        start, end = next(around, term.span())
        # What opens a path or an option is part of it.
        start = len(text[:start].rstrip("/.~-@$"))
        before = [each for each in labels if 0 <= start - each.end() <= _FARTHEST_LABEL]
        after = [each for each in labels if 0 <= each.start() - end <= _FARTHEST_LABEL]
        value = text[start:end].rstrip(".")
        if before and (before[-1].start() >= line_start or not after):
            yield term[0], before[-1][0] + _short_gap(text[before[-1].end() : start]) + value
        elif after:
            yield term[0], value + _short_gap(text[end : after[0].start()]) + after[0][0]
        else:
            yield term[0], value


def has_a_label(line: str) -> bool:
    """Tell whether a line has a word that could say what its values are."""
    return any(map(_is_label, _COMPOUND.findall(line)))


def _short_gap(gap: str) -> str:
    """Keep what joins a label to its value, unless it would leave a bracket or a quote open."""
    bare = _QUOTES.sub("", gap)
    return bare if bare and _SIMPLE_GAP.fullmatch(bare) else " .. "


def _is_label(term: str) -> bool:
    return term.isalpha() and not _values_of(term) and not _FILLER.fullmatch(term)


@lru_cache(maxsize=1 << 16)
def _short_values_of(compound: str) -> tuple[str, ...]:
    parts = (compound, compound.rpartition("/")[2], *_SEPARATOR.split(compound))
    return tuple(part for part in parts if len(part) >= _SHORTEST and _SIGN_OF_A_VALUE.search(part))


def _values_of(compound: str) -> tuple[str, ...]:
    is_plain_word = compound.isalpha() and compound.islower()
    return () if is_plain_word or len(compound) > _LONGEST else _short_values_of(compound)


def readable_text(message: Message) -> str:
    """Return a message's text and its calls' arguments, without JSON's escapes."""
    texts = [text_of(message)]

    def collect(text: str) -> str:
        texts.append(text)
        return text

    for call in calls_of(message):
        map_strings(parse_arguments(call.arguments) or call.arguments, collect)
    return "\n".join(texts)
