"""Work that a thread repeats beside the jobs."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import copy_context

import structlog

from worker.logs import error_fields

log = structlog.get_logger()


def start_repeating(name: str, interval_s: float, step: Callable[[], object]) -> threading.Event:
    """Call `step` in a thread, after each interval, until the returned event is set.

    A failure does not end it, and a run of failures is logged once.
    """
    ended = threading.Event()

    def repeat() -> None:
        was_failing = False
        while not ended.wait(interval_s):
            try:
                step()
                was_failing = False
            except Exception as error:
                if not was_failing:
                    log.warning("chore_failed", chore=name, **error_fields(error))
                was_failing = True

    threading.Thread(target=copy_context().run, args=[repeat], name=name, daemon=True).start()
    return ended


@contextmanager
def repeating(name: str, interval_s: float, step: Callable[[], object]) -> Iterator[None]:
    """Repeat `step` in a thread for the length of the block."""
    ended = start_repeating(name, interval_s, step)
    try:
        yield
    finally:
        ended.set()
