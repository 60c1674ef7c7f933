"""Waking those who wait for a job, over one Redis connection for all of a client's waiters."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from redis import Redis, RedisError
from redis.client import PubSub

_TICK_S = 0.05
_RECONNECT_S = 1

Wake = Callable[[str | None], None]


class Listener:
    """Listens to Redis's channels, in a thread that runs only while someone waits."""

    def __init__(self, redis: Redis) -> None:
        self._redis = redis
        self._lock = threading.Lock()
        self._waiters: dict[str, list[Wake]] = {}
        self._thread: threading.Thread | None = None
        self.is_connected = False

    @contextmanager
    def watching(self, channel: str, wake: Wake) -> Iterator[None]:
        """Call `wake` with each message on the channel, for the length of the block.

        It also gets None once the subscription holds, since a message may have come just before.
        """
        with self._lock:
            self._waiters.setdefault(channel, []).append(wake)
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(
                    target=self._run, name="remory-listener", daemon=True
                )
                self._thread.start()
        try:
            yield
        finally:
            with self._lock:
                self._waiters[channel].remove(wake)
                if not self._waiters[channel]:
                    del self._waiters[channel]

    def _run(self) -> None:
        while True:
            try:
                with closing(self._redis.pubsub()) as subscriptions:
                    self._listen(subscriptions)
            except (RedisError, OSError):
                self.is_connected = False
                time.sleep(_RECONNECT_S)
            with self._lock:
                if not self._waiters:
                    self._thread = None
                    return

    def _listen(self, subscriptions: PubSub) -> None:
        subscribed: set[str] = set()
        while True:
            wanted = self._channels()
            if not wanted:
                return
            if wanted - subscribed:
                subscriptions.subscribe(*(wanted - subscribed))
            if subscribed - wanted:
                subscriptions.unsubscribe(*(subscribed - wanted))
            subscribed = wanted
            self.is_connected = True
            message = subscriptions.get_message(timeout=_TICK_S)
            if message:
                news = message["data"] if message["type"] == "message" else None
                self._wake_waiters(message["channel"], news)

    def _wake_waiters(self, channel: str, news: str | None) -> None:
        with self._lock:
            waiters = list(self._waiters.get(channel, ()))
        for wake in waiters:
            # An event loop may have closed since.
            with suppress(RuntimeError):
                wake(news)

    def _channels(self) -> set[str]:
        with self._lock:
            return set(self._waiters)
