"""An agent's history, and reading it without going over its beginning again on every call."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

from remory.caching import SharedCache
from remory.context.repair import repair_prefix
from remory.errors import InvalidInputError
from remory.hashing import hash_json
from remory.history.chain import hash_chain
from remory.history.checks import check_messages
from remory.history.limits import check_count
from remory.history.messages import Message, text_of
from remory.history.turns import split_system
from remory.store.records import Manifest, Span
from remory.store.version import StoredVersion

CACHE_BYTES = 64_000_000
_BYTES_PER_MESSAGE = 600
"""What a parsed message and its hash take beyond its text."""


@dataclass(frozen=True, kw_only=True)
class History:
    """An agent's raw history, and what the session has stored for it."""

    messages: list[Message]
    chain: list[str]
    memory: StoredVersion | None = None
    fitted: Manifest | None = None
    """A version that found nothing to fold in a beginning of this history, but did count it."""
    newest_version: int = 0
    own_system: list[Message] | None = None
    """The agent's system prompt, if `messages` have the session's stored one in its place. One that
    holds a clock or a memory block changes on every call, and no version would ever match it."""

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        return cls(messages=messages, chain=hash_chain(messages))

    def followed_by(self, messages: list[Message]) -> "History":
        chain = [*self.chain[:-1], *hash_chain(messages, self.chain[-1])]
        return History(messages=[*self.messages, *messages], chain=chain)

    def changed_to(self, messages: list[Message]) -> "History":
        """Like `of`, but hash only from the first message that is not one of this history's own."""
        pairs = enumerate(zip(self.messages, messages, strict=False))
        shorter = min(len(self.messages), len(messages))
        same = next((at for at, (ours, theirs) in pairs if ours is not theirs), shorter)
        beginning = History(messages=messages[:same], chain=self.chain[: same + 1])
        return beginning.followed_by(messages[same:])

    @property
    def span(self) -> Span:
        return Span(count=len(self.messages), chain=self.chain[-1])

    def with_stored_system(self, stored: list[Message]) -> Self:
        own, rest = split_system(self.messages)
        messages = [*stored, *rest]
        return replace(self, messages=messages, chain=hash_chain(messages), own_system=own)

    def with_own_system(self, messages: list[Message]) -> list[Message]:
        """Put the agent's system prompt back into this history, or into a context of it."""
        if self.own_system is None:
            return messages
        return [*self.own_system, *split_system(messages)[1]]

    def as_archive(self) -> tuple[list[Message], str]:
        """Return the agent's own history under the stored one's numbers, and a hash of it."""
        if self.own_system is None:
            return self.messages, self.chain[-1]
        stored, rest = split_system(self.messages)
        text = "\n\n".join(map(text_of, self.own_system))
        system = [{"role": "system", "content": "" if at else text} for at in range(len(stored))]
        return [*system, *rest], hash_json([self.chain[-1], text])

    def context(self) -> list[Message]:
        """Return the chat messages that the memory makes of this history."""
        assert self.memory is not None
        context = self.memory.context_of(self.messages)
        if self.own_system is None:
            return context
        # Repair merges several system messages into one, as it did with the stored ones.
        own = [each.message for each in repair_prefix(self.own_system, alternates=False)]
        return [*own, *split_system(context)[1]]

    def begins_with(self, span: Span) -> bool:
        return span.count < len(self.chain) and self.chain[span.count] == span.chain

    def can_use(self, manifest: Manifest) -> bool:
        """Tell whether that version folds a beginning of this history."""
        # After a rewind to where a fold ends, the version would hide the message to be answered.
        is_same_history = manifest.history.chain == self.chain[-1]
        leaves_a_tail = manifest.covers.count < len(self.messages) or is_same_history
        return manifest.fold is not None and self.begins_with(manifest.covers) and leaves_a_tail


def bytes_held_by(messages: list[Message]) -> int:
    return len(str(messages)) + _BYTES_PER_MESSAGE * len(messages)


class HistoryReader:
    """Checks and hashes histories. Of one that extends the last, it reads only what was added."""

    def __init__(self) -> None:
        self._last: SharedCache[tuple[History, int]] = SharedCache(CACHE_BYTES)

    def read(self, tenant: str, session: str, messages: Any) -> History:
        """Raises `InvalidInputError` as `check_messages` does. `session` may be empty."""
        if not isinstance(messages, list):
            return History.of(check_messages(messages))
        # Conversations that share a key only cost each other a full reading.
        key = (tenant, hash(session or str(messages[:2])))
        last, num_bytes = self._last.get(key) or (History.of([]), 0)
        history = _extended(last, messages)
        if history is None:
            history = History.of(check_messages(messages))
            if history.messages != messages:
                return history
            num_bytes = bytes_held_by(messages)
        else:
            num_bytes += bytes_held_by(messages[len(last.messages) :])
        self._last.put(key, (history, num_bytes), num_bytes)
        return history


def _extended(last: History, messages: list[Any]) -> History | None:
    """Only plain chat messages are read apart. In other formats, one may add to the one before."""
    count = len(last.messages)
    if not count or messages[:count] != last.messages:
        return None
    added = messages[count:]
    # The full reading names a faulty message by its right number.
    with suppress(InvalidInputError):
        check_count(len(messages))
        checked = check_messages(added) if added else []
        if checked == added:
            return last.followed_by(checked)
    return None
