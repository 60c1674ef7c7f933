"""Finding the version that stands for a history, also after a rewind or an edit."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from remory.autocompact.lru import Lru
from remory.client.client import Client
from remory.client.memory import Memory, open_memory
from remory.errors import CorruptDataError
from remory.history.chain import hash_chain
from remory.history.messages import Message
from remory.store.records import Manifest, Span
from remory.store.session import Session

_VERSIONS_BACK = 16
_MANIFEST_CACHE_BYTES = 16_000_000
# As an array, and as base64.
_COPIES_OF_ROWS = 2.4


@dataclass(frozen=True, kw_only=True)
class History:
    """An agent's raw history, and what the session has for it."""

    messages: list[Message]
    chain: list[str]
    memory: Memory | None = None
    fitted: Manifest | None = None
    """Without a memory: a version that found nothing to fold in a beginning of this history, and so counted it."""
    newest_version: int = 0

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        return cls(messages=messages, chain=hash_chain(messages))

    @property
    def span(self) -> Span:
        return Span(count=len(self.messages), chain=self.chain[-1])

    def begins_with(self, span: Span) -> bool:
        return span.count < len(self.chain) and self.chain[span.count] == span.chain

    def suits(self, manifest: Manifest) -> bool:
        """After a rewind to where a fold ends, that version would hide the very message to be answered."""
        leaves_a_tail = manifest.covers.count < len(self.messages) or manifest.history == self.span
        return manifest.fold is not None and self.begins_with(manifest.covers) and leaves_a_tail


class Versions:
    """Versions never change, so only the newest one's number is asked of S3 each time."""

    def __init__(self, cache_bytes: int) -> None:
        self._memories: Lru[Memory] = Lru(cache_bytes)
        self._manifests: Lru[Manifest] = Lru(_MANIFEST_CACHE_BYTES)

    def find(self, client: Client, session: str, given: History) -> History:
        key = (client._settings.tenant, session)
        if (stored := Session.find(client._bucket, *key)) is None:
            self._memories.drop(key)
            return given
        raw, newest, fitted = stored.raw_history(given.messages), stored.versions.last_number(), None
        history = replace(given if raw is given.messages else History.of(raw), newest_version=newest)
        for number in range(newest, max(0, newest - _VERSIONS_BACK), -1):
            with suppress(CorruptDataError):
                if (manifest := self._manifest(stored, number)) is None:
                    break
                if history.suits(manifest) and (memory := self._memory(stored, manifest)):
                    return replace(history, memory=memory)
                if fitted is None and manifest.fold is None and history.begins_with(manifest.history):
                    fitted = manifest
        return replace(history, fitted=fitted)

    def recall(self, client: Client, session: str, given: History) -> History:
        """While S3 does not answer: the memory that this process used last."""
        memory = self._memories.get((client._settings.tenant, session))
        return replace(given, memory=memory) if memory and given.suits(memory._manifest) else given

    def _manifest(self, stored: Session, number: int) -> Manifest | None:
        key = stored.versions.key(number)
        if (manifest := self._manifests.get(key)) is None and (manifest := stored.versions.get(number)):
            self._manifests.put(key, manifest, len(manifest.to_bytes()))
        return manifest

    def _memory(self, stored: Session, manifest: Manifest) -> Memory | None:
        key = (stored.tenant, stored.id)
        memory = self._memories.get(key)
        if memory and (memory._session, memory.version) == (stored, manifest.version):
            return memory
        if memory := open_memory(stored, manifest):
            self._memories.put(key, memory, int(memory.soft_tokens.nbytes * _COPIES_OF_ROWS) + len(manifest.to_bytes()))
        return memory
