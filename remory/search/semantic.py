"""Search by meaning from an agent's process: a worker embeds the query, and S3 has the index."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from remory.errors import ConfigError, UnavailableError
from remory.history.chain import hash_chain
from remory.history.estimate import CountTokens, estimate_tokens
from remory.jobs.control import request_index
from remory.jobs.queue import Queue
from remory.search.archive import Archive, check_query
from remory.search.hits import Hit
from remory.search.ranking import DEFAULT_METHOD, NEEDS_MEANING, Method
from remory.search.relay import Relay
from remory.search.stored import IndexSegment, StoredIndex, join_segments
from remory.search.vectors import DenseIndex, EmbeddedQuery
from remory.settings import RecallSettings, ServiceSettings, load
from remory.store.session import Session

_PAUSE_AFTER_FAULT_S = 30
_REPLY_MARGIN_S = 0.5
_QUERY_CHARACTERS = 2000
_NOT_INDEXED = "the session has not been indexed yet"


class SearchResult(NamedTuple):
    hits: list[Hit]
    method: Method
    """The one that was used."""
    fallback_reason: str | None = None
    """Why only keywords were searched, where meaning was wanted too."""


@dataclass(frozen=True)
class _LoadedIndex:
    index_id: str
    chain: list[str]
    segments: dict[str, IndexSegment]
    index: DenseIndex | None

    @property
    def is_whole(self) -> bool:
        num_messages = len(self.chain) - 1
        return any(segment.end == num_messages for segment in self.segments.values())


class SemanticSearch:
    """Searches archives by meaning where it can. An index is kept for as long as its archive is."""

    def __init__(self, services: ServiceSettings) -> None:
        self._services = services
        self._deadline_s = load(RecallSettings).search_deadline_s
        self._loaded: WeakKeyDictionary[Archive, _LoadedIndex] = WeakKeyDictionary()
        self._last_fault = ""
        self._paused_until = 0.0

    def search(
        self,
        session: Session,
        archive: Archive,
        query: object,
        budget: int,
        method: Method | None = None,
        count: CountTokens = estimate_tokens,
    ) -> SearchResult:
        """Search by `method`. If none is named, fall back to keywords when no embedder answers."""
        text = check_query(query)
        wanted = method or DEFAULT_METHOD
        embedded = None
        if wanted in NEEDS_MEANING:
            try:
                embedded = self._embed(session, archive, text, insist=method is not None)
            except (UnavailableError, ConfigError) as error:
                if method:
                    raise type(error)(f"the method {method} cannot be used: {error}") from error
                return SearchResult(archive.search(text, budget, count=count), "bm25", str(error))
        return SearchResult(archive.search(text, budget, wanted, embedded, count), wanted)

    def _embed(self, session: Session, archive: Archive, query: str, insist: bool) -> EmbeddedQuery:
        """Return the query's vector with the session's index.

        For a while after a fault this raises at once, so that not every search waits for it.
        `insist` tries all the same.
        """
        if not insist and time.monotonic() < self._paused_until:
            raise UnavailableError(self._last_fault)
        with self._pausing_after_faults():
            relay = Relay(self._queue.redis)
            is_served = relay.is_served()
        if not is_served:
            raise UnavailableError("no worker is serving an embedder")
        loaded = self._loaded.get(archive)
        if loaded is None and not StoredIndex.any_in(session):
            self._request_index(session)
            raise UnavailableError(_NOT_INDEXED)

        with self._pausing_after_faults():
            reply = relay.ask(query[:_QUERY_CHARACTERS], self._deadline_s)
        self._paused_until = 0

        if loaded is None or loaded.index_id != reply.recipe or not loaded.is_whole:
            loaded = _load_index(StoredIndex(session, reply.recipe), archive, loaded)
            self._loaded[archive] = loaded
            if not loaded.is_whole:
                self._request_index(session)
        if loaded.index is None:
            raise UnavailableError(_NOT_INDEXED)
        return EmbeddedQuery(loaded.index, np.array(reply.vector, np.float32))

    def _request_index(self, session: Session) -> None:
        with self._pausing_after_faults():
            request_index(self._queue, session)

    @contextmanager
    def _pausing_after_faults(self) -> Iterator[None]:
        try:
            yield
        except (UnavailableError, ConfigError) as error:
            self._last_fault = str(error)
            self._paused_until = time.monotonic() + _PAUSE_AFTER_FAULT_S
            raise

    @cached_property
    def _queue(self) -> Queue:
        """A queue with connections of its own, which wait no longer than a search may."""
        timeout_s = self._deadline_s + _REPLY_MARGIN_S
        return Queue(self._services.model_copy(update={"redis_timeout_s": timeout_s}))


def _load_index(
    stored: StoredIndex, archive: Archive, earlier: _LoadedIndex | None
) -> _LoadedIndex:
    """Read the index, reusing what `earlier` has of it."""
    chain = earlier.chain if earlier else hash_chain(archive.messages)
    segments = stored.read(chain, earlier.segments if earlier else None)
    if earlier and earlier.segments.keys() == segments.keys():
        index = earlier.index
    else:
        index = join_segments(segments.values())
    return _LoadedIndex(stored.index_id, chain, segments, index)
