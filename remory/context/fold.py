"""How a history becomes a context, and how that context leads back to the history."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import BaseModel

from remory.context.repair import Placed, alternate, is_filler, repair_prefix, repair_tail
from remory.context.vllm import ChatForm
from remory.envelopes import SUMMARY_HEADING
from remory.hashing import hash_json
from remory.history.chain import hash_message
from remory.history.messages import RESULT_ROLES, Message, calls_of, flags_from_text, parse_arguments, text_of

_MARKER = re.compile(r"\[remory v([1-9][0-9]{0,8}) ([0-9a-f]{12})\]\s*\Z")


class Replacement(BaseModel, frozen=True):
    """A cleaned or shortened message that stands in for the one at `position`."""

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
    """What the user said in the folded part."""
    replacements: list[Replacement]
    ledger: str | None = None
    inherited: str = ""
    """Another tool's summary that the history opened with. It heads `summary`, and is never summarised away."""
    alternates: bool = False
    """Whether the actor's template demands user and assistant in strict turns."""
    chat_form: ChatForm | None = None
    """None in versions from before it was recorded."""

    @property
    def written_summary(self) -> str:
        return self.summary.removeprefix(self.inherited)

    @property
    def notes(self) -> list[Message]:
        text = "\n\n".join(filter(None, [self.instructions, self.ledger]))
        return [{"role": "user", "content": text}] if text else []

    def prefix(self, history: Sequence[Message]) -> list[Message]:
        return [each.message for each in self._placed_prefix(history)]

    def continuation(self, history: Sequence[Message]) -> list[Message]:
        return self.repaired(self.notes + self._kept(history, self.end, len(history)))

    def repaired(self, after_summary: Sequence[Message]) -> list[Message]:
        return [each.message for each in repair_tail(after_summary, alternates=self.alternates)]

    def context(self, history: Sequence[Message], marker: Marker) -> list[Message]:
        prefix = self.prefix(history)
        summary = [Placed({"role": "user", "content": f"{SUMMARY_HEADING}{self.summary}\n\n{marker}"})]
        if self.alternates and prefix:
            summary = alternate(summary, prefix[-1]["role"])
        return [*prefix, *(each.message for each in summary), *self.continuation(history)]

    def unfold(self, context: Sequence[Message], summary_at: int, archive: Sequence[Message]) -> list[Message]:
        """The raw history behind `context`. Whatever the agent added or edited since is kept."""
        before, after = context[:summary_at], [each for each in context[summary_at + 1 :] if not is_filler(each)]
        if after and [text_of(after[0])] == [text_of(each) for each in self.notes]:
            del after[0]
        tail = repair_tail(self._kept(archive, self.end, len(archive)), alternates=False)
        return [
            *_restored(before, self._placed_prefix(archive), archive[: self.start]),
            *archive[self.start : self.end],
            *_restored(after, tail, archive[self.end :]),
        ]

    def _placed_prefix(self, history: Sequence[Message]) -> list[Placed]:
        return repair_prefix(self._kept(history, 0, self.start), alternates=self.alternates)

    def _kept(self, history: Sequence[Message], start: int, stop: int) -> list[Message]:
        kept = list(history[start:stop])
        for each in self.replacements:
            if start <= each.position < stop and hash_message(history[each.position]) == each.original_sha256:
                kept[each.position - start] = each.message
        return kept


def find_markers(messages: Sequence[Message]) -> list[tuple[int, Marker]]:
    """Our summary follows the prefix directly, so a marker quoted later on is just text."""
    return [
        (at, Marker(int(found[1]), found[2]))
        for at in _opening_user_turns(messages)
        if (text := text_of(messages[at])).startswith(SUMMARY_HEADING) and (found := _MARKER.search(text))
    ]


def split_context(context: Sequence[Message], marker: Marker) -> tuple[list[Message], int] | None:
    """The prefix and the index of the summary, if this is a context with that marker."""
    at = next((at for at, found in find_markers(context) if found == marker), None)
    if at is None:
        return None
    return list(context[: at - 1 if at and is_filler(context[at - 1]) else at]), at


def summary_text(message: Message) -> str:
    """A summary message without our heading and marker, should it be from another session."""
    return _MARKER.sub("", text_of(message).removeprefix(SUMMARY_HEADING)).strip()


def _opening_user_turns(messages: Sequence[Message]) -> Iterator[int]:
    """The first two, and any more that come before the assistant answers."""
    count, was_answered = 0, False
    for at, message in enumerate(messages):
        if is_filler(message):
            continue
        was_answered |= count > 0 and message["role"] == "assistant"
        if was_answered and count >= 2:
            return
        if message["role"] == "user":
            count += 1
            yield at


def _restored(given: Sequence[Message], handed_out: Sequence[Placed], originals: Sequence[Message]) -> list[Message]:
    """`given`, with the original of each message that we handed out."""
    unclaimed: dict[str, deque[tuple[int, ...]]] = defaultdict(deque)
    for each in handed_out:
        unclaimed[message_gist(each.message)].append(each.sources)
    traced = [
        Placed(message, queue.popleft() if (queue := unclaimed[message_gist(message)]) else ())
        for message in given
        if not is_filler(message)
    ]
    last_ours = max((index for index, each in enumerate(traced) if each.sources), default=0)
    is_whole = not any(sources for queue in unclaimed.values() for sources in queue)
    # Repair moves a new result up to its call. Anything else among our messages is the agent's edit.
    if is_whole and all(each.sources or each.message["role"] in RESULT_ROLES for each in traced[:last_ours]):
        return [*originals, *(flags_from_text(each.message) for each in traced if not each.sources)]
    return [
        message
        for each in traced
        for message in [originals[at] for at in each.sources] or [flags_from_text(each.message)]
    ]


def message_gist(message: Message) -> str:
    """Frameworks add and drop other fields as they pass a message along."""
    calls = [(call.id, call.name, parse_arguments(call.arguments)) for call in calls_of(message)]
    return ascii((message["role"], text_of(message), message.get("tool_call_id"), calls))
