"""A local stack for the length of one benchmark."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil

from benchmarks.timing import say
from remory.local.stack import LocalStack

_IDLE_PERCENT = 5


@contextmanager
def running_stack(**settings: object) -> Iterator[LocalStack]:
    variables = {f"REMORY_{name.upper()}": str(value) for name, value in settings.items()}
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, variables, REMORY_HOME=home):
        stack = LocalStack()
        try:
            stack.up()
            yield stack
        except Exception:
            for log in Path(home).rglob("*.log"):
                say("\n".join([f"{log.name} ends:", *log.read_text(errors="replace").splitlines()[-20:]]))
            raise
        finally:
            stack.down()


def processes_of(stack: LocalStack, *names: str) -> list[psutil.Process]:
    mains = [psutil.Process(each.pid) for name, each in stack.status().items() if name in names and each.pid]
    return [process for main in mains for process in (main, *main.children(recursive=True))]


@contextmanager
def idle(stack: LocalStack) -> Iterator[None]:
    """Freezes the worker, whose indexing would slow a baseline, and lets Triton end the call that it has."""
    workers, triton = processes_of(stack, "worker"), processes_of(stack, "triton")
    try:
        for each in workers:
            each.suspend()
        while sum(each.cpu_percent(0.5) for each in triton) > _IDLE_PERCENT:
            pass
        yield
    finally:
        for each in workers:
            each.resume()
