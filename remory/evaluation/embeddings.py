"""Indexing a history in this process, as a worker would, but with the vectors cached on disk."""

import sqlite3
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from remory.engine.protocol import Embed
from remory.errors import ConfigError
from remory.hashing import hash_json
from remory.history.messages import Message
from remory.search.stored import further_segments, join_segments
from remory.search.vectors import DenseIndex, EmbeddedQuery
from remory.settings import DEFAULT_QUANTILE
from remory.tensors import Array


class CachedEmbedder:
    """Embeds each text once for all runs, by keeping its vector in an SQLite file."""

    def __init__(self, embed: Embed, cache: Path) -> None:
        self.embed = embed
        self._file = cache / "embeddings.sqlite"
        self._fingerprint = embed([""], "document").fingerprint

    def index(
        self, messages: Sequence[Message], quantile: float = DEFAULT_QUANTILE
    ) -> DenseIndex | None:
        return join_segments(further_segments(messages, [], self.documents, quantile))

    def embed_query(self, index: DenseIndex | None, query: str) -> EmbeddedQuery | None:
        """Return the query ready for searching `index`, or None if there is nothing to search."""
        if not index:
            return None
        return EmbeddedQuery(index, self.embed([query], "query").vectors[0])

    def documents(self, texts: Sequence[str]) -> Array:
        """Return a vector for each text, embedding only those that the cache lacks."""
        keys = [hash_json([self._fingerprint, text]) for text in texts]
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            # The first context closes the connection, and the second commits.
            with closing(sqlite3.connect(self._file, timeout=60)) as database, database:
                vectors = self._find_or_embed(database, dict(zip(keys, texts, strict=True)))
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(
                f"{self._file} cannot be used; remove it, or change REMORY_CACHE: {error}"
            ) from error
        return np.stack([np.frombuffer(vectors[key], np.float32) for key in keys])

    def _find_or_embed(
        self, database: sqlite3.Connection, texts_by_key: dict[str, str]
    ) -> dict[str, bytes]:
        database.execute("CREATE TABLE IF NOT EXISTS vectors (key TEXT PRIMARY KEY, vector BLOB)")
        found: dict[str, bytes] = {}
        for key in texts_by_key:
            found.update(database.execute("SELECT key, vector FROM vectors WHERE key = ?", [key]))
        missing = [key for key in texts_by_key if key not in found]
        if not missing:
            return found
        vectors = self.embed([texts_by_key[key] for key in missing], "document").vectors
        made = {key: vector.tobytes() for key, vector in zip(missing, vectors, strict=True)}
        database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", made.items())
        return found | made
