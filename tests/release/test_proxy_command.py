"""`remory proxy` from its own light install, and with soft tokens from the full one."""

import json
import subprocess
import sys
import venv

import pytest

from remory.client.memory import stored_memory_of
from remory.settings import DEFAULT_ACTOR
from tests.support.paths import ROOT
from tests.support.proxy import running_proxy
from tests.support.stack import Stack
from tests.support.upstream import SUMMARY, Upstream


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    environment = tmp_path_factory.mktemp("light")
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    options = ["--no-compile", "--disable-pip-version-check", "--constraint", ROOT / "constraints.txt"]
    subprocess.check_output([sys.executable, "-m", "pip", "--python", python, "install", *options, f"{ROOT}[proxy]"])
    return python


def test_the_light_extra_has_nothing_of_the_engines(python):
    installed = {path.name.partition("-")[0] for path in python.parents[1].glob("lib/*/site-packages/*.dist-info")}

    assert {"transformers", "fastapi"} <= installed
    assert not installed & {"torch", "accelerate", "nvidia_pytriton", "tritonclient", "grpcio"}


def test_the_light_extra_compacts_with_the_hubs_tokenizer_and_passes_its_checks(python, tmp_path):
    card = {"id": "smol", "root": DEFAULT_ACTOR, "max_model_len": 2000}
    stack = Stack(tmp_path / "home", python=python)

    with (
        stack.stopped_afterwards(),
        Upstream([card], embeddings="read").running() as vllm,
        running_proxy(stack, vllm.url) as proxy,
    ):
        proxy.converse("smol", num_steps=40, session="s")
        memory = stack.json("fetch", "s")
        checks = json.loads(stack.run("doctor", "--upstream", vllm.url, "--json").stdout)["checks"]
        assert "Soft tokens are off: the engine needs remory-service[local]" in proxy.log.read_text()
        assert all("event" in each for each in stack.worker_events())
        assert proxy.stop() == 0
        assert stack.processes() == []

    assert (memory["actor"], memory["summary"]) == (DEFAULT_ACTOR, SUMMARY)
    assert "tokens_estimated" not in memory["notes"]
    assert [check["name"] for check in checks if check["status"] != "ok"] == ["engine", "embeddings"]


def test_a_checkpoints_actor_that_reads_embeddings_is_sent_soft_tokens(tiny, tmp_path):
    card = {"id": "alias", "root": tiny["actor"], "max_model_len": 2000}
    stack = Stack(tmp_path / "home", proxy_threshold=1500, proxy_budget=1200, **tiny)

    with (
        stack.stopped_afterwards(),
        Upstream([card], embeddings="read", width=32).running() as vllm,
        running_proxy(stack, vllm.url) as proxy,
    ):
        proxy.converse("alias", num_steps=25, session="s")
        last_prompt = json.dumps([body for body in vllm.requests if body not in vllm.summary_requests][-1])
        manifest = stored_memory_of(stack.client().fetch("s")).manifest
        checks = json.loads(stack.run("doctor", "--json").stdout)["checks"]
        assert proxy.stop() == 0
        assert stack.processes() == []

    assert proxy.printed["soft_tokens"] is True
    assert manifest.soft_tokens.count > 0
    assert "prompt_embeds" in last_prompt
    assert [check["name"] for check in checks if check["status"] != "ok"] == ["upstream"]
