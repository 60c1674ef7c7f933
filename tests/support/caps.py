"""Bounding what a piece of code may cost, without a clock."""

import cProfile
import tracemalloc
from contextlib import contextmanager


@contextmanager
def memory_cap(megabytes):
    """Fail if the Python objects that the block makes ever take more than this."""
    tracemalloc.start()
    try:
        yield
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak <= megabytes * 1e6


def count_calls(work):
    """The calls that `work` makes, to Python's functions and to built-in ones."""
    with cProfile.Profile() as profile:
        work()
    return sum(entry.callcount for entry in profile.getstats())
