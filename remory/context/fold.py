"""How a history becomes a context, and how that context leads back to the history."""

import re
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pydantic import BaseModel, field_validator

from remory.context.repair import Placed, alternate, is_filler, repair_prefix, repair_tail
from remory.context.vllm import ChatForm
from remory.envelopes import SUMMARY_HEADING
from remory.hashing import hash_json
from remory.history.chain import hash_message
from remory.history.messages import (
    FLAGS,
    RESULT_ROLES,
    SIGNED_REASONING,
    Message,
    calls_of,
    flags_as_text,
    flags_from_text,
    parse_arguments,
    text_of,
)
from remory.history.signatures import signatures_from_fields, without_signatures

# A marker such as `[remory v3 0123456789ab]`, at the very end of a text.
_MARKER = re.compile(r"\[remory v(?P<version>[1-9][0-9]{0,8}) (?P<tag>[0-9a-f]{12})\]\s*\Z")


class Replacement(BaseModel, frozen=True):
    """A cleaned or shortened message that stands in for the one at `position`."""

    position: int
    original_sha256: str
    message: Message

    @field_validator("message")
    @classmethod
    def _unsigned(cls, message: Message) -> Message:
        # Older clients would send the annotation on to the model. The original has it anyway.
        return without_signatures(message)

    def in_place_of(self, original: Message) -> Message:
        """Return the message with the original's signed reasoning, which cannot be shortened.

        A replacement that leaves the reasoning out leaves its signature out too.
        """
        had_reasoning = bool(original.get("reasoning_content"))
        drops_reasoning = had_reasoning and not self.message.get("reasoning_content")
        if drops_reasoning or SIGNED_REASONING not in original:
            return self.message
        return self.message | {SIGNED_REASONING: original[SIGNED_REASONING]}


class Marker(NamedTuple):
    """The last line of the summary message. Its tag binds it to one version of one session."""

    version: int
    tag: str

    @classmethod
    def of(cls, tenant: str, session: str, version: int, chain: str) -> "Marker":
        return cls(version, hash_json([tenant, session, version, chain])[:12])

    def __str__(self) -> str:
        return f"[remory v{self.version} {self.tag}]"


class Fold(BaseModel, frozen=True):
    """The plan of a context: a summary replaces the messages from `start` up to `end`."""

    start: int
    end: int
    summary: str
    instructions: str | None
    """What the user said in the folded part."""
    replacements: list[Replacement]
    ledger: str | None = None
    """All of the notes that are not the user's words: the ledger, the plan and excerpts of earlier
    steps. They are stored under this name because older clients read it."""
    inherited: str = ""
    """Another tool's summary that the history opened with. It heads `summary`, and is never
    summarised away."""
    alternates: bool = False
    """Whether the actor's template demands user and assistant in strict turns."""
    chat_form: ChatForm | None = None
    """How to write the context for vLLM. It is None in versions from before it was recorded."""

    @property
    def written_summary(self) -> str:
        """The summary without its inherited part."""
        return self.summary.removeprefix(self.inherited)

    @property
    def verbatim_from(self) -> int:
        """Where the messages begin that the context shows unchanged, up to its end."""
        return max([self.end, *(each.position + 1 for each in self.replacements)])

    @property
    def notes(self) -> list[Message]:
        """The one message with the instructions and the ledger, or none if both are empty."""
        text = "\n\n".join(part for part in (self.instructions, self.ledger) if part)
        return [{"role": "user", "content": text}] if text else []

    def prefix(self, history: Sequence[Message]) -> list[Message]:
        """Return the messages before the summary."""
        return _messages_of(self._placed_prefix(history))

    def continuation(self, history: Sequence[Message]) -> list[Message]:
        """Return the messages after the summary: the notes, and all that is not folded."""
        return self.repaired(self.notes + self._kept(history, self.end, len(history)))

    def repaired(self, after_summary: Sequence[Message]) -> list[Message]:
        """Return the messages as a valid conversation that can follow the summary."""
        return _messages_of(repair_tail(after_summary, alternates=self.alternates))

    def context(self, history: Sequence[Message], marker: Marker) -> list[Message]:
        """Return the whole context: the prefix, the summary with its marker, and what follows."""
        prefix = self.prefix(history)
        summary = [Placed(self._summary_message(marker))]
        if self.alternates and prefix:
            summary = alternate(summary, prefix[-1]["role"])
        return [*prefix, *_messages_of(summary), *self.continuation(history)]

    def unrepaired(
        self, history: Sequence[Message], marker: Marker
    ) -> tuple[list[Message], list[Message], list[Message]]:
        """Return the prefix, the messages that we wrote, and the tail, with their annotations.

        This is for a caller that puts them back into the agent's own protocol.
        """
        written = [self._summary_message(marker), *self.notes]
        tail = self._kept(history, self.end, len(history))
        return self._kept(history, 0, self.start), written, tail

    def unfold(
        self, context: Sequence[Message], summary_at: int, archive: Sequence[Message]
    ) -> list[Message]:
        """Return the raw history behind `context`, keeping what the agent added or edited since.

        `archive` is the raw history that this fold was made from.
        """
        before = context[:summary_at]
        after = [message for message in context[summary_at + 1 :] if not is_filler(message)]
        notes = self.notes
        if after and notes and text_of(after[0]) == text_of(notes[0]):
            del after[0]
        tail = repair_tail(self._kept(archive, self.end, len(archive)), alternates=False)
        return [
            *_restore_originals(before, self._placed_prefix(archive), archive[: self.start]),
            *archive[self.start : self.end],
            *_restore_originals(after, tail, archive[self.end :]),
        ]

    def _summary_message(self, marker: Marker) -> Message:
        return {"role": "user", "content": f"{SUMMARY_HEADING}{self.summary}\n\n{marker}"}

    def _placed_prefix(self, history: Sequence[Message]) -> list[Placed]:
        return repair_prefix(self._kept(history, 0, self.start), alternates=self.alternates)

    def _kept(self, history: Sequence[Message], start: int, stop: int) -> list[Message]:
        """Return a slice of the history with its replacements, except of messages edited since."""
        kept = list(history[start:stop])
        for replacement in self.replacements:
            at = replacement.position
            if start <= at < stop and hash_message(history[at]) == replacement.original_sha256:
                kept[at - start] = replacement.in_place_of(history[at])
        return kept


def find_markers(messages: Sequence[Message]) -> list[tuple[int, Marker]]:
    """Return the index and the marker of each summary message that opens the conversation.

    Our summary follows the prefix directly, so a marker that is quoted later on is just text.
    """
    markers = []
    for at in _opening_user_turns(messages):
        text = text_of(messages[at])
        if not text.startswith(SUMMARY_HEADING):
            continue
        found = _MARKER.search(text)
        if found:
            markers.append((at, Marker(int(found["version"]), found["tag"])))
    return markers


def split_context(context: Sequence[Message], marker: Marker) -> tuple[list[Message], int] | None:
    """Return the prefix and the index of the summary, or None if the context lacks that marker."""
    for summary_at, found in find_markers(context):
        if found == marker:
            prefix = list(context[:summary_at])
            if prefix and is_filler(prefix[-1]):
                prefix.pop()
            return prefix, summary_at
    return None


def without_marker(text: str) -> str:
    return _MARKER.sub("", text)


def message_gist(message: Message) -> str:
    """Return a key by which to recognise a message: its role, its text, its calls and call id.

    Frameworks add and drop other fields as they pass a message along.
    """
    calls = [(call.id, call.name, parse_arguments(call.arguments)) for call in calls_of(message)]
    return ascii((message["role"], text_of(message), message.get("tool_call_id"), calls))


def _messages_of(placed: Sequence[Placed]) -> list[Message]:
    return [each.message for each in placed]


def _opening_user_turns(messages: Sequence[Message]) -> Iterator[int]:
    """Yield the indices of the first two user turns, and any more before the assistant answers."""
    num_user_turns = 0
    was_answered = False
    for at, message in enumerate(messages):
        if is_filler(message):
            continue
        if num_user_turns > 0 and message["role"] == "assistant":
            was_answered = True
        if was_answered and num_user_turns >= 2:
            return
        if message["role"] == "user":
            num_user_turns += 1
            yield at


def _restore_originals(
    given: Sequence[Message], handed_out: Sequence[Placed], originals: Sequence[Message]
) -> list[Message]:
    """Return `given`, with the originals in place of each message that we handed out."""
    unclaimed: dict[str, deque[tuple[int, ...]]] = defaultdict(deque)
    for each in handed_out:
        unclaimed[message_gist(each.message)].append(each.sources)

    # A message with no sources is one that the agent added or edited.
    traced = []
    for message in given:
        if not is_filler(message):
            # In an agent's own protocol a failure stays a flag, where repair writes it as text.
            candidates = (
                unclaimed[message_gist(message)] or unclaimed[message_gist(flags_as_text(message))]
            )
            traced.append(Placed(message, candidates.popleft() if candidates else ()))

    originals = _with_corrected_flags(originals, traced)
    all_came_back = not any(sources for left in unclaimed.values() for sources in left)
    last_ours = max((index for index, each in enumerate(traced) if each.sources), default=0)
    # Repair moves a new result up to its call. Anything else among our messages is an edit.
    is_unedited = all_came_back and all(
        each.sources or each.message["role"] in RESULT_ROLES for each in traced[:last_ours]
    )
    if is_unedited:
        added = [_as_submitted(each.message) for each in traced if not each.sources]
        return [*originals, *added]

    restored = []
    for each in traced:
        if each.sources:
            restored += [originals[at] for at in each.sources]
        else:
            restored.append(_as_submitted(each.message))
    return restored


def _with_corrected_flags(originals: Sequence[Message], traced: Sequence[Placed]) -> list[Message]:
    """We hand out no flags, so any on a message that comes back is the agent's correction."""
    corrected = list(originals)
    for each in traced:
        flags = {name: each.message[name] for name in FLAGS if each.message.get(name) is not None}
        if flags and len(each.sources) == 1:
            corrected[each.sources[0]] = originals[each.sources[0]] | flags
    return corrected


def _as_submitted(message: Message) -> Message:
    """Turn what repair wrote into a message back into the annotations that it came from."""
    return signatures_from_fields(flags_from_text(message))
