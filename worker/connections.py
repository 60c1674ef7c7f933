"""A worker process's connections."""

import sys
from functools import cache
from typing import NamedTuple

from remory.engine.no_engine import NoEngine, load_without_weights
from remory.engine.served import EngineClient, ServedModel
from remory.jobs.queue import Queue
from remory.settings import ModelSettings, ServiceSettings, WorkerSettings, load
from remory.store.bucket import Bucket


class Connections(NamedTuple):
    queue: Queue
    bucket: Bucket
    engine: EngineClient


@cache
def connections() -> Connections:
    """Open the connections on first use, in each child: a gRPC channel must not cross a fork."""
    services = load(ServiceSettings)
    return Connections(Queue(services), Bucket(services), _engine_client(services))


@cache
def model_without_engine() -> ServedModel:
    """Load the tokenizer. Call it before the pool forks, so that all children count alike."""
    # Transformers imports torch wherever it is installed, which costs seconds and much memory.
    # This entry is Python's way to say that a module is absent.
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
    return load_without_weights(load(ModelSettings))


def _engine_client(services: ServiceSettings) -> EngineClient:
    if load(WorkerSettings).without_engine:
        return NoEngine(model_without_engine())
    # The `proxy` extra has no Triton client.
    from remory.engine.client import TritonClient

    return TritonClient(services)
