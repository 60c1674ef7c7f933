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
def frozen(processes: list[psutil.Process]) -> Iterator[None]:
    """So that their idle work does not slow a baseline."""
    try:
        for each in processes:
            each.suspend()
        yield
    finally:
        for each in processes:
            each.resume()
