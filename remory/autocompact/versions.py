"""Finding the version that stands for a history, also after a rewind or an edit."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

from remory.autocompact.history import CACHE_BYTES, History, bytes_held_by
from remory.caching import SharedCache
from remory.errors import CorruptDataError
from remory.history.messages import Message
from remory.history.turns import split_system
from remory.store.records import Manifest
from remory.store.session import Session
from remory.store.version import StoredVersion
from remory.tenant import Tenant

_VERSIONS_BACK = 16
_RECORDS_BYTES = 32_000_000


class Versions:
    """Looks up versions. They never change, so S3 is asked only for the newest one's number."""

    def __init__(self) -> None:
        self._last_used: SharedCache[StoredVersion] = SharedCache(_RECORDS_BYTES)
        self._manifests: SharedCache[Manifest] = SharedCache(_RECORDS_BYTES)
        self._archives: SharedCache[History] = SharedCache(CACHE_BYTES)
        self._system_prompts: SharedCache[list[Message]] = SharedCache(_RECORDS_BYTES)

    def find(self, tenant: Tenant, session: str, given: History) -> History:
        """Return the raw history behind `given`, with the newest memory that it can use."""
        stored = tenant.session(session)
        if stored is None:
            self._last_used.drop((tenant.name, session))
            return given
        newest = stored.versions.last_number()
        history = replace(self._unfolded(stored, given), newest_version=newest)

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
        memory = self._last_used.get((tenant.name, session))
        if memory is None:
            return given
        system = self._system_prompts.get(memory.session.versions.key(memory.version))
        history = given if system is None else given.with_stored_system(system)
        return replace(history, memory=memory) if history.can_use(memory.manifest) else given

    def _unfolded(self, stored: Session, given: History) -> History:
        """Like `Session.raw_history`, with a version's history downloaded and hashed only once."""
        found = stored.version_behind(given.messages, partial(self._manifest, stored))
        if found is None:
            return given
        summary_at, manifest = found
        assert manifest.fold is not None
        key = stored.versions.key(manifest.version)
        archive = self._archives.get(key)
        if archive is None:
            archive = History.of(stored.read_history(manifest.history))
            self._archives.put(key, archive, bytes_held_by(archive.messages))
        return archive.changed_to(
            manifest.fold.unfold(given.messages, summary_at, archive.messages)
        )

    def _with_version(self, stored: Session, history: History) -> History:
        newest = history.newest_version
        fitted = None
        for number in range(newest, max(0, newest - _VERSIONS_BACK), -1):
            with suppress(CorruptDataError):
                manifest = self._manifest(stored, number)
                if manifest is None:
                    break
                if history.can_use(manifest):
                    return replace(history, memory=self._use(stored, manifest))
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

    def _use(self, stored: Session, manifest: Manifest) -> StoredVersion:
        key = (stored.tenant, stored.id)
        used = self._last_used.get(key)
        if used is None or (used.session, used.version) != (stored, manifest.version):
            used = StoredVersion(stored, manifest)
            self._last_used.put(key, used, len(manifest.to_bytes()))
        return used
