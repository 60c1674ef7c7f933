"""Indexing a history in this process, as a worker would, with each text embedded once for all runs."""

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
    def __init__(self, embed: Embed, cache: Path) -> None:
        self.embed, self._file = embed, cache / "embeddings.sqlite"
        self._fingerprint = embed([""], "document").fingerprint

    def index(self, messages: Sequence[Message], quantile: float = DEFAULT_QUANTILE) -> DenseIndex | None:
        return join_segments(further_segments(messages, [], self.documents, quantile))

    def meaning(self, index: DenseIndex | None, query: str) -> EmbeddedQuery | None:
        return EmbeddedQuery(index, self.embed([query], "query").vectors[0]) if index else None

    def documents(self, texts: Sequence[str]) -> Array:
        keys = {hash_json([self._fingerprint, text]): text for text in texts}
        try:
            self._file.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._file, timeout=60)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS vectors (key TEXT PRIMARY KEY, vector BLOB)")
                query = "SELECT key, vector FROM vectors WHERE key = ?"
                known = dict(row for key in keys for row in database.execute(query, [key]))
                if missing := [key for key in keys if key not in known]:
                    vectors = self.embed([keys[key] for key in missing], "document").vectors
                    known |= (made := {key: row.tobytes() for key, row in zip(missing, vectors, strict=True)})
                    database.executemany("INSERT OR IGNORE INTO vectors VALUES (?, ?)", made.items())
        except (OSError, sqlite3.Error) as error:
            raise ConfigError(f"{self._file} cannot be used; remove it, or change REMORY_CACHE: {error}") from error
        return np.stack([np.frombuffer(known[hash_json([self._fingerprint, text])], np.float32) for text in texts])
