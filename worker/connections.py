"""A worker process's connections."""

from functools import cache
from typing import NamedTuple

from remory.engine.client import TritonClient
from remory.jobs.queue import Queue
from remory.settings import ServiceSettings, load
from remory.store.bucket import Bucket


class Connections(NamedTuple):
    queue: Queue
    bucket: Bucket
    engine: TritonClient


@cache
def connections() -> Connections:
    """Open the connections on first use, in each child: a gRPC channel must not cross a fork."""
    services = load(ServiceSettings)
    return Connections(Queue(services), Bucket(services), TritonClient(services))
