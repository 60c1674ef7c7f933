import os
from contextlib import ExitStack

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.gateway import serving
from tests.support.model_server import ModelServer
from tests.support.scripted_model import CHAT, MESSAGES, RESPONSES, Upstream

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


@pytest.fixture(scope="session")
def any_agent_settings(stack):
    """As `remory proxy` sets them, in front of a model that is not the actor."""
    chosen = {"proxy_text_only": True, "proxy_find_sessions": True, "proxy_recall_rounds": 2}
    return stack.connection | {"triton_url": None, "upstream_api_key": "key-of-upstream"} | chosen


@pytest.fixture(scope="session")
def _proxies(any_agent_settings):
    with ExitStack() as running:
        proxies = {}
        for kind, routes in {"chat_only": [CHAT], "native": [CHAT, RESPONSES, MESSAGES]}.items():
            upstream = running.enter_context(Upstream(routes, context_tokens=3000).running())
            proxies[kind] = running.enter_context(serving(**any_agent_settings, upstream_url=upstream.url)), upstream
        yield proxies


@pytest.fixture
def chat_only(_proxies):
    """A gateway, and its upstream that speaks only chat completions."""
    _proxies["chat_only"][1].reset()
    return _proxies["chat_only"]


@pytest.fixture
def native(_proxies):
    """A gateway, and its upstream that speaks all three protocols."""
    _proxies["native"][1].reset()
    return _proxies["native"]
