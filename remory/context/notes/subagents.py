"""Notes of what finished sub-agents did: their summaries, last replies and ledgers."""

import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from remory.context.notes.note import Fragment, Note, Section, fading, prose, singly
from remory.history.shorten import one_line
from remory.ledger.entries import Entry

_BEFORE_ANY_FOLD = -1
"""The notes' position. No tail can show a sub-agent's work, so they are always offered."""
_MUST_NOT_REPEAT = 150.0
_REPORT = 40.0
_OTHER_ENTRY = 8.0
_HALF_LENGTH = 1000
_LONGEST_NAME = 80


class SubagentWork(NamedTuple):
    """What a parent's context can say of one sub-agent. Its texts have no credentials."""

    name: str
    first_position: int
    summary: str
    last_reply: str
    ledger: list[Entry]


def subagent_notes(subagents: Sequence[SubagentWork]) -> Iterator[Note]:
    for age, work in zip(reversed(range(len(subagents))), subagents, strict=True):
        recency = fading(age, 8)
        name = json.dumps(one_line(work.name, _LONGEST_NAME), ensure_ascii=False)
        title = Fragment(
            f"Sub-agent {name}, from message #{work.first_position} on:", _REPORT * recency
        )
        yield _note(title)
        for label, text in (("summary", work.summary), ("last reply", work.last_reply)):
            if text.strip():
                # On one line, so that it cannot pass for another section of the notes.
                body = prose(" ".join(text.split()), _REPORT * recency, _HALF_LENGTH)
                yield _note(Fragment(f"- its {label}: ", body[0].weight, needs=title), body)
        for rank, entry in zip(reversed(range(len(work.ledger))), work.ledger, strict=True):
            matters = entry.is_open or entry.is_once_only or entry.status == "running"
            weight = (_MUST_NOT_REPEAT if matters else _OTHER_ENTRY) * fading(rank, 4) * recency
            yield _note(Fragment(f"- {entry}", weight, needs=title), is_essential=matters)


def _note(heading: Fragment, body: Sequence[Fragment] = (), is_essential: bool = False) -> Note:
    return Note(
        section=Section.SUBAGENTS,
        position=_BEFORE_ANY_FOLD,
        heading=heading,
        body=list(body),
        offers=singly(list(body)) or [[heading]],
        is_essential=is_essential,
    )
