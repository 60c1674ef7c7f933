"""Cutting a call's arguments or its result into fragments: text by lines, and JSON by fields."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, Literal

from remory.context.notes.note import Fragment, short_pieces, singly
from remory.context.notes.values import has_a_label, labelled_values

_FEWEST_LINES_IN_A_BLOCK = 5
_MOST_LINES_IN_A_BLOCK = 14
_LONGEST_FIELD = 120
_LEAST_SAVING = 30
"""In characters. A value is quoted without its line only if that saves this much."""
# A line as `cat -n`, `nl`, `grep -n` and agents' file viewers number it.
_NUMBERED = re.compile(r" *(\d{1,7})(?:\t|\u2192| \| ?|:|-|$)(.*)", re.DOTALL)
_FEWEST_NUMBERED = 5
_NAMES_A_RECORD = re.compile(r"(?:^|[_ ])(?i:id|number|key|name|title|path|url)$|[a-z]Id$")
_UNUSUAL_STATE = re.compile(
    r"(?:status|state):? (?![A-Z]{2}$|(?i:ok|active|available|success)$)|available false$"
)
# As Python, JavaScript, Go, Rust, Ruby, Elixir and Kotlin write it. Prose lacks the ending.
_DEFINITION = re.compile(
    r"\s{0,8}(?:(?:export|default|pub(?:\(crate\))?|public|abstract|static|async) ){0,3}"
    r"(?:def|defmodule|class|function|func|fn|fun|interface|struct|enum|trait|module)"
    r" (?:\([\w *]{1,60}\) )?[A-Za-z][\w.?!]*+ ?(?:[(<:{]|do\b|extends |implements |$)"
)
_AMOUNT = re.compile(r"\d[\d./:T-]*")
_LAST_INDEX = re.compile(r"\[\d+\]$")
_NEEDS_QUOTES = re.compile(r", |: |^\s|\s$|^$")


@dataclass
class Excerpt:
    """Fragments that have no weight yet, and the groups in which they are offered."""

    style: Literal["lines", "records"]
    heading: str = ""
    """What will stand above it."""
    fragments: list[Fragment] = field(default_factory=list)
    blocks: list[list[Fragment]] = field(default_factory=list)
    """Paragraphs of text, and records."""
    singles: list[list[Fragment]] = field(default_factory=list)
    """What may be kept alone, for the sake of the values in it."""

    @property
    def offers(self) -> list[list[Fragment]]:
        return self.blocks + self.singles


def excerpt_of_lines(lines: list[str], first_number: int | None = None) -> Excerpt:
    excerpt = Excerpt("lines")
    _add_lines(excerpt, lines, first_number=first_number)
    return excerpt


def excerpt_of_json(value: Any, heading: str = "") -> Excerpt:
    """Write each record on a line of its own, without quotes, which takes half the tokens."""
    excerpt = Excerpt("records", heading)
    _add_json(excerpt, value, label="", owner=None)
    return excerpt


def short_json(value: dict[str, Any]) -> str | None:
    """Write flat arguments as a record's fields are written. Return None for any others."""
    written = _inline(value)
    return written[1:-1] if written else None


def without_line_numbers(lines: list[str]) -> tuple[list[str], int | None]:
    """Return the lines as the file has them and the first one's number, if they are numbered.

    The numbers take a third of the tokens, and an edit must quote the text without them.
    """
    found = [_NUMBERED.match(line) for line in lines]
    numbered = [index for index, match in enumerate(found) if match]
    if len(numbered) < _FEWEST_NUMBERED:
        return lines, None
    matches = [match for match in found if match]
    offsets = [int(match[1]) - index for index, match in zip(numbered, matches, strict=True)]
    has_gaps = any(one != other for one, other in pairwise(offsets))
    # Unnumbered lines must be blank, or be a viewer's own words before or after the file.
    inside = lines[numbered[0] : numbered[-1] + 1]
    if has_gaps or len(numbered) < sum(bool(line.strip()) for line in inside):
        return lines, None
    before = lines[: numbered[0]]
    if len(before) > 1 or not any(match[2][:1].isspace() or not match[2] for match in matches):
        # With no indented or empty line, this may be a table whose first column counts upwards.
        return lines, None
    plain = [match[2] if match else line for line, match in zip(lines, found, strict=True)]
    return plain[len(before) :], int(matches[0][1])


def is_definition(line: str) -> bool:
    """Tell whether a line of code opens a function, a class or a module."""
    return bool(_DEFINITION.match(line))


def _add_lines(
    excerpt: Excerpt,
    lines: list[str],
    first_number: int | None = None,
    owner: Fragment | None = None,
) -> None:
    block: list[Fragment] = []
    first = len(excerpt.fragments)
    for index, line in enumerate(lines):
        for piece_index, piece in enumerate(short_pieces(line)):
            if not block:
                excerpt.blocks.append(block)
            fragment = Fragment(piece, joiner="" if piece_index else "\n", needs=owner)
            if first_number is not None and not piece_index:
                fragment.line_number = first_number + index
            block.append(fragment)
            excerpt.fragments.append(fragment)
            ends_paragraph = not line.strip() and len(block) >= _FEWEST_LINES_IN_A_BLOCK
            if ends_paragraph or len(block) == _MOST_LINES_IN_A_BLOCK:
                block = []
    _add_singles(excerpt, excerpt.fragments[first:])


def _add_singles(excerpt: Excerpt, lines: list[Fragment]) -> None:
    """Offer each definition and each line that has a value, and the values of the long lines.

    A short line costs little more than its values would, and shows how they are used.
    """
    mentions: dict[str, Fragment] = {}
    for previous, line in pairwise([Fragment(""), *lines]):
        values = list(labelled_values(line.text, previous.text))
        if not values and not is_definition(line.text):
            continue
        # A line that is only a value, as in a list of imports, is explained by the one before.
        is_bare = previous.text.strip() and not has_a_label(line.text)
        excerpt.singles.append([previous, line] if is_bare else [line])
        for value, text in values:
            # An amount or a date means nothing without the row that it is in.
            if _AMOUNT.fullmatch(value) or len(line.text.strip()) - len(text) < _LEAST_SAVING:
                continue
            if value not in mentions or mentions[value].text == value:
                mentions[value] = Fragment(text, joiner=" | ", needs=line.needs, quotes=line)
    excerpt.fragments += mentions.values()
    excerpt.singles += singly(list(mentions.values()))


def _add_json(excerpt: Excerpt, value: Any, label: str, owner: Fragment | None) -> None:
    """Add a value as one line for its short fields, followed by lines for the others.

    `owner` names the record that the value is part of.
    """
    if isinstance(value, str):
        heading = _add_record(excerpt, label, [], owner)
        _add_lines(excerpt, value.split("\n"), owner=heading)
        return
    if _is_keyed_by_id(value):
        value = list(value.values())
    short = []
    long = []
    for key, item in _members(value):
        is_record_in_a_list = isinstance(key, int) and isinstance(item, dict | list)
        written = None if is_record_in_a_list else _inline(item)
        if written is None:
            long.append((key, item))
        else:
            short.append((key, written))
    if short:
        name = _add_record(excerpt, label, short, owner)
        is_named_above = not label and name.text in excerpt.heading
        owner = None if is_named_above else name
    for key, item in long:
        step = f"[{key}]" if isinstance(key, int) else f".{key}"
        _add_json(excerpt, item, (label[-_LONGEST_FIELD:] + step).removeprefix("."), owner)


def _add_record(
    excerpt: Excerpt, label: str, fields: list[tuple[str | int, str]], owner: Fragment | None
) -> Fragment:
    """Add one line, and return the fragment that names it. No field is kept without that."""
    # The place of a record in a list is shown by the order of the lines.
    label = _LAST_INDEX.sub("", label)
    opening = Fragment(f"{label}:" if label else "-", needs=owner, is_field=True)
    excerpt.fragments.append(opening)
    fragments = [Fragment(_pair(key, text), joiner=", ", is_field=True) for key, text in fields]
    if not fragments:
        return opening
    names = (index for index, (key, _) in enumerate(fields) if _NAMES_A_RECORD.search(str(key)))
    name = fragments.pop(next(names, 0))
    name.needs = opening
    name.joiner = " "
    # A record that has been cancelled or suspended must not be shown as if it were like any other.
    states = [each for each in fragments if _UNUSUAL_STATE.match(each.text)]
    for state in states[:1]:
        fragments.remove(state)
        name.text += state.joiner + state.text
    for fragment in fragments:
        fragment.needs = name
    line = [name, *fragments]
    excerpt.fragments += line
    excerpt.singles += singly(line)
    size = 2 * _MOST_LINES_IN_A_BLOCK
    excerpt.blocks += [line[start : start + size] for start in range(0, len(line), size)]
    return name


def _is_keyed_by_id(value: Any) -> bool:
    """Tell whether an object only lists records, each under a key that the record repeats."""
    return isinstance(value, dict) and all(
        isinstance(item, dict) and key in item.values() for key, item in value.items()
    )


def _pair(key: str | int, text: str) -> str:
    if isinstance(key, int):
        return text
    key = " ".join(key.split())
    # Between two single words, a colon would only cost a token.
    return f"{key}: {text}" if " " in key or " " in text else f"{key} {text}"


def _members(value: Any) -> Iterator[tuple[str | int, Any]]:
    yield from value.items() if isinstance(value, dict) else enumerate(value)


def _inline(value: Any) -> str | None:
    """Write a value for use within a line. Return None if it needs lines of its own."""
    if isinstance(value, str):
        if "\n" in value or len(value) > _LONGEST_FIELD:
            return None
        if '", ' in value:
            # Unescaped, the rest would read as the record's next field.
            return json.dumps(value, ensure_ascii=False)
        return f'"{value}"' if _NEEDS_QUOTES.search(value) else value
    if not isinstance(value, dict | list):
        return json.dumps(value)
    parts = []
    for key, item in _members(value):
        written = None if isinstance(item, dict | list) else _inline(item)
        if written is None:
            return None
        parts.append(_pair(key, written))
    text = ", ".join(parts)
    if len(text) > _LONGEST_FIELD:
        return None
    return f"{{{text}}}" if isinstance(value, dict) else f"[{text}]"
