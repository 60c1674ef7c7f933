"""Finding the version that stands for a history, also after a rewind or an edit."""

from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Self

from remory.caching import SharedCache
from remory.context.repair import repair_prefix
from remory.errors import CorruptDataError
from remory.hashing import hash_json
from remory.history.chain import hash_chain
from remory.history.messages import Message, text_of
from remory.history.turns import split_system
from remory.store.memory import StoredMemory
from remory.store.records import Manifest, Span
from remory.store.session import Session
from remory.tenant import Tenant

_VERSIONS_BACK = 16
_MANIFEST_CACHE_BYTES = 16_000_000
# A cached memory holds its rows as an array, and again as base64.
_COPIES_OF_ROWS = 2.4


@dataclass(frozen=True, kw_only=True)
class History:
    """An agent's raw history, and what the session has stored for it."""

    messages: list[Message]
    chain: list[str]
    memory: StoredMemory | None = None
    fitted: Manifest | None = None
    """A version that found nothing to fold in a beginning of this history, but did count it."""
    newest_version: int = 0
    own_system: list[Message] | None = None
    """The agent's system prompt, if `messages` have the session's stored one in its place. One that
    holds a clock or a memory block changes on every call, and no version would ever match it."""

    @classmethod
    def of(cls, messages: list[Message]) -> Self:
        return cls(messages=messages, chain=hash_chain(messages))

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


class Versions:
    """Looks up versions. They never change, so S3 is asked only for the newest one's number."""

    def __init__(self, cache_bytes: int) -> None:
        self._memories: SharedCache[StoredMemory] = SharedCache(cache_bytes)
        self._manifests: SharedCache[Manifest] = SharedCache(_MANIFEST_CACHE_BYTES)
        self._system_prompts: SharedCache[list[Message]] = SharedCache(_MANIFEST_CACHE_BYTES)

    def find(self, tenant: Tenant, session: str, given: History) -> History:
        """Return the raw history behind `given`, with the newest memory that it can use."""
        stored = tenant.session(session)
        if stored is None:
            self._memories.drop((tenant.name, session))
            return given
        raw = stored.raw_history(given.messages)
        history = given if raw is given.messages else History.of(raw)
        newest = stored.versions.last_number()
        history = replace(history, newest_version=newest)

        with suppress(CorruptDataError):
            manifest = self._manifest(stored, newest)
            if manifest and not history.begins_with(manifest.covers):
                adopted = history.with_stored_system(self._system_prompt(stored, manifest))
                if adopted.chain != history.chain:
                    adopted = self._with_version(stored, adopted)
                if adopted.memory or adopted.fitted:
                    return adopted
        return self._with_version(stored, history)

    def last_used(self, tenant: Tenant, session: str, given: History) -> History:
        """Like `find` for when S3 does not answer: offer the memory that this process used last."""
        memory = self._memories.get((tenant.name, session))
        if memory is None:
            return given
        system = self._system_prompts.get(memory.session.versions.key(memory.version))
        history = given if system is None else given.with_stored_system(system)
        return replace(history, memory=memory) if history.can_use(memory.manifest) else given

    def _with_version(self, stored: Session, history: History) -> History:
        newest = history.newest_version
        fitted = None
        for number in range(newest, max(0, newest - _VERSIONS_BACK), -1):
            with suppress(CorruptDataError):
                manifest = self._manifest(stored, number)
                if manifest is None:
                    break
                memory = self._memory(stored, manifest) if history.can_use(manifest) else None
                if memory is not None:
                    return replace(history, memory=memory)
                if (
                    fitted is None
                    and manifest.fold is None
                    and history.begins_with(manifest.history)
                ):
                    fitted = manifest
        return replace(history, fitted=fitted)

    def _system_prompt(self, stored: Session, manifest: Manifest) -> list[Message]:
        key = stored.versions.key(manifest.version)
        system = self._system_prompts.get(key)
        if system is None:
            system, _ = split_system(stored.read_history(manifest.history))
            self._system_prompts.put(key, system, len(str(system)))
        return system

    def _manifest(self, stored: Session, number: int) -> Manifest | None:
        key = stored.versions.key(number)
        manifest = self._manifests.get(key)
        if manifest is None:
            manifest = stored.versions.get(number)
            if manifest is not None:
                self._manifests.put(key, manifest, len(manifest.to_bytes()))
        return manifest

    def _memory(self, stored: Session, manifest: Manifest) -> StoredMemory | None:
        key = (stored.tenant, stored.id)
        cached = self._memories.get(key)
        if cached is not None and (cached.session, cached.version) == (stored, manifest.version):
            return cached
        memory = StoredMemory.open(stored, manifest)
        if memory is not None:
            num_bytes = int(memory.soft_tokens.nbytes * _COPIES_OF_ROWS) + len(manifest.to_bytes())
            self._memories.put(key, memory, num_bytes)
        return memory
