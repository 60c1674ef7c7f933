"""Progress of long work: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LINE_EVERY_S = 30


class Reporter:
    """Writes progress to a console. Without one it is silent."""

    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(quiet=True)

    def say(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False)

    @contextmanager
    def step(self, name: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
        """Yield a function to call, with a remark, after each of `total` parts.

        `done` parts were finished earlier, and do not count towards the estimate of the time left.
        """
        started = time.monotonic()
        last_line_at = started
        done_before = done
        columns = (BarColumn(), TextColumn("{task.description}", markup=False))
        with Progress(
            *columns, console=self._console, disable=not self._console.is_terminal
        ) as bar:
            task = bar.add_task(name, total=total, completed=done)

            def advance(remark: str) -> None:
                nonlocal done, last_line_at
                if done == total:
                    return
                done += 1
                now = time.monotonic()
                seconds_per_part = (now - started) / (done - done_before)
                left = timedelta(seconds=round(seconds_per_part * (total - done)))
                parts = [f"{name}: {done}/{total}", remark, f"{left} left"]
                line = ", ".join(part for part in parts if part)
                bar.update(task, completed=done, description=line)
                is_first_or_last = done in (done_before + 1, total)
                if bar.disable and (is_first_or_last or now - last_line_at >= _LINE_EVERY_S):
                    self.say(line)
                    last_line_at = now

            yield advance
