"""Sharing the device between calls, a chunk at a time.

Half of the device goes to the oldest call, so that none starves, and half to the one with the least
work left, so that a short call does not wait for a long one. Calls of about one size thus run one
after another, which holds the fewest caches in memory.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial

from remory.engine import metrics

_CHECK_EVERY_S = 1


class CallCancelledError(Exception):
    """The caller gave up on a call that had the device or was waiting for it."""


@dataclass(eq=False)
class _Call:
    work: int
    """An estimate of all of its work."""
    is_cancelled: Callable[[], bool]
    has_begun: bool = False
    work_done: int = 0
    next_work: int = 0
    """The work of the step that it is waiting to take."""
    has_device: threading.Event = field(default_factory=threading.Event)

    @property
    def rank(self) -> int:
        """How long the call counts as being. The call with the lowest rank is the shortest."""
        if self.has_begun:
            return self.work - self.work_done
        # A call overtakes only those with twice its work, so the overtaken ones' caches sum to a
        # bounded size.
        return 2 * self.work

    def take_step(self) -> None:
        self.has_begun = True
        self.work_done += self.next_work
        if self.work_done >= self.work:
            # It outlasts its estimate, and must not pass for a short call from here on.
            self.work = 2 * self.work_done
        self.has_device.set()


class Scheduler:
    """Decides which call has the device.

    Each call has a thread of its own, and only the one that has the device runs. Work is counted in
    tokens.
    """

    def __init__(self, chunk_tokens: int, count: metrics.Count = metrics.count_nothing) -> None:
        self._chunk_tokens = chunk_tokens
        self._count = count
        self._lock = threading.Lock()
        self._calls: list[_Call] = []
        """Oldest first."""
        self._holder: _Call | None = None
        self._held_since = 0.0
        self._shortest_lead = 0
        """How much more work the shortest calls have been given than the oldest."""

    @property
    def num_begun(self) -> int:
        """How many calls have had the device, and so may hold some of its memory."""
        with self._lock:
            return sum(call.has_begun for call in self._calls)

    @property
    def turn_s(self) -> float:
        """How long the present turn has lasted."""
        with self._lock:
            return time.monotonic() - self._held_since if self._holder else 0

    @contextmanager
    def device(
        self, work: int, is_cancelled: Callable[[], bool]
    ) -> Iterator[Callable[[int], None]]:
        """Wait for the device, and hold it until the block ends.

        The block must call the yielded function before each step, with that step's work. That
        function may hand the device to another call, and wait for it again.
        """
        call = _Call(work, is_cancelled)
        try:
            with self._lock:
                self._calls.append(call)
                self._count(metrics.IN_FLIGHT, 1)
                if self._holder is None:
                    self._pass_on()
            self._wait(call)
            yield partial(self._before_step, call)
        finally:
            with self._lock:
                self._calls.remove(call)
                if self._holder is call:
                    self._pass_on()
            self._count(metrics.IN_FLIGHT, -1)

    def _before_step(self, call: _Call, work: int) -> None:
        with self._lock:
            call.next_work = work
            call.has_device.clear()
            self._pass_on()
        self._wait(call)

    def _wait(self, call: _Call) -> None:
        while True:
            began = time.monotonic()
            if not call.has_device.is_set():
                call.has_device.wait(_CHECK_EVERY_S)
                self._count(metrics.QUEUE_SECONDS, time.monotonic() - began)
            if call.is_cancelled():
                raise CallCancelledError
            if call.has_device.is_set():
                return

    def _pass_on(self) -> None:
        """End the present turn and start the next. The caller holds the lock."""
        if self._holder:
            self._count(metrics.BUSY_SECONDS, time.monotonic() - self._held_since)
        self._holder = self._choose() if self._calls else None
        self._held_since = time.monotonic()
        if self._holder:
            self._holder.take_step()

    def _choose(self) -> _Call:
        oldest = self._calls[0]
        shortest = min(self._calls, key=lambda call: call.rank)
        if shortest is oldest:
            self._shortest_lead = 0
            return oldest
        if self._shortest_lead < self._chunk_tokens:
            self._shortest_lead += shortest.next_work
            return shortest
        self._shortest_lead -= oldest.next_work
        return oldest
