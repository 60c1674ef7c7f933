"""Embedding a query by way of a worker, since agents have no Triton client and may not reach it.

Queries and their answers pass through these Redis keys:

    remory:relay:served        exists while some worker offers to answer
    remory:relay:asks          the queries that wait
    remory:relay:reply:<id>    the answer to one
"""

import secrets

from pydantic import BaseModel
from redis import Redis

from remory.errors import UnavailableError
from remory.jobs.connection import translated_errors

_SERVED_KEY = "remory:relay:served"
_ASKS_KEY = "remory:relay:asks"
_KEPT_S = 5
_MOST_WAITING = 256


class Ask(BaseModel):
    id: str
    query: str
    deadline_s: float


class Reply(BaseModel):
    recipe: str = ""
    """The id of the indexes that the vector can be compared with. The name is on the wire."""
    vector: list[float] = []
    error: str | None = None


class Relay:
    """Clients call `is_served` and `ask`. Workers call `next_ask` and `answer`."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis

    def is_served(self) -> bool:
        with translated_errors():
            return bool(self._redis.exists(_SERVED_KEY))

    def ask(self, query: str, deadline_s: float) -> Reply:
        ask = Ask(id=secrets.token_hex(8), query=query, deadline_s=deadline_s)
        with translated_errors():
            self._push(_ASKS_KEY, ask)
            popped = self._redis.blpop([_reply_key(ask)], deadline_s)
        if popped is None:
            raise UnavailableError(f"no worker embedded the query within {deadline_s:g} s")
        reply = Reply.model_validate_json(popped[1])
        if reply.error:
            raise UnavailableError(reply.error)
        return reply

    def next_ask(self, wait_s: float) -> Ask | None:
        """Offer to answer, and wait for a query."""
        with translated_errors():
            self._redis.set(_SERVED_KEY, "", ex=_KEPT_S)
            popped = self._redis.blpop([_ASKS_KEY], wait_s)
        return Ask.model_validate_json(popped[1]) if popped else None

    def answer(self, ask: Ask, reply: Reply) -> None:
        with translated_errors():
            self._push(_reply_key(ask), reply)
            if reply.error:
                # A worker that can still answer offers again within a moment.
                self._redis.delete(_SERVED_KEY)

    def _push(self, key: str, message: BaseModel) -> None:
        # The newest goes first, since whoever has waited longest has most likely given up.
        with self._redis.pipeline() as pipeline:
            pipeline.lpush(key, message.model_dump_json())
            pipeline.ltrim(key, 0, _MOST_WAITING - 1)
            pipeline.expire(key, _KEPT_S)
            pipeline.execute()


def _reply_key(ask: Ask) -> str:
    return f"remory:relay:reply:{ask.id}"
