"""Running a measure's cases side by side, after replaying those that an earlier run finished."""

import queue
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TypeVar

from remory.evaluation.agent.server import ModelServer, NotAskedError
from remory.training.reporting import Reporter

Case = TypeVar("Case")
Outcome = TypeVar("Outcome")


def run_all(
    name: str,
    cases: Sequence[Case],
    work: Callable[[Case, ModelServer], Outcome],
    server: ModelServer,
    parallel: int,
    reporter: Reporter,
) -> list[Outcome]:
    """Return each case's outcome. The first error stops the others, and is raised."""
    outcomes: dict[int, Outcome] = {}
    if server.replies.exists():
        # Replayed cases take no time, so they must not count towards the time that is left.
        replaying = replace(server, only_replays=True)
        for number, case in enumerate(cases):
            with suppress(NotAskedError):
                outcomes[number] = work(case, replaying)
    if outcomes:
        reporter.say(f"Resuming: {len(outcomes)} of {len(cases)} were done.")

    waiting: queue.SimpleQueue[int] = queue.SimpleQueue()
    finished: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
    for number in range(len(cases)):
        if number not in outcomes:
            waiting.put(number)
    num_left = waiting.qsize()

    def work_through() -> None:
        try:
            while True:
                number = waiting.get_nowait()
                outcomes[number] = work(cases[number], server)
                finished.put(None)
        except queue.Empty:
            return
        except Exception as error:
            finished.put(error)

    with reporter.step(name, len(cases), len(outcomes)) as advance:
        # A pool's threads would hold up Ctrl-C until a slow model had answered.
        for _ in range(min(parallel, num_left)):
            threading.Thread(target=work_through, daemon=True).start()
        for _ in range(num_left):
            error = finished.get()
            if error is not None:
                server.stopping.set()
                raise error
            advance("")
    return [outcomes[number] for number in range(len(cases))]
