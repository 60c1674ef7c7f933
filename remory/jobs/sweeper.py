"""Putting back the jobs that Redis has lost, or never got. Any number of copies may run at once."""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from remory.errors import CorruptDataError
from remory.jobs.pending import pending_ids, read_pending
from remory.jobs.queue import Queue
from remory.store.bucket import Bucket
from remory.store.keys import ROOT_PREFIX

_IDS_AT_ONCE = 500


def sweep(bucket: Bucket, queue: Queue) -> Counter[str]:
    """Counts the records that were `republished`, and those that are `unreadable`.

    A job that has ended is put back like any other. The worker that claims it sees that, and clears its record.
    """
    counts: Counter[str] = Counter()
    for folder in bucket.folders(ROOT_PREFIX):
        for pending_id in _missing(bucket, queue, folder):
            try:
                pending = read_pending(bucket, folder, pending_id)
            except CorruptDataError:
                counts["unreadable"] += 1
                continue
            if pending and queue.enqueue(pending):
                counts["republished"] += 1
    return counts


def _missing(bucket: Bucket, queue: Queue, folder: str) -> Iterator[str]:
    ids = pending_ids(bucket, folder)
    while batch := list(islice(ids, _IDS_AT_ONCE)):
        yield from queue.missing(folder, batch)
