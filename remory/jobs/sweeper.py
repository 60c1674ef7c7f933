"""Putting back the jobs that Redis has lost, or never got. Any number of copies may run at once."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from remory.errors import ConfigError, CorruptDataError, RemoryError
from remory.jobs.pending import pending_ids, read_pending
from remory.jobs.queue import Queue
from remory.store.bucket import Bucket
from remory.store.keys import ROOT_PREFIX

_IDS_AT_ONCE = 500


def sweep(bucket: Bucket, queue: Queue, on_error: Callable[[RemoryError], object]) -> int:
    """How many jobs it put back. One bad record or forbidden tenant does not stop it.

    A job that has ended is put back like any other. The worker that claims it sees that, and clears its record.
    """
    count = 0
    for folder in bucket.folders(ROOT_PREFIX):
        with reporting(on_error):
            for pending_id in _missing(bucket, queue, folder):
                with reporting(on_error):
                    pending = read_pending(bucket, folder, pending_id, queue.lane)
                    count += bool(pending and queue.enqueue(pending))
    return count


@contextmanager
def reporting(on_error: Callable[[RemoryError], object]) -> Iterator[None]:
    """For faults of one object or folder. An outage would fail all the rest too, so it ends the pass."""
    try:
        yield
    except (ConfigError, CorruptDataError) as error:
        on_error(error)


def _missing(bucket: Bucket, queue: Queue, folder: str) -> Iterator[str]:
    ids = pending_ids(bucket, folder, lane=queue.lane)
    while batch := list(islice(ids, _IDS_AT_ONCE)):
        yield from queue.missing(folder, batch)
