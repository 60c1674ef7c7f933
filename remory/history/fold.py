"""How a history becomes a context, and how that context leads back to the history."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

from pydantic import BaseModel

from remory.hashing import hash_json
from remory.history.chain import hash_message
from remory.history.messages import Message, text_of
from remory.layout import SUMMARY_HEADING

_MARKER = re.compile(r"\[remory v([1-9][0-9]{0,8}) ([0-9a-f]{12})\]\s*\Z")


class Replacement(BaseModel, frozen=True):
    """A shortened message that stands in for the one at `position`."""

    position: int
    original_sha256: str
    message: Message


class Marker(NamedTuple):
    """Ends the summary message. Its tag binds it to one version of one session."""

    version: int
    tag: str

    @classmethod
    def of(cls, tenant: str, session: str, version: int, chain: str) -> "Marker":
        return cls(version, hash_json([tenant, session, version, chain])[:12])

    def __str__(self) -> str:
        return f"[remory v{self.version} {self.tag}]"


class Fold(BaseModel, frozen=True):
    """Messages from `start` up to `end` give way to a summary."""

    start: int
    end: int
    summary: str
    instructions: str | None
    """The message that repeats what the user said in the folded part."""
    replacements: list[Replacement]

    def prefix(self, history: Sequence[Message]) -> list[Message]:
        return self._kept(history, 0, self.start)

    def continuation(self, history: Sequence[Message]) -> list[Message]:
        notes = [{"role": "user", "content": self.instructions}] if self.instructions else []
        return notes + self._kept(history, self.end, len(history))

    def context(self, history: Sequence[Message], marker: Marker) -> list[Message]:
        summary = {"role": "user", "content": f"{SUMMARY_HEADING}{self.summary}\n\n{marker}"}
        return [*self.prefix(history), summary, *self.continuation(history)]

    def unfold(self, context: Sequence[Message], summary_at: int, archive: Sequence[Message]) -> list[Message]:
        """The raw history behind `context`. Whatever the agent added or edited since is kept."""
        tail = list(context[summary_at + 1 :])
        if tail and self.instructions and text_of(tail[0]) == self.instructions:
            del tail[0]
        history = [*context[:summary_at], *archive[self.start : self.end], *tail]
        for each in self.replacements:
            at = each.position if each.position < self.start else each.position + summary_at - self.start
            if at < len(history) and hash_message(history[at]) == hash_message(each.message):
                history[at] = archive[each.position]
        return history

    def _kept(self, history: Sequence[Message], start: int, stop: int) -> list[Message]:
        kept = list(history[start:stop])
        for each in self.replacements:
            if start <= each.position < stop and hash_message(history[each.position]) == each.original_sha256:
                kept[each.position - start] = each.message
        return kept


def find_markers(messages: Sequence[Message]) -> list[tuple[int, Marker]]:
    """Only the first two user turns can be our summary, so a marker quoted later on is just text."""
    user_turns = ((at, text_of(message)) for at, message in enumerate(messages) if message["role"] == "user")
    return [
        (at, Marker(int(found[1]), found[2]))
        for at, text in islice(user_turns, 2)
        if text.startswith(SUMMARY_HEADING) and (found := _MARKER.search(text))
    ]
