"""A tenant's running totals, in Redis. Like any counter, they begin again if it loses its data."""

from collections.abc import Mapping

from remory.jobs.connection import translated_errors
from remory.jobs.queue import Queue
from remory.store.keys import tenant_prefix
from remory.store.records import now

_SINCE = "since"


def add_to_totals(queue: Queue, tenant: str, counts: Mapping[str, int]) -> None:
    with translated_errors(), queue.redis.pipeline() as writes:
        writes.hsetnx(_key(tenant), _SINCE, now().isoformat())
        for name, count in counts.items():
            writes.hincrby(_key(tenant), name, count)
        writes.execute()


def read_totals(queue: Queue, tenant: str) -> tuple[dict[str, int], str | None]:
    """Return the counts, and when the first of them was added."""
    with translated_errors():
        fields = {
            str(name): str(value) for name, value in queue.redis.hgetall(_key(tenant)).items()
        }
    since = fields.pop(_SINCE, None)
    return {name: int(value) for name, value in fields.items()}, since


def _key(tenant: str) -> str:
    return f"remory:savings:{tenant_prefix(tenant)}"
