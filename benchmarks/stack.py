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
from remory.local.status import stack_status

_IDLE_PERCENT = 5
_LOG_LINES = 20


@contextmanager
def running_stack(**settings: object) -> Iterator[LocalStack]:
    """Run a stack in a temporary folder. If anything fails, show how its logs end."""
    variables = {f"REMORY_{name.upper()}": str(value) for name, value in settings.items()}
    with tempfile.TemporaryDirectory() as home, patch.dict(os.environ, variables, REMORY_HOME=home):
        stack = LocalStack()
        try:
            stack.up()
            yield stack
        except Exception:
            for log in Path(home).rglob("*.log"):
                last_lines = log.read_text(errors="replace").splitlines()[-_LOG_LINES:]
                say("\n".join([f"{log.name} ends:", *last_lines]))
            raise
        finally:
            stack.down()


def processes_of(stack: LocalStack, service: str) -> list[psutil.Process]:
    """Return a service's main process and then its descendants, or none if it is stopped."""
    pid = stack_status(stack.settings)[service].pid
    if not pid:
        return []
    main = psutil.Process(pid)
    return [main, *main.children(recursive=True)]


@contextmanager
def idle(stack: LocalStack) -> Iterator[None]:
    """Freeze the worker, whose indexing would slow a baseline, and wait for Triton to fall idle."""
    workers = processes_of(stack, "worker")
    triton = processes_of(stack, "triton")
    try:
        for each in workers:
            each.suspend()
        # Each reading takes half a second, so the loop needs no sleep.
        while sum(each.cpu_percent(0.5) for each in triton) > _IDLE_PERCENT:
            pass
        yield
    finally:
        for each in workers:
            each.resume()
