import socket
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from remory.errors import ConfigError
from tests.release.helm.tools import HOST, free_port
from worker import health


def test_the_wait_for_the_engine_ends_and_begins_anew_after_it_was_back(monkeypatch):
    port, clock = free_port(), SimpleNamespace()
    monkeypatch.setattr(health, "time", clock)
    watch, seen = health.EngineWatch(f"dns:///{HOST}:{port}", wait_s=100), []

    for now_s, is_up in ((1, False), (100, False), (102, False), (103, True), (104, False)):
        clock.monotonic = lambda now_s=now_s: now_s
        with socket.create_server((HOST, port)) if is_up else nullcontext():
            watch.look()
        seen.append(watch.is_awaited)

    assert seen == [True, True, False, False, True]


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("localhost:8001", ("localhost", 8001)),
        ("localhost", ("localhost", 443)),
        ("dns:///localhost", ("localhost", 443)),
        ("dns:///localhost:8001", ("localhost", 8001)),
        ("dns:localhost:8001", ("localhost", 8001)),
        ("dns:8001", ("dns", 8001)),
        ("ipv4:127.0.0.1:8001,127.0.0.2:8001", ("127.0.0.1", 8001)),
        ("[::1]:8001", ("::1", 8001)),
        ("[::1]", ("::1", 443)),
    ],
)
def test_the_engine_is_watched_where_grpc_connects_also_without_a_port(url, address):
    assert health.EngineWatch(url, wait_s=100).address == address


@pytest.mark.parametrize("url", ["localhost:grpc", "localhost:99999", "dns:///", "unix:///tmp/triton.sock", "[::1"])
def test_an_address_that_cannot_be_watched_is_refused_by_name_unless_nothing_waits(url):
    with pytest.raises(ConfigError, match="REMORY_ENGINE_WAIT_S needs a REMORY_TRITON_URL"):
        health.Intake(url, engine_wait_s=100)

    assert health.Intake(url, engine_wait_s=0).is_open
