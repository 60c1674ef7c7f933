"""A Redis at its `maxmemory`, with a real worker that starts only then."""

import socket
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
from redis import Redis

import remory
from remory.local import programs
from remory.settings import LocalSettings
from tests.support.gateway import environment, serving
from tests.support.histories import history
from tests.support.stack import wait_until


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


@contextmanager
def running(command, log, **options):
    with (
        log.open("w") as output,
        subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, **options) as process,
    ):
        try:
            yield process
        finally:
            process.terminate()


def test_a_full_redis_refuses_new_jobs_says_so_and_lets_the_queued_ones_finish(idle, tmp_path):
    port = free_port()
    metrics_port = free_port()
    server = [
        programs.path_of("redis-server", LocalSettings().cache),
        "--bind",
        "127.0.0.1",
        "--port",
        port,
        "--save",
        "",
    ]
    worker = [sys.executable, "-m", "celery", "--app", "worker.app", "worker", "--concurrency=1"]
    connection = idle.connection | {"redis_url": f"redis://127.0.0.1:{port}", "triton_url": None}
    variables = environment(**connection, without_engine=True, metrics_port=metrics_port)
    client = remory.Client(**connection)

    with running(server, tmp_path / "redis.log", cwd=tmp_path), Redis("127.0.0.1", port) as redis:
        wait_until(lambda: "Ready to accept" in (tmp_path / "redis.log").read_text())
        jobs = [client.compact(session, history(20), budget=900) for session in "abc"]
        # With their messages lost, the worker has to be woken while Redis is full.
        redis.delete("remory")
        redis.config_set("maxmemory", 1)

        with pytest.raises(remory.QueueFullError, match="maxmemory"):
            client.compact("new", history(20))
        assert client.compact("a", history(20), budget=900).id == jobs[0].id
        with serving(**connection) as gateway:
            ready = gateway.http().get("/readyz")
        assert (ready.status_code, ready.json()["redis"], ready.json()["redis_has_room"]) == (503, True, False)

        with running(worker, tmp_path / "worker.log", env=variables):
            assert [job.result(timeout=120).version for job in jobs] == [1, 1, 1]
            ready = httpx.get(f"http://127.0.0.1:{metrics_port}/readyz")
            assert (ready.status_code, "maxmemory" in ready.text) == (503, True)

            redis.config_set("maxmemory", 0)
            assert client.compact("new", history(20)).result(timeout=120).version == 1
