import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import pytest

from remory.engine import metrics
from remory.engine.scheduler import CallCancelledError, Scheduler

CHUNK = 100


class Play:
    """Runs calls on a scheduler. A call arrives once `after` steps have been taken, so the order is always the same."""

    def __init__(self):
        self.steps, self.most_begun = [], 0
        self._arrived = threading.Semaphore(0)
        self._scheduler = Scheduler(CHUNK, self._count)
        self._pool, self._waiting, self.calls = ThreadPoolExecutor(64), [], {}

    def add(self, name, chunks, *, after=0, estimate=None, is_cancelled=lambda: False, fails=False):
        self._waiting.append((after, name, (chunks, estimate or chunks * CHUNK, is_cancelled, fails)))
        return self

    def run(self):
        self._admit(1)
        while self._waiting or not all(call.done() for call in list(self.calls.values())):
            for call in list(self.calls.values()):
                call.exception(timeout=60)
        return self.steps

    def _count(self, name, amount, **_):
        if (name, amount) == (metrics.IN_FLIGHT, 1):
            self._arrived.release()

    def _admit(self, most=None):
        for each in [each for each in self._waiting if each[0] <= len(self.steps)][:most]:
            self._waiting.remove(each)
            self.calls[each[1]] = self._pool.submit(self._call, each[1], *each[2])
            assert self._arrived.acquire(timeout=60)

    def _call(self, name, chunks, estimate, is_cancelled, fails):
        with self._scheduler.device(estimate, is_cancelled) as before_step:
            for _ in range(chunks):
                before_step(CHUNK)
                self.steps.append(name)
                self.most_begun = max(self.most_begun, self._scheduler.num_begun)
                self._admit()
            if fails:
                raise RuntimeError(name)


def last_step(steps, name):
    return max(at for at, each in enumerate(steps) if each == name)


@pytest.mark.parametrize("arrival", [1, 50, 150, 290])
def test_a_short_call_waits_a_chunk_or_two_however_many_long_ones_came_first(arrival):
    play = Play().add("a", 100).add("b", 100, after=1).add("c", 100, after=1).add("short", 1, after=arrival)

    assert last_step(play.run(), "short") <= arrival + 2


def test_a_call_that_outlasts_its_estimate_does_not_block_a_short_one():
    steps = Play().add("long", 100, estimate=10 * CHUNK).add("short", 1, after=50).run()

    assert last_step(steps, "short") <= 52


def test_calls_of_one_size_run_one_after_another():
    play = Play().add(0, 5)
    for number in range(1, 8):
        play.add(number, 5, after=1)

    assert [name for name, _ in groupby(play.run())] == list(range(8))
    assert play.most_begun == 1


def test_a_stream_of_short_calls_leaves_the_oldest_half_of_the_device():
    play = Play().add("long", 20)
    for number in range(60):
        play.add(number, 1, after=1)

    assert last_step(play.run(), "long") <= 41


def test_ever_shorter_calls_do_not_all_hold_memory_at_once():
    play = Play().add(0, 64)
    for number in range(1, 40):
        play.add(number, 64 - number, after=number)

    play.run()

    assert play.most_begun <= 3


def test_a_call_that_fails_or_is_cancelled_hands_the_device_on():
    play = Play().add("fails", 2, fails=True).add("cancelled", 2, after=1, is_cancelled=lambda: True)

    assert play.add("last", 2, after=1).run() == ["fails", "fails", "last", "last"]
    assert isinstance(play.calls["cancelled"].exception(), CallCancelledError)
