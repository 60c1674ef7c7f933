"""The answers to /healthz and /readyz, for a worker or the sweeper. Each is what is wrong, or None."""

import time
from functools import cached_property

from remory.errors import RemoryError
from remory.jobs.connection import translated_errors
from remory.jobs.queue import Queue
from remory.settings import ServiceSettings, load
from remory.store.bucket import Bucket
from remory.store.keys import ROOT_PREFIX

_LONGEST_SILENCE_S = 30


class Pulse:
    """Beaten by the loop that does the process's work, and by nothing else."""

    def __init__(self) -> None:
        self.beat()

    def beat(self) -> None:
        self._at = time.monotonic()

    @property
    def silent_s(self) -> float:
        return time.monotonic() - self._at


PULSE = Pulse()


class Probes:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue

    def why_not_alive(self) -> str | None:
        """The loop also stands still while Redis is away, which no restart would mend."""
        stall = _stall()
        return stall if stall and not self._why_no_redis() else None

    def why_not_ready(self) -> str | None:
        """Holds back a rollout whose new pods have a wrong address or wrong credentials."""
        return self._why_no_redis() or self._why_no_s3() or _stall()

    def _why_no_redis(self) -> str | None:
        try:
            with translated_errors():
                self._queue.redis.ping()
        except RemoryError as error:
            return str(error)
        return None

    def _why_no_s3(self) -> str | None:
        try:
            self._bucket.first_key(ROOT_PREFIX)
        except RemoryError as error:
            return str(error)
        return None

    @cached_property
    def _bucket(self) -> Bucket:
        return Bucket(load(ServiceSettings))


def _stall() -> str | None:
    silent_s = PULSE.silent_s
    return f"the main loop has stood still for {silent_s:.0f} s" if silent_s > _LONGEST_SILENCE_S else None
