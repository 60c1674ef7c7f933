"""What `remory doctor` says of an upstream. tests/integration/test_one_command.py has the services."""

import json
import socket

import pytest
from typer.testing import CliRunner

from remory.cli.main import app
from remory.settings import DEFAULT_ACTOR
from tests.support.endpoint import completion
from tests.support.upstream import Upstream, asks_for_summary, error

KEY = "EXAMPLE-not-real-51c0ffee"
QWEN = {"id": "qwen", "max_model_len": 4096}


def doctor(*flags):
    """Return the exit code, and the checks by name."""
    done = CliRunner().invoke(app, ["doctor", "--json", *flags], catch_exceptions=False)
    assert KEY not in done.output
    return done.exit_code, {check["name"]: check for check in json.loads(done.stdout)["checks"]}


def failures(checks):
    return [name for name, check in checks.items() if check["status"] == "failed"]


def test_with_nothing_to_check_it_says_what_to_start():
    code, checks = doctor()

    assert (code, failures(checks)) == (1, ["services"])
    assert "remory proxy" in checks["services"]["fix"]


def test_an_upstream_can_be_checked_before_a_stack_is_started():
    with Upstream([QWEN | {"root": DEFAULT_ACTOR}], embeddings="read").running() as upstream:
        code, checks = doctor("--upstream", upstream.url)

    assert (code, checks.pop("services")["status"]) == (0, "warning")
    assert {check["status"] for check in checks.values()} == {"ok"}


@pytest.mark.parametrize(
    ("fault", "name", "fix"),
    [
        (lambda body: error(500, "Out of memory"), "completion", "log"),
        (lambda body: error(403, f"{KEY} may not"), "completion", "REMORY_UPSTREAM_API_KEY"),
        (lambda body: (200, {"choices": []}), "completion", "log"),
        (lambda body: "tools" in body and error(400, "No parser"), "tool calls", "--tool-call-parser"),
        (lambda body: asks_for_summary(body) and completion("<think>Hm", "length"), "summaries", "SUMMARY_MODEL"),
    ],
    ids=["broken", "forbidden", "no completion", "no tools", "only thinks"],
)
def test_each_fault_fails_its_own_check_with_a_fix(monkeypatch, fault, name, fix):
    monkeypatch.setenv("REMORY_UPSTREAM_API_KEY", KEY)

    with Upstream([QWEN]).running() as upstream:
        upstream.fault = fault
        code, checks = doctor("--upstream", upstream.url)

    assert (code, failures(checks)) == (1, [name])
    assert fix in checks[name]["fix"]


def test_what_can_be_lived_with_is_a_warning_with_a_fix():
    with Upstream([{"id": DEFAULT_ACTOR}]).running() as upstream:
        code, checks = doctor("--upstream", upstream.url)

    assert code == 0
    assert "REMORY_UPSTREAM_CONTEXT_TOKENS" in checks["context length"]["fix"]
    assert "--enable-prompt-embeds" in checks["embeddings"]["fix"]


def test_among_several_models_one_must_be_named():
    with Upstream([QWEN, {"id": "other"}]).running() as upstream:
        _, unnamed = doctor("--upstream", upstream.url)
        code, _ = doctor("--upstream", upstream.url, "--model", "qwen")

    assert "--model" in unnamed["completion"]["fix"]
    assert code == 0


def test_an_upstream_that_is_down_is_tried_once():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        code, checks = doctor("--upstream", f"http://me:{KEY}@127.0.0.1:{held.getsockname()[1]}")

    assert (code, failures(checks)) == (1, ["listing"])
    assert checks["summaries"]["status"] == "skipped"
