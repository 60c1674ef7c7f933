"""Progress of long work: a bar on a terminal, and a line now and then in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

_LINE_EVERY_S = 30


class Reporter:
    def __init__(self, console: Console | None = None) -> None:
        self._console = console or Console(quiet=True)

    def say(self, text: str) -> None:
        self._console.print(text, markup=False, highlight=False)

    @contextmanager
    def step(self, name: str, total: int, done: int = 0) -> Iterator[Callable[[str], None]]:
        """Yields a function to call, with a remark, after each of `total` parts."""
        started = last_line = time.monotonic()
        done_before = done
        columns = (BarColumn(), TextColumn("{task.description}", markup=False))
        with Progress(*columns, console=self._console, disable=not self._console.is_terminal) as bar:
            task = bar.add_task(name, total=total, completed=done)

            def advance(remark: str) -> None:
                nonlocal done, last_line
                if done == total:
                    return
                done, now = done + 1, time.monotonic()
                left = timedelta(seconds=round((now - started) / (done - done_before) * (total - done)))
                line = ", ".join(filter(None, [f"{name}: {done}/{total}", remark, f"{left} left"]))
                bar.update(task, completed=done, description=line)
                if bar.disable and (done in (done_before + 1, total) or now - last_line >= _LINE_EVERY_S):
                    self.say(line)
                    last_line = now

            yield advance
