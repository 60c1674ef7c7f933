"""Soft tokens join a request only as it is sent, and nothing keeps them afterwards."""

import asyncio
import gc
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from benchmarks.upstream import IdleUpstream
from remory.autocompact.call import ModelCall, ModelRequest
from remory.autocompact.compactor import Compactor
from remory.autocompact.model_server import UpstreamModel
from remory.autocompact.sizes import Limits
from remory.client.client import tenant_of
from remory.client.memory import stored_memory_of
from remory.gateway.bodies import Body
from remory.hashing import checksum
from remory.store.removal import end_generation
from remory.tensors import SOFT_TOKENS, save_tensors
from tests.support.gateway import conversation, dead_port, serving
from tests.support.stack import wait_until

MESSAGES = conversation(8)
ROOMY = {"upstream_actor_names": '["house"]', "upstream_context_tokens": 100_000}
LARGE = (1024, 1024)
NUM_CALLS = 10


@pytest.fixture
def stored(client, session):
    return stored_memory_of(client.compact(session, MESSAGES, budget=900).result(100))


@pytest.fixture
def large(stored):
    data = save_tensors({SOFT_TOKENS: np.ones(LARGE, np.float32)})
    fields = {"sha256": stored.session.write_tensor(data), "xxh3_128": checksum(data), "count": LARGE[0]}
    changes = {
        "version": 2,
        "soft_tokens": stored.manifest.soft_tokens.model_copy(update=fields),
        "model": stored.manifest.model.model_copy(update={"width": LARGE[1]}),
    }
    assert stored.session.commit(stored.manifest.model_copy(update=changes))


def post(gateway, session):
    with gateway.http() as http:
        body = {"model": "house", "messages": MESSAGES}
        return http.post("/v1/chat/completions", json=body, headers={"X-Remory-Session": session})


def model_call(compactor, client, session):
    model = UpstreamModel(names=("house",), context_tokens=100_000, takes_embeddings=True, is_actor=True)
    request = ModelRequest(
        tenant=tenant_of(client), session=session, messages=MESSAGES, tools=[], reply_tokens=0, model=model
    )
    return ModelCall(compactor, request)


@pytest.mark.usefixtures("stored")
def test_calls_share_one_encoding_and_a_finished_call_is_freed_at_once(client, session):
    compactor = Compactor(Limits())

    async def send():
        call = model_call(compactor, client, session)
        prompt = await call.first()
        rows = await call.encoded_rows()
        assert prompt.num_soft_tokens
        assert rows.decode() not in str(prompt.messages)
        return rows, weakref.ref(call)

    gc.disable()
    try:
        (first, call), (second, _) = asyncio.run(send()), asyncio.run(send())
        assert first is second
        assert wait_until(lambda: call() is None)
    finally:
        gc.enable()


def test_a_body_lets_go_of_what_it_has_sent():
    rows, endings = bytes(3_000_000), []
    unheld = sys.getrefcount(rows)
    body = Body(b"<", rows, b">", when_sent=lambda: endings.append(sys.getrefcount(rows)))

    async def send():
        return [piece async for piece in body]

    pieces = asyncio.run(send())
    assert b"".join(pieces) == b"<%b>" % rows
    assert max(map(len, pieces)) < len(rows)
    assert endings == [unheld]


@pytest.mark.usefixtures("large")
def test_a_large_memorys_turn_ends_when_it_is_sent_and_not_with_its_reply(settings, session):
    with (
        IdleUpstream().running() as upstream,
        serving(**settings | ROOMY | {"upstream_url": upstream.url}) as gateway,
        ThreadPoolExecutor(NUM_CALLS) as pool,
    ):
        upstream.holds_streams = True
        replies = [pool.submit(post, gateway, session) for _ in range(NUM_CALLS)]
        try:
            wait_until(lambda: len(upstream.body_sizes) == NUM_CALLS)
        finally:
            upstream.may_finish.set()

        assert {reply.result().headers["X-Remory-Soft-Tokens"] for reply in replies} == {"1024"}
        assert min(upstream.body_sizes) > 4 * LARGE[0] * LARGE[1]


@pytest.mark.usefixtures("large")
def test_its_turn_also_ends_when_the_upstream_is_down(settings, session):
    with dead_port() as port, serving(**settings | ROOMY | {"upstream_url": f"http://127.0.0.1:{port}"}) as gateway:
        assert {post(gateway, session).status_code for _ in range(NUM_CALLS)} == {502}


def test_with_damaged_soft_tokens_the_versions_text_is_sent(gateway, upstream, stored, session):
    stored.session.bucket.mend(stored.session.keys.tensor(stored.manifest.soft_tokens.sha256), b"damaged")

    reply = post(gateway, session).raise_for_status()

    assert (reply.headers["X-Remory-Version"], reply.headers["X-Remory-Soft-Tokens"]) == ("1", "0")
    assert [each["body"]["messages"] for each in upstream.requests] == [stored.apply(MESSAGES)]


@pytest.mark.usefixtures("stored", "upstream")
def test_a_deleted_sessions_memory_is_not_sent_from_the_cache(gateway, client, session):
    assert post(gateway, session).headers["X-Remory-Version"] == "1"
    # As if the deletion had been cut short after its first step.
    end_generation(tenant_of(client).bucket, "acme", session)

    assert "X-Remory-Version" not in post(gateway, session).headers
