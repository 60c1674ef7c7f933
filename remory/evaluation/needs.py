"""What an agent's next actions took from its history, and whether a context still holds it.

This shares no code with the planner's choice of values, so the planner does not mark its own work.
"""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from remory.history.messages import Call, Message, calls_of, parse_arguments, text_of

SHORTEST_LINE = 30
_SHORTEST_VALUE = 3
_NEAR_TERMS = 5
"""A label is at most this many terms before or after its value."""
_NEAR_CHARACTERS = 300
_MESSAGE_END = "\0"

# A term is a URL, or a run of word characters that may be joined as in a path or an address.
_TERM = re.compile(r"https?://[^\s\"'`<>()\\]*\w|\w+(?:[./@-]+\w+)*")
_PLAIN_WORD = re.compile(r"[A-Z]?[a-z]+")
# A digit, the joint of a name or a path, or a capital inside a word.
_IDENTIFIER_SIGN = re.compile(r"[\d_./@]|[a-z][A-Z]|[A-Z]{2}[a-z]{2}")
# In a command, these are nearly always line numbers and counts, as in `sed -n 120,180p`.
_SMALL_NUMBER = re.compile(r"\d{1,3}(?:[a-z]|\.\d)?|\d+[pd]|\d-\d")
# The agent chooses these arguments itself, so a number that matches the history is an accident.
_PAGING_ARGUMENT = re.compile(r"offset|limit|timeout|line|range", re.IGNORECASE)
_KEY_END = re.compile(r"\\?[\"']?\s?[:=]")
_WORD_IN_KEY = re.compile(r"[A-Z]?[a-z]{2,}")
_JSON_ESCAPE = re.compile(r'(?:\\u[0-9a-fA-F]{4})+|\\["\\/nrt]')
_SAYS_NOTHING = re.compile(
    r"[a-z]|a[nst]|and|are|be|but|by|can|do|for|from|ha[sd]|have|i[fnst]|its|let|me|my|not?|now"
    r"|o[fnr]|so|that|the[ny]?|this|to|was|we|will|with|your?"
)


@dataclass(frozen=True)
class Needs:
    """What some actions took from the history."""

    values: dict[str, frozenset[str]]
    """Each value, with the words that labelled it in the history."""
    lines: frozenset[str]

    def __bool__(self) -> bool:
        return bool(self.values or self.lines)

    def values_in(self, context: str) -> list[str]:
        """Return the values that a context's `readable_text` holds near one of their labels."""
        return [
            value
            for value, labels in self.values.items()
            if any(labels & _words_near(context, *span) for span in _occurrences(value, context))
        ]

    def lines_in(self, context: str) -> list[str]:
        return [line for line in self.lines if line in context]


def find_needs(actions: Sequence[Call], prefix: str, history: str) -> Needs:
    """Return what the actions use that is in `history` and not in `prefix`.

    Both are `readable_text`. A value that no word ever labelled is left out, since not even the
    whole history would score on it.
    """
    arguments = [argument for action in actions for argument in _arguments_of(action)]
    candidates = {value for name, text in arguments for value in _values_in(name, text)}
    seen = {form for value in candidates for form in _seen_forms(value, prefix, history)}
    labelled = {value: _labels_of(value, history) for value in sorted(seen)}

    lines = {line.strip() for _, text in arguments for line in text.splitlines()}
    # A line without a space is a path or a URL, and so a value.
    long_lines = [line for line in lines if len(line) >= SHORTEST_LINE and " " in line]
    return Needs(
        values={value: labels for value, labels in labelled.items() if labels},
        lines=frozenset(line for line in long_lines if line in history and line not in prefix),
    )


def readable_text(messages: Sequence[Message]) -> str:
    """Return the messages' text and calls, with JSON's escapes decoded."""
    parts = []
    for message in messages:
        text = text_of(message)
        calls = [_readable_call(call) for call in calls_of(message)]
        parts.append("\n".join([text, *calls]))
        # A backslash may be JSON's or the text's own, and JSON that was cut no longer parses.
        # So both readings are kept.
        decoded = _JSON_ESCAPE.sub(_decode_escape, text)
        if decoded != text:
            parts.append(decoded)
    return "".join(part + _MESSAGE_END for part in parts)


def _decode_escape(escape: re.Match[str]) -> str:
    return str(json.loads(f'"{escape[0]}"'))


def _readable_call(call: Call) -> str:
    arguments = [f'"{name}": {text}' for name, text in _arguments_of(call)]
    return "\n".join([f'"{call.name}":', *arguments])


def _arguments_of(call: Call) -> Iterator[tuple[str, str]]:
    """Yield the name and the text of each argument, however deeply it is nested."""
    parsed = parse_arguments(call.arguments)
    return _leaves("", call.arguments if parsed is None else parsed)


def _leaves(name: str, value: Any) -> Iterator[tuple[str, str]]:
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _leaves(key, item)
    elif isinstance(value, list):
        for item in value:
            yield from _leaves(name, item)
    else:
        yield name, value if isinstance(value, str) else json.dumps(value)


def _values_in(name: str, text: str) -> list[str]:
    """Return the identifier-like strings in one argument."""
    if text.isdigit() and _PAGING_ARGUMENT.search(name):
        return []
    # As a whole argument, 250 is an amount and XEWRDA is a code. Inside a text, neither need be.
    is_code = text.isalnum() and (text.isdigit() or text.isupper())
    if is_code and len(text) >= _SHORTEST_VALUE:
        return [text]
    return [term for term in _TERM.findall(text) if _is_identifier(term)]


def _is_identifier(term: str) -> bool:
    if len(term) < _SHORTEST_VALUE or _SMALL_NUMBER.fullmatch(term):
        return False
    return bool(_IDENTIFIER_SIGN.search(term))


def _seen_forms(value: str, prefix: str, history: str) -> list[str]:
    """Return the value if only the history holds it. If it is new, return its parts that are not.

    An agent builds `/repo/src/app.py` from `src/app.py`, and `order.line_items` from `line_items`.
    """
    if any(_occurrences(value, prefix)):
        return []
    if any(_occurrences(value, history)):
        return [value]
    if "/" in value:
        parts = [value.partition("/")[2].lstrip("./@-")]
    else:
        parts = value.split(".") if "." in value else []
    identifiers = [part for part in parts if _is_identifier(part)]
    return [form for part in identifiers for form in _seen_forms(part, prefix, history)]


def _occurrences(value: str, text: str) -> Iterator[tuple[int, int]]:
    """Yield the span of each occurrence that is not inside a longer word."""
    start = text.find(value)
    while start >= 0:
        end = start + len(value)
        neighbours = text[start - 1 : start] + text[end : end + 1]
        if not any(char.isalnum() or char == "_" for char in neighbours):
            yield start, end
        start = text.find(value, end)


def _labels_of(value: str, history: str) -> frozenset[str]:
    """Return the plain words and JSON keys near the value, wherever it occurs.

    Other identifiers are no labels, or the values in a bare list would label each other.
    """
    labels = set()
    for start, end in _occurrences(value, history):
        for term in _terms_near(history, start, end):
            if history.startswith('":', term.end()):
                labels |= _words_of_key(term[0])
            elif _PLAIN_WORD.fullmatch(term[0]):
                labels.add(term[0].lower())
    return frozenset(label for label in labels if not _SAYS_NOTHING.fullmatch(label))


def _words_near(context: str, start: int, end: int) -> set[str]:
    """Return what could be a label near a span of the context."""
    terms = _terms_near(context, start, end)
    before = [term for term in terms if term.end() <= start]
    # An identifier labels only as a key, or right before the value, as in `user_id mia_li_3668`.
    words = {term[0].lower() for term in before[-1:]}
    for term in terms:
        if _KEY_END.match(context, term.end()):
            words |= _words_of_key(term[0])
        elif _PLAIN_WORD.fullmatch(term[0]):
            words.add(term[0].lower())
    return words


def _words_of_key(key: str) -> set[str]:
    """Return `flight_number`, `flight` and `number` for the first of them."""
    return {word.lower() for word in [key, *_WORD_IN_KEY.findall(key)]}


def _terms_near(text: str, start: int, end: int) -> list[re.Match[str]]:
    """Return the terms on both sides of a span, within its message."""
    left = max(0, start - _NEAR_CHARACTERS)
    left = max(left, text.rfind(_MESSAGE_END, left, start))
    right = text.find(_MESSAGE_END, end, end + _NEAR_CHARACTERS)
    if right < 0:
        right = end + _NEAR_CHARACTERS
    terms = list(_TERM.finditer(text, left, right))
    before = [term for term in terms if term.end() <= start]
    after = [term for term in terms if term.start() >= end]
    return before[-_NEAR_TERMS:] + after[:_NEAR_TERMS]
