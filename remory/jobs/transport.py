"""Celery's Redis transports, made to go on while Redis is at its `maxmemory`.

Only workers can free that memory, by finishing jobs. So they must still start, and be woken.
"""

import json
from contextlib import suppress
from typing import Any

from kombu.transport import redis as kombu_redis
from redis.exceptions import OutOfMemoryError

from remory.jobs.wakeup import CELERY_QUEUE

# Redis lets a script write whatever it likes once it has deleted something, as queue.lua explains.
_PUSH = "redis.call('DEL', 'remory:nothing') return redis.call('LPUSH', KEYS[1], ARGV[1])"


class _Channel(kombu_redis.Channel):
    def _queue_bind(self, *arguments: Any) -> None:
        # Our messages go straight to their queue, so they need no binding.
        with suppress(OutOfMemoryError):
            super()._queue_bind(*arguments)  # type: ignore[misc]

    def _subscribe(self) -> None:
        # A refused SUBSCRIBE ends the worker. Celery calls this again for as long as it has none.
        with suppress(OutOfMemoryError):
            with self.conn_or_acquire() as client:
                client.set("remory:room", "", px=1)
            super()._subscribe()  # type: ignore[misc]

    def _put(self, queue: str, message: dict[str, Any], **options: Any) -> None:
        try:
            super()._put(queue, message, **options)
        except OutOfMemoryError:
            if queue != CELERY_QUEUE:
                raise
            with self.conn_or_acquire() as client:
                client.eval(_PUSH, 1, queue, json.dumps(message))


class _SentinelChannel(_Channel, kombu_redis.SentinelChannel):
    pass


class Transport(kombu_redis.Transport):
    Channel = _Channel


class SentinelTransport(kombu_redis.SentinelTransport):
    Channel = _SentinelChannel
