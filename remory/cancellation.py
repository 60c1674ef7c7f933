"""Giving up a long call from another thread, for a cancellation or a drain."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from queue import Empty, SimpleQueue
from typing import TypeVar

from remory.errors import RemoryError

T = TypeVar("T")

_CHECK_EVERY_S = 0.25
_stop: ContextVar[threading.Event | None] = ContextVar("stop", default=None)


class CallStoppedError(RemoryError):
    """The caller no longer wants the answer."""


@contextmanager
def stopped_by(event: threading.Event) -> Iterator[None]:
    """Setting the event ends the waits within this block."""
    token = _stop.set(event)
    try:
        yield
    finally:
        _stop.reset(token)


def await_answer(answers: "SimpleQueue[T]", cancel: Callable[[], object]) -> T:
    """Wait for an answer. If the wait is stopped, call `cancel` and raise `CallStoppedError`."""
    stop = _stop.get()
    while stop is None or not stop.is_set():
        with suppress(Empty):
            return answers.get(timeout=_CHECK_EVERY_S)
    cancel()
    raise CallStoppedError("the call was given up")


def stoppable(call: Callable[[], T], cancel: Callable[[], object]) -> T:
    """Make a blocking call stoppable. It runs in a thread, which is left behind if stopped."""
    answers: SimpleQueue[T | Exception] = SimpleQueue()

    def run() -> None:
        try:
            answers.put(call())
        except Exception as error:
            answers.put(error)

    threading.Thread(target=run, daemon=True).start()
    answer = await_answer(answers, cancel)
    if isinstance(answer, Exception):
        raise answer
    return answer
