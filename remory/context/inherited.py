"""The text of a summary that a history came with, which may be another session's context.

That session's positions are of another archive, and would point at the wrong messages here.
"""

import re
from collections.abc import Iterator, Sequence

from remory.context.fold import without_marker
from remory.context.notes.note import CLOSING_WORDS, Section
from remory.envelopes import SUMMARY_HEADING
from remory.history.messages import Message, text_of
from remory.history.turns import is_our_notes

_FROM_ANOTHER_SESSION = "Notes from an earlier session:"
_POINTER_TO_NOTES = re.compile(r"The notes below quote the raw history before message #\d+\.")
_POINTER_IN_HEADING = " (#n is a message of the raw history)"
_IN_AN_ENTRY = r"(?<=\S) \(#\d+\)$|, from message #\d+ on(?=:$)"
# Where each section has a position. A number elsewhere is somebody's own, such as a ticket's.
_POSITIONS = {
    Section.USER: r" \(all in #\d+\)$|; see the raw history up to message \d+(?=\]$)",
    Section.NOTICES: r"(?<=^- )\(#\d+\) |(?<=^- \()#\d+, | \(all in #\d+\)$",
    Section.STEPS: r"^#\d+ | #\d+(?=\] is in the raw history$)",
    Section.SUBAGENTS: _IN_AN_ENTRY,
    Section.LEDGER: _IN_AN_ENTRY,
    Section.PLAN: r" \(all in #\d+\)$",
}
_SECTIONS = {section.value: section for section in _POSITIONS}
_ENDING = f"\n\n{Section.END.value}\n{CLOSING_WORDS}"


def summary_text(history: Sequence[Message], at: int) -> str:
    text = text_of(history[at])
    if is_our_notes(history, at):
        notes = text.rstrip().removesuffix(_ENDING)
        return "\n".join([_FROM_ANOTHER_SESSION, *_without_positions(notes)])
    return _POINTER_TO_NOTES.sub("", without_marker(text.removeprefix(SUMMARY_HEADING))).strip()


def _without_positions(notes: str) -> Iterator[str]:
    section = Section.USER
    fence = ""
    for line in notes.split("\n"):
        if fence:
            fence = "" if line == fence else fence
        elif section is Section.STEPS and re.fullmatch("`{3,}", line):
            fence = line
        elif line in _SECTIONS or line.endswith(f"{_POINTER_IN_HEADING}:"):
            # An earlier release had another heading for the ledger.
            section = _SECTIONS.get(line, Section.LEDGER)
            line = line.replace(_POINTER_IN_HEADING, "")
        else:
            line = re.sub(_POSITIONS[section], "", line)
        yield line
