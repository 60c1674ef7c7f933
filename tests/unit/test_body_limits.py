"""The gateway refuses these bodies before it needs any service, so it runs here with none."""

import asyncio
import json
from unittest.mock import Mock

import httpx
import pytest
from pydantic import ValidationError

from remory.gateway.app import API_ROUTERS, create_app
from remory.gateway.guard import Keys
from remory.gateway.routes.jobs import Compaction
from remory.gateway.routes.memories import ContextRequest
from remory.gateway.routes.recall import Filing, Question
from remory.settings import GatewaySettings
from tests.support.caps import memory_cap
from tests.support.histories import user

ROUTES = [route for router in API_ROUTERS for route in router.routes if "POST" in route.methods]
# Retrying and cancelling read no body, and an import's is a file.
PATHS = [
    route.path.replace("{session}", "s")
    for route in ROUTES
    if not route.path.endswith(("/retry", "/cancel", "/import"))
]
EMPTY_LISTS = b'{"messages": [' + b"[]," * 3_000_000 + b"[]]}"
UNKNOWN_FIELDS = {f"field{number}": 1 for number in range(1000)}


@pytest.fixture(scope="module")
def post():
    # No request gets as far as the upstream.
    settings = GatewaySettings(upstream_url="http://127.0.0.1:1/v1")
    backend = Mock()

    async def send(path, body):
        app = create_app(backend, settings, Keys(settings))
        headers = {"Content-Type": "application/json", "Accept": "application/json"}

        async def chunks():
            for start in range(0, len(body), 100_000):
                yield body[start : start + 100_000]

        async with app.router.lifespan_context(app):
            client = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://localhost")
            with memory_cap(40):
                return await client.post(path, content=chunks(), headers=headers)

    return lambda path, body: asyncio.run(send(path, body))


@pytest.mark.parametrize("path", PATHS)
def test_every_route_refuses_too_many_values_unparsed(post, path):
    reply = post(path, EMPTY_LISTS)

    assert reply.status_code == 413
    assert "too many JSON values; the limit is 5,000,000" in reply.text


def test_the_mcp_route_refuses_them_by_its_own_smaller_limit(post):
    assert post("/mcp", EMPTY_LISTS).status_code == 413


def test_a_million_non_messages_are_refused_at_the_first(post):
    reply = post("/v1/sessions/s/compactions", b'{"messages": [' + b"1," * 1_000_000 + b"1]}")

    assert reply.status_code == 422
    assert reply.json()["error"]["message"] == "body.messages.0: Input should be a valid dictionary"


def test_commas_in_a_long_text_are_not_values(post):
    body = {"messages": [user("," * 5_100_000)], "budget": 0}

    reply = post("/v1/sessions/s/compactions", json.dumps(body).encode())

    assert reply.status_code == 422
    assert reply.json()["error"]["message"].startswith("body.budget:")


@pytest.mark.parametrize("model", [Compaction, ContextRequest, Filing, Question])
def test_validation_stops_at_the_first_few_faults(model):
    with pytest.raises(ValidationError) as refused:
        model.model_validate({"messages": [1] * 1000, "tools": [1] * 1000} | UNKNOWN_FIELDS)

    assert refused.value.error_count() <= 7
    assert "field0" in str(refused.value)
