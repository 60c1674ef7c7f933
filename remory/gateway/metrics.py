"""A replica's metrics. /metrics needs no key, so no label names a tenant or session."""

from collections.abc import Mapping

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

REGISTRY = CollectorRegistry()
ProcessCollector(registry=REGISTRY)

REQUESTS = Counter(
    "remory_http_requests", "Answered requests", ["method", "route", "status"], registry=REGISTRY
)
SECONDS = Histogram(
    "remory_http_request_seconds",
    "Time until a reply's last byte",
    ["route"],
    buckets=(0.005, 0.02, 0.1, 0.5, 2, 10, 60, 300),
    registry=REGISTRY,
)
IN_FLIGHT = Gauge("remory_http_in_flight", "Open requests, waits and streams", registry=REGISTRY)
PROXY_EVENTS = Counter(
    "remory_proxy_events", "What the proxy did besides forwarding", ["event"], registry=REGISTRY
)
SAVINGS = Counter(
    "remory_proxy_savings",
    "The counts of `remory stats`, such as prompt_tokens and uncompacted_tokens",
    ["count"],
    registry=REGISTRY,
)


def count_savings(counts: Mapping[str, int]) -> None:
    for name, count in counts.items():
        SAVINGS.labels(name).inc(max(0, count))
