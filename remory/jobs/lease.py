"""One worker at a time for each session. The lease saves work; safety comes from the conditional commit."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from redis import Redis, RedisError

from remory.errors import UnavailableError
from remory.store.session import Session

LEASE_PREFIX = "remory:lease:"
_LEASE_S = 30


@contextmanager
def session_lease(redis: Redis, session: Session) -> Iterator[bool]:
    """Yields whether the lease was free. It is renewed until the block ends."""
    lock = redis.lock(LEASE_PREFIX + session.prefix, timeout=_LEASE_S, thread_local=False)
    try:
        acquired = lock.acquire(blocking=False)
    except RedisError as error:
        raise UnavailableError(f"Redis did not answer: {error}") from error
    if not acquired:
        yield False
        return

    finished = threading.Event()

    def renew() -> None:
        while not finished.wait(_LEASE_S / 3):
            with suppress(RedisError):
                lock.reacquire()

    threading.Thread(target=renew, daemon=True).start()
    try:
        yield True
    finally:
        finished.set()
        with suppress(RedisError):
            lock.release()
