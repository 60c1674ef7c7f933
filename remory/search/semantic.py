"""A client's way to search by meaning: the query's vector from a worker, and the session's index from S3."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np

from remory.errors import ConfigError, UnavailableError
from remory.history.chain import hash_chain
from remory.jobs.control import request_index
from remory.jobs.queue import Queue
from remory.recall.settings import RecallSettings
from remory.search.archive import Archive
from remory.search.dense import DenseIndex, Meaning
from remory.search.indexing import joined
from remory.search.relay import Relay
from remory.search.stored import IndexSegment, StoredIndex
from remory.settings import ServiceSettings, load
from remory.store.session import Session

_REST_S = 30
_REPLY_MARGIN_S = 0.5
_QUERY_CHARACTERS = 2000
_NOT_INDEXED = "the session has not been indexed yet"


@dataclass(frozen=True)
class _Loaded:
    recipe: str
    chain: list[str]
    segments: dict[str, IndexSegment]
    index: DenseIndex | None

    @property
    def is_whole(self) -> bool:
        return any(segment.end == len(self.chain) - 1 for segment in self.segments.values())


class Meanings:
    """An index is kept for as long as the client keeps its archive."""

    def __init__(self, services: ServiceSettings) -> None:
        self._services, self._deadline_s = services, load(RecallSettings).search_deadline_s
        self._loaded: WeakKeyDictionary[Archive, _Loaded] = WeakKeyDictionary()
        self._fault, self._resting_until = "", 0.0

    def find(self, session: Session, archive: Archive, query: str, *, insist: bool = False) -> Meaning:
        """Raises `UnavailableError` or `ConfigError`. After a fault it does so at once for a while, unless told to."""
        if not insist and time.monotonic() < self._resting_until:
            raise UnavailableError(self._fault)
        with self._resting_after_faults():
            is_served = Relay(self._queue.redis).is_served()
        if not is_served:
            raise UnavailableError("no worker is serving an embedder")
        loaded = self._loaded.get(archive)
        if loaded is None and not StoredIndex.any_in(session):
            self._request_index(session)
            raise UnavailableError(_NOT_INDEXED)
        with self._resting_after_faults():
            reply = Relay(self._queue.redis).ask(query[:_QUERY_CHARACTERS], self._deadline_s)
        self._resting_until = 0
        if not (loaded and loaded.recipe == reply.recipe and loaded.is_whole):
            loaded = self._loaded[archive] = _load(StoredIndex(session, reply.recipe), archive, loaded)
            if not loaded.is_whole:
                self._request_index(session)
        if loaded.index is None:
            raise UnavailableError(_NOT_INDEXED)
        return Meaning(loaded.index, np.array(reply.vector, np.float32))

    def _request_index(self, session: Session) -> None:
        with self._resting_after_faults():
            request_index(self._queue, session)

    @contextmanager
    def _resting_after_faults(self) -> Iterator[None]:
        try:
            yield
        except (UnavailableError, ConfigError) as error:
            self._fault, self._resting_until = str(error), time.monotonic() + _REST_S
            raise

    @cached_property
    def _queue(self) -> Queue:
        """Its own connections, which wait no longer than a search may."""
        return Queue(self._services.model_copy(update={"redis_timeout_s": self._deadline_s + _REPLY_MARGIN_S}))


def _load(stored: StoredIndex, archive: Archive, earlier: _Loaded | None) -> _Loaded:
    chain = earlier.chain if earlier else hash_chain(archive.messages)
    segments = stored.read(chain, earlier.segments if earlier else None)
    is_unchanged = earlier and earlier.segments.keys() == segments.keys()
    return _Loaded(
        stored.recipe, chain, segments, earlier.index if earlier and is_unchanged else joined(segments.values())
    )
