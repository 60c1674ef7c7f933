"""Sharing the device between calls, a chunk at a time.

Half of the device goes to the oldest call, so that none starves, and half to the one with the least work left, so that
a short call does not wait for a long one. Calls of about one size thus run one after another, which holds the fewest
caches in memory.
"""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from remory.engine import metrics

_CHECK_EVERY_S = 1


class CallCancelledError(Exception):
    pass


@dataclass(eq=False)
class _Call:
    work: int
    is_cancelled: Callable[[], bool]
    has_begun: bool = False
    work_done: int = 0
    next_work: int = 0
    has_device: threading.Event = field(default_factory=threading.Event)

    @property
    def rank(self) -> int:
        # A call overtakes only those with twice its work, so the overtaken ones' caches sum to a bounded size.
        return self.work - self.work_done if self.has_begun else 2 * self.work

    def take_step(self) -> None:
        self.has_begun, self.work_done = True, self.work_done + self.next_work
        if self.work_done >= self.work:
            # It outlasts its estimate, and must not pass for a short call from here on.
            self.work = 2 * self.work_done
        self.has_device.set()


class Scheduler:
    """Each call has a thread of its own, and only the one that has the device runs. Work is counted in tokens."""

    def __init__(self, chunk_tokens: int, count: metrics.Count = metrics.count_nothing) -> None:
        self._chunk_tokens, self._count = chunk_tokens, count
        self._lock = threading.Lock()
        self._calls: list[_Call] = []
        self._holder: _Call | None = None
        self._held_since = 0.0
        self._shortest_lead = 0

    @property
    def num_begun(self) -> int:
        with self._lock:
            return sum(call.has_begun for call in self._calls)

    @property
    def turn_s(self) -> float:
        """How long the present turn has lasted."""
        with self._lock:
            return time.monotonic() - self._held_since if self._holder else 0

    @contextmanager
    def device(self, work: int, is_cancelled: Callable[[], bool]) -> Iterator[Callable[[int], None]]:
        """Waits for the device. Call what it gives before each step, with that step's work: it may wait again."""
        call = _Call(work, is_cancelled)
        try:
            with self._lock:
                self._calls.append(call)
                self._count(metrics.IN_FLIGHT, 1)
                if self._holder is None:
                    self._pass_on()
            self._wait(call)
            yield lambda work: self._before_step(call, work)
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
        if self._holder:
            self._count(metrics.BUSY_SECONDS, time.monotonic() - self._held_since)
        self._holder, self._held_since = self._choose() if self._calls else None, time.monotonic()
        if self._holder:
            self._holder.take_step()

    def _choose(self) -> _Call:
        oldest, shortest = self._calls[0], min(self._calls, key=lambda call: call.rank)
        if shortest is oldest:
            self._shortest_lead = 0
        elif self._shortest_lead < self._chunk_tokens:
            self._shortest_lead += shortest.next_work
            return shortest
        else:
            self._shortest_lead -= oldest.next_work
        return oldest
