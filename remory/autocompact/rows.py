"""Soft tokens as a model server takes them, encoded once and shared by all who send them.

At the released model's size they take 56 MB. So a prompt holds only a placeholder, and the rows
join it as it is sent.
"""

import base64
import secrets

from remory.caching import SharedCache
from remory.context.vllm import as_torch_file
from remory.store.version import StoredVersion

PLACEHOLDER = f"rows-{secrets.token_hex(16)}"
"""It never leaves the process, so no user's text can hold it."""


class EncodedRows:
    def __init__(self, cache_bytes: int) -> None:
        self._by_session: SharedCache[tuple[str, bytes]] = SharedCache(cache_bytes)

    def cached(self, version: StoredVersion) -> bytes | None:
        entry = self._by_session.get(version.session.prefix)
        return entry[1] if entry and entry[0] == version.manifest.soft_tokens.sha256 else None

    def load(self, version: StoredVersion) -> bytes:
        """Download and encode a version's rows. They take the place of the session's last ones."""
        encoded = base64.b64encode(as_torch_file(version.read_soft_tokens()))
        entry = (version.manifest.soft_tokens.sha256, encoded)
        self._by_session.put(version.session.prefix, entry, len(encoded))
        return encoded
