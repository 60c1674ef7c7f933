"""The local stack's life. Each test has a stack of its own."""

import ipaddress
import json
import signal
import socket
import subprocess
from pathlib import Path

import psutil
import pytest

from remory.local.programs import why_triton_cannot_run
from tests.support.histories import history
from tests.support.models import raw_config, write_checkpoint
from tests.support.paths import SAMPLE
from tests.support.stack import Stack, wait_until
from tests.support.terminal import as_on_a_terminal


@pytest.fixture
def own(tmp_path, tiny):
    # A user's own worker.py, in the folder that they run from, must not shadow ours.
    (tmp_path / "worker.py").write_text("raise SystemExit('the wrong worker')")
    with Stack(tmp_path / "my home", summary_source="extractive", **tiny).stopped_afterwards() as stack:
        yield stack


def test_the_stack_is_private_and_on_loopback(stack):
    listening = [
        ipaddress.ip_address(each.laddr.ip.removeprefix("::ffff:"))
        for process in stack.processes()
        for each in process.net_connections()
        if each.status == psutil.CONN_LISTEN
    ]

    assert len(listening) >= 3
    assert all(address.is_loopback for address in listening)
    assert {(stack.home / name).stat().st_mode & 0o777 for name in ("stack.json", "connection.json")} == {0o600}
    command_lines = " ".join(word for process in stack.processes() for word in process.cmdline())
    assert stack.connection["s3_secret_access_key"] not in command_lines
    assert stack.connection["redis_url"].split(":")[2].split("@")[0] not in command_lines


def test_up_again_changes_nothing_and_refuses_other_settings(stack):
    before = stack.json("status")

    assert stack.json("up") == Stack(stack.home).json("up") == before
    assert "another REMORY_DTYPE" in Stack(stack.home, dtype="float32").json("up", code=1)["error"]


def test_data_and_queued_jobs_outlive_a_restart_and_nothing_outlives_down(own, tmp_path):
    first = own.json("compact", SAMPLE, "--session", "s", "--budget", 2000)
    client, ports = own.client(), own.json("status")["services"]
    for process in own.processes():
        if "celery" in process.cmdline():
            process.terminate()
    wait_until(lambda: not any("celery" in process.cmdline() for process in own.processes()))
    waiting = client.compact("queued", history(20), budget=900)
    assert own.json("status", code=1)["services"]["worker"]["running"] is False
    assert "another REMORY_ACTOR" in Stack(own.home).json("compact", SAMPLE, "--session", "s", code=1)["error"]

    own.run("down")
    assert own.processes() == []
    assert "no stack is running" in own.json("fetch", "s", code=1)["error"]

    own.settings["checkpoint"] = write_checkpoint(tmp_path / "upgraded", seed=1)
    with socket.create_server(("127.0.0.1", int(ports["triton"]["address"].split(":")[1])), reuse_port=False):
        assert own.json("up")["services"]["triton"]["address"] != ports["triton"]["address"]
    assert own.json("fetch", "s") | {"job": first["job"]} == first
    assert waiting.result(timeout=120).version == 1
    # Rows of the old checkpoint are neither served to the new one nor built on.
    assert own.json("ask", "s", "Well?", code=2)["error_type"] == "ModelMismatchError"
    again = own.json("compact", SAMPLE, "--session", "s", "--budget", 2000)
    assert (again["version"], again["parent"]) == (2, None)


@pytest.mark.skipif(bool(why_triton_cannot_run()), reason=str(why_triton_cannot_run()))
def test_a_dead_stub_is_noticed_and_down_clears_up_after_killed_parents(own):
    services = own.json("up")["services"]
    regions = f"remory_{json.loads((own.home / 'stack.json').read_text())['id'][:8]}*"
    server = psutil.Process(services["triton"]["pid"])
    (stub,) = (each for each in server.children() if "compactor" in str(each.cmdline()))
    server.suspend()
    assert "did not answer in time" in own.json("status", code=1)["services"]["triton"]["detail"]
    server.resume()
    stub.kill()

    job = own.client().compact("s", history(20), budget=900)
    assert "not healthy" in wait_until(lambda: job._log.state().error)
    assert own.json("status", code=1)["services"]["triton"]["running"] is False
    assert list(Path("/dev/shm").glob(regions))
    for name in ("worker", "triton"):
        psutil.Process(services[name]["pid"]).kill()
    own.run("down")

    assert own.processes() == []
    assert list(Path("/dev/shm").glob(regions)) == []


def test_a_failed_start_names_the_cause_and_leaves_nothing(own, tmp_path):
    own.settings["checkpoint"] = write_checkpoint(tmp_path / "wide", raw_config(hidden_size=64, target_hidden_size=64))

    cause, log = own.json("up", code=1)["error"].splitlines()
    assert cause.endswith("its width is 64 and the actor's is 32")
    assert log == f"Its log is {own.home / 'logs' / 'triton.log'}"
    assert own.processes() == []
    assert not (own.home / "connection.json").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_start_leaves_nothing(own, number):
    with subprocess.Popen(as_on_a_terminal(own.command("up")), env=own.environment) as starting:
        wait_until(lambda: len(own.processes()) >= 3)
        starting.send_signal(number)

    assert starting.returncode != 0
    assert own.processes() == []


def test_without_triton_the_same_engine_runs_and_status_says_so(own, client, session):
    own.settings["local_engine"] = "plain"

    status = own.json("up")

    assert status["engine"] == "plain"
    assert "without Triton" in own.run("status").stdout
    assert not any("triton" in process.name() for process in own.processes())
    for length in (20, 40):
        plain, served = (
            each.compact(session, history(length), budget=900).result(120) for each in (own.client(), client)
        )
        assert plain.soft_tokens.tobytes() == served.soft_tokens.tobytes() != b""
