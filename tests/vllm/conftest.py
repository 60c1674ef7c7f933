import os
import socket
import subprocess
from contextlib import suppress

import httpx
import psutil
import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from remory.engine.checkpoint_names import starter_revision
from remory.settings import DEFAULT_ACTOR
from tests.support.stack import Stack, wait_until
from tests.vllm.environment import vllm_python

_OPTIONS = (
    "--enable-prompt-embeds --dtype float32 --enforce-eager --max-model-len 2048 --kv-cache-memory-bytes 500000000 "
    "--gpu-memory-utilization 0.2 --enable-auto-tool-choice --tool-call-parser hermes"
)
# Without VLLM_HOST_IP, vLLM opens a socket to a public address to learn its own.
_VARIABLES = {
    **dict.fromkeys(["VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "OMP_NUM_THREADS"], "1"),
    **dict.fromkeys(["VLLM_HOST_IP", "VLLM_LOOPBACK_IP"], "127.0.0.1"),
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}


@pytest.fixture(scope="session")
def actor():
    """Loading it also downloads it, which vLLM is not let do."""
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_ACTOR, revision=starter_revision(), dtype="float32")
    return model, AutoTokenizer.from_pretrained(DEFAULT_ACTOR, revision=starter_revision())


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    stack = Stack(tmp_path_factory.mktemp("stack") / "home", device="cpu")
    with stack.stopped_afterwards():
        stack.run("up")
        yield stack


@pytest.fixture(scope="session")
def vllm_url(actor, tmp_path_factory):
    if url := os.environ.get("VLLM_TEST_URL"):
        yield url.rstrip("/")
        return
    python, log = vllm_python(), tmp_path_factory.mktemp("vllm") / "vllm.log"
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    address = ["--model", DEFAULT_ACTOR, "--revision", starter_revision(), "--host", "127.0.0.1", "--port", str(port)]
    command = [python, "-m", "vllm.entrypoints.openai.api_server", *address, *_OPTIONS.split()]
    with log.open("w") as output:
        server = psutil.Popen(
            command, env=os.environ | _VARIABLES, cwd=log.parent, stdout=output, stderr=subprocess.STDOUT
        )

    def is_up():
        assert server.poll() is None, log.read_text()[-4000:]
        return "Application startup complete" in log.read_text()

    try:
        wait_until(is_up, timeout_s=900)
        httpx.get(f"http://127.0.0.1:{port}/health", timeout=60).raise_for_status()
        yield f"http://127.0.0.1:{port}/v1"
    finally:
        with suppress(psutil.NoSuchProcess):
            for process in [*server.children(recursive=True), server]:
                process.kill()
        server.wait()
