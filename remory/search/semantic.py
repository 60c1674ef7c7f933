"""Search by meaning from an agent's process: a worker embeds the query, and the index comes from S3.

Agents have no Triton client and may not reach Triton, so queries are relayed through these Redis keys:

    remory:relay:served        exists while some worker offers to answer
    remory:relay:asks          the queries that wait
    remory:relay:reply:<id>    the answer to one
"""

import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from weakref import WeakKeyDictionary

import numpy as np
from pydantic import BaseModel
from redis import Redis

from remory.errors import ConfigError, UnavailableError
from remory.history.chain import hash_chain
from remory.jobs.connection import translated_errors
from remory.jobs.control import request_index
from remory.jobs.queue import Queue
from remory.search.archive import Archive
from remory.search.stored import IndexSegment, StoredIndex, join_segments
from remory.search.vectors import DenseIndex, EmbeddedQuery
from remory.settings import RecallSettings, ServiceSettings, load
from remory.store.session import Session

_SERVED, _ASKS = "remory:relay:served", "remory:relay:asks"
_KEPT_S = 5
_MOST_WAITING = 256


class Ask(BaseModel):
    id: str
    query: str
    deadline_s: float


class Reply(BaseModel):
    recipe: str = ""
    """Names the indexes that the vector can be compared with."""
    vector: list[float] = []
    error: str | None = None


class Relay:
    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def is_served(self) -> bool:
        with translated_errors():
            return bool(self._redis.exists(_SERVED))

    def ask(self, query: str, deadline_s: float) -> Reply:
        ask = Ask(id=secrets.token_hex(8), query=query, deadline_s=deadline_s)
        with translated_errors():
            self._push(_ASKS, ask)
            popped = self._redis.blpop([_reply_key(ask)], deadline_s)
        if popped is None:
            raise UnavailableError(f"no worker embedded the query within {deadline_s:g} s")
        if (reply := Reply.model_validate_json(popped[1])).error:
            raise UnavailableError(reply.error)
        return reply

    def next_ask(self, wait_s: float) -> Ask | None:
        with translated_errors():
            self._redis.set(_SERVED, "", ex=_KEPT_S)
            popped = self._redis.blpop([_ASKS], wait_s)
        return Ask.model_validate_json(popped[1]) if popped else None

    def answer(self, ask: Ask, reply: Reply) -> None:
        with translated_errors():
            self._push(_reply_key(ask), reply)
            if reply.error:
                # A worker that can still answer says so again within a moment.
                self._redis.delete(_SERVED)

    def _push(self, key: str, message: BaseModel) -> None:
        """The newest goes first, since whoever has waited longest has most likely given up."""
        with self._redis.pipeline() as pipeline:
            pipeline.lpush(key, message.model_dump_json())
            pipeline.ltrim(key, 0, _MOST_WAITING - 1)
            pipeline.expire(key, _KEPT_S)
            pipeline.execute()


def _reply_key(ask: Ask) -> str:
    return f"remory:relay:reply:{ask.id}"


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


class SemanticSearch:
    """An index is kept for as long as the client keeps its archive."""

    def __init__(self, services: ServiceSettings) -> None:
        self._services, self._deadline_s = services, load(RecallSettings).search_deadline_s
        self._loaded: WeakKeyDictionary[Archive, _Loaded] = WeakKeyDictionary()
        self._fault, self._resting_until = "", 0.0

    def find(self, session: Session, archive: Archive, query: str, *, insist: bool = False) -> EmbeddedQuery:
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
        return EmbeddedQuery(loaded.index, np.array(reply.vector, np.float32))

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
        stored.recipe, chain, segments, earlier.index if earlier and is_unchanged else join_segments(segments.values())
    )
