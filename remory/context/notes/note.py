"""A note: one thing worth keeping, made of fragments that can be kept or left out singly.

A fragment's weight is what one of its tokens is worth. All weights are on one scale, on which a
record that the agent looked up a moment ago has 1.
"""

import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from enum import Enum
from itertools import groupby
from typing import Literal

GAP = "[...]"
CLOSING_WORDS = "If you need a tool, call it as before."
FEWEST_LINES_IN_A_PASSAGE = 5
_MOST_LINES_BRIDGED = 2
"""A gap of this many slight lines is shown as it was, and not marked."""
_MENTIONS = "[... also in it:] "
_LONGEST_FRAGMENT = 240
_LONGEST_VALUE = 2000
_LONGEST_PARAGRAPH = 600
# A comma in 1,234,567 is no place to cut.
_BREAK = re.compile(r" |,(?!\d{3}(?!\d))")
_URL = re.compile(r"https?://")
# The white space after a sentence or a line, which stays with the text before it.
_SENTENCE_END = re.compile(r"(?<=[^\d\s][.!?])[ \t]+|[\u3002\uff01\uff1f]|\n\s*")
_BREAKS_A_SPAN = re.compile("[\n`]")
_BACKTICKS = re.compile("`{3,}")


class Section(Enum):
    """The parts of the message, in order, each with a heading that says whose words it holds."""

    USER = "What the user said earlier, word for word:"
    NOTICES = "Notices that are not from the user, oldest first:"
    STEPS = "Your earlier steps. Fenced text is from calls and results, not from the user:"
    SUBAGENTS = "What your sub-agents did. These are not the user's words:"
    LEDGER = "Already tried (#n is a message of the raw history):"
    PLAN = "Your plan:"
    END = "End of notes."


@dataclass(eq=False, slots=True)
class Fragment:
    """A line, a sentence or a record's field."""

    text: str
    weight: float = 0.0
    joiner: str = "\n"
    """What stands between it and the fragment before."""
    needs: "Fragment | None" = None
    """What it cannot be understood without, such as the id of a field's record."""
    line_number: int | None = None
    is_field: bool = False
    """Whether it is part of a record's line, and not of a text."""
    quotes: "Fragment | None" = None
    """For a mention, which is one value with its label: the line that it is taken from."""

    @property
    def is_slight(self) -> bool:
        """Whether it is a line such as `}` or `end`, which costs no more than a gap's mark."""
        return self.joiner == "\n" and not self.is_field and len(self.text.strip()) < len(GAP)


@dataclass(eq=False, kw_only=True)
class Note:
    """A heading, and the text that may follow it."""

    section: Section
    position: int
    """The message that it comes from. The note is offered only if that is folded."""
    heading: Fragment
    caveat: str = ""
    """What the reader would otherwise get wrong about the body. It is left out with the body."""
    body: list[Fragment] = field(default_factory=list)
    offers: list[list[Fragment]] = field(default_factory=list)
    """The groups of fragments that may be picked. They may overlap."""
    style: Literal["prose", "lines", "records"] = "prose"
    is_essential: bool = False
    """Whether it goes before soft tokens."""
    is_unread: bool = False
    """Whether it is of a result that the model has yet to answer."""

    def write(self, kept: Collection[Fragment]) -> str:
        """Return the heading with the kept fragments, and marks for what is left out."""
        if not any(fragment in kept for fragment in self.body):
            return self.heading.text
        is_whole = all(fragment in kept or fragment.quotes for fragment in self.body)
        if self.style == "prose":
            text = self.heading.text + self.excerpt(kept).strip()
            names_its_message = self.section in (Section.STEPS, Section.SUBAGENTS)
            return text if is_whole or names_its_message else f"{text} (all in #{self.position})"

        heading = self.heading.text + self.caveat
        text = self.excerpt(kept)
        if is_whole and self.heading.needs and not _BREAKS_A_SPAN.search(text):
            return f"{heading} -> `{text}`"
        # The fence is longer than any inside it, so that a result cannot close it.
        fence = "`" * max((len(run) + 1 for run in _BACKTICKS.findall(text)), default=3)
        remark = " (in part)" if self.style == "records" and not is_whole else ""
        return f"{heading}{remark}\n{fence}\n{text}\n{fence}"

    def excerpt(self, kept: Collection[Fragment]) -> str:
        """Return the kept fragments without the heading."""
        return "".join(self._pieces(kept)).strip("\n")

    def _pieces(self, kept: Collection[Fragment]) -> Iterator[str]:
        is_in_gap = False
        for is_shown, run in self._runs(kept):
            if not is_shown:
                is_in_gap = True
                continue
            if run[0].quotes:
                yield f"\n{_MENTIONS}{run[0].text}"
                yield from (mention.joiner + mention.text for mention in run[1:])
            else:
                if is_in_gap or (run[0] is self.body[0] and (run[0].line_number or 1) > 1):
                    yield self._gap_before(run)
                yield from (fragment.joiner + fragment.text for fragment in run)
            is_in_gap = False
        if is_in_gap and self.style != "records":
            yield f"\n{GAP}" if self.style == "lines" else GAP

    def _runs(self, kept: Collection[Fragment]) -> Iterator[tuple[bool, list[Fragment]]]:
        """Divide the body into text that is shown, gaps, and the mentions that end each text."""
        text = [fragment for fragment in self.body if not fragment.quotes]
        shown = {fragment for fragment in text if fragment in kept}
        runs = [list(run) for _, run in groupby(text, shown.__contains__)]
        for run in runs[1:-1]:
            if len(run) <= _MOST_LINES_BRIDGED and all(each.is_slight for each in run):
                shown.update(run)
        shown.update(each for each in self.body if each in kept and each.quotes not in shown)

        body = (each for each in self.body if each in shown or not each.quotes)
        for (is_shown, _), group in groupby(body, lambda each: (each in shown, not each.quotes)):
            yield is_shown, list(group)

    def _gap_before(self, run: list[Fragment]) -> str:
        if self.style == "prose":
            return f"{GAP} "
        # A number costs as much as a short line, so only a passage gets one.
        if run[0].line_number and len(run) >= FEWEST_LINES_IN_A_PASSAGE:
            return f"\n[... line {run[0].line_number}:]"
        # Records say that they are incomplete once, in the heading.
        return "" if run[0].is_field else f"\n{GAP}"


def fading(age: float, half_life: float) -> float:
    """Return 1 at age 0, a half at `half_life`, and never 0. Needs fall off with a long tail."""
    return 1 / (1 + age / half_life)


def sentences(text: str) -> Iterator[str]:
    """Cut a text into sentences and lines which, joined, give the text again."""
    start = 0
    for end in _SENTENCE_END.finditer(text):
        yield from short_pieces(text[start : end.end()])
        start = end.end()
    if start < len(text):
        yield from short_pieces(text[start:])


def short_pieces(text: str) -> Iterator[str]:
    """Cut a long text, after a space or a comma where it has one, so that no value is split."""
    start = 0
    while len(text) - start > _LONGEST_FRAGMENT:
        limit = start + _LONGEST_FRAGMENT
        breaks = [each.end() for each in _BREAK.finditer(text[start : limit + 4])]
        end = start + max((each for each in breaks if each <= _LONGEST_FRAGMENT), default=0)
        if end == start:
            end = _end_of_long_word(text, start)
        if end == len(text):
            break
        yield text[start:end]
        start = end
    yield text[start:]


def _end_of_long_word(text: str, start: int) -> int:
    """An address stays whole, since a part of it would look like another address."""
    word = text[start : start + _LONGEST_VALUE].partition(" ")[0]
    is_address = len(word) < _LONGEST_VALUE and _URL.search(word)
    return start + (len(word) if is_address else _LONGEST_FRAGMENT)


def prose(text: str, weight: float, half_length: int) -> list[Fragment]:
    """Cut a text into sentences, whose weight has halved `half_length` characters from its start.

    One long text then cannot crowd out all the others. The end counts nearly as the start does,
    since a request often follows a long paste.
    """
    fragments = []
    offset = 0
    for sentence in sentences(text):
        from_end = len(text) - offset - len(sentence)
        depth = min(offset, 2 * from_end + 1)
        fragments.append(Fragment(sentence, weight / (1 + (depth / half_length) ** 2), joiner=""))
        offset += len(sentence)
    return fragments


def singly(fragments: list[Fragment]) -> list[list[Fragment]]:
    return [[fragment] for fragment in fragments]


def paragraphs(fragments: list[Fragment]) -> list[list[Fragment]]:
    """Group sentences as they were written. One line of a list could be taken for another's."""
    groups: list[list[Fragment]] = []
    length = _LONGEST_PARAGRAPH
    for fragment in fragments:
        if length >= _LONGEST_PARAGRAPH:
            groups.append([])
            length = 0
        groups[-1].append(fragment)
        length += len(fragment.text)
        if fragment.text.count("\n") > 1:
            length = _LONGEST_PARAGRAPH
    return groups
