import os

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.gateway import serving
from tests.support.model_server import ModelServer

os.environ |= {"LANGSMITH_TRACING": "false", "LANGSMITH_TRACING_V2": "false", "LANGCHAIN_TRACING_V2": "false"}


@pytest.fixture(scope="session")
def actor(tiny):
    return tiny["actor"]


@pytest.fixture(scope="session")
def model_server(actor):
    model = AutoModelForCausalLM.from_pretrained(actor, dtype="float32")
    with ModelServer(model, AutoTokenizer.from_pretrained(actor), actor, context_tokens=1500).running() as server:
        yield server


@pytest.fixture
def upstream(model_server):
    model_server.reset()
    yield model_server
    model_server.may_finish.set()


@pytest.fixture(scope="session")
def settings(stack, model_server):
    """The gateway is given no way to Triton."""
    services = stack.connection | {"triton_url": None}
    return services | {"upstream_url": model_server.url, "upstream_api_key": "key-of-upstream"}


@pytest.fixture(scope="session")
def gateway(settings):
    with serving(**settings, max_body_bytes=200_000, upstream_actor_names='["house"]') as gateway:
        yield gateway


@pytest.fixture(scope="session")
def text_replica(settings):
    with serving(**settings, proxy_text_only=True) as gateway:
        yield gateway


@pytest.fixture
def http(gateway):
    with gateway.http() as http:
        yield http


@pytest.fixture(scope="session")
def client(stack):
    return stack.client(tenant="acme")
