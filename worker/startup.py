"""What a worker checks and loads before its pool forks, so that a fault stops it at once."""

from functools import cache
from importlib import import_module

from remory.engine.served import ServedModel
from remory.errors import ConfigError, RemoryError
from remory.settings import IntakeSettings, ServiceSettings, load
from remory.store.bucket import Bucket
from remory.store.guarantees import UnsuitableStoreError, check_guarantees
from worker.connections import model_without_engine
from worker.health import Intake

_STORE_TIMEOUT_S = 5


@cache
def check_store(services: ServiceSettings) -> None:
    """Raise unless the S3 server is known to be safe. Once it is, this costs nothing."""
    check_guarantees(Bucket(services.model_copy(update={"s3_timeout_s": _STORE_TIMEOUT_S})))


def check_store_if_it_answers(services: ServiceSettings) -> None:
    """A worker outlasts an outage of S3, and checks before its first job instead."""
    try:
        check_store(services)
    except UnsuitableStoreError:
        raise
    except RemoryError:
        return


def prepare_for_engine(services: ServiceSettings) -> Intake:
    if not services.triton_url:
        raise ConfigError(
            "REMORY_TRITON_URL is not set; for text-only memories, set REMORY_WITHOUT_ENGINE=true"
        )
    try:
        import_module("remory.engine.client")
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"a worker with an engine needs the `worker` extra ({error.name} is missing)"
        ) from error
    # Imported now, so that no child spends seconds on it during its first job.
    from transformers import AutoTokenizer  # noqa: F401

    return Intake(services.triton_url, load(IntakeSettings).engine_wait_s)


def prepare_without_engine(services: ServiceSettings) -> Intake:
    if services.triton_url:
        raise ConfigError("set REMORY_TRITON_URL or REMORY_WITHOUT_ENGINE=true, not both")
    model_without_engine()
    return Intake(triton_url="", engine_wait_s=0)


def how_it_counts(served: ServedModel) -> str:
    if served.why_estimated:
        return f"it estimates tokens, because {served.why_estimated}"
    return f"it counts with the tokenizer of {served.description.model.actor}"
