"""What the engine counts. Triton serves these beside its own metrics."""

from collections.abc import Mapping
from typing import Protocol

IN_FLIGHT = "remory_engine_calls_in_flight"
CALLS = "remory_engine_calls_total"
QUEUE_SECONDS = "remory_engine_queue_seconds_total"
BUSY_SECONDS = "remory_engine_busy_seconds_total"
OUT_OF_MEMORY = "remory_engine_out_of_memory_total"
TOKENS = "remory_engine_tokens_total"

GAUGES = (IN_FLIGHT,)
SERIES: Mapping[str, tuple[str, list[dict[str, str]]]] = {
    IN_FLIGHT: ("Calls that use the device or wait for it", [{}]),
    CALLS: (
        "Calls that asked for the device",
        [{"operation": each} for each in ("encode", "summarise", "generate", "nearest")],
    ),
    QUEUE_SECONDS: ("Time that calls spent waiting for the device", [{}]),
    BUSY_SECONDS: ("Time that calls spent on the device", [{}]),
    OUT_OF_MEMORY: ("Times that the device ran out of memory", [{}]),
    TOKENS: (
        "Positions that the actor read, or that a cache spared it",
        [{"kind": "read"}, {"kind": "cached"}],
    ),
}
"""Each metric's description, and the labels of each of its series."""


class Count(Protocol):
    """Adds `amount` to the series of a metric that has these labels."""

    def __call__(self, name: str, amount: float, **labels: str) -> None: ...


def count_nothing(name: str, amount: float, **labels: str) -> None:
    """The `Count` of an engine that serves no metrics."""
