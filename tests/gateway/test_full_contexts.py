"""What the proxy and the middleware ask for, given that a context fills its budget."""

import pytest
from langchain.agents import create_agent
from langchain_openai import ChatOpenAI

from remory.client.client import tenant_of
from remory.langchain import RemoryMiddleware
from tests.support.gateway import conversation, report
from tests.support.histories import assistant
from tests.support.stack import wait_until


def through_proxy(gateway, session, model="alias"):
    def send(messages):
        with gateway.openai(session) as agent:
            agent.chat.completions.create(model=model, messages=messages, max_tokens=20)

    return send


def through_middleware(upstream, middleware, model="alias"):
    chat = ChatOpenAI(model=model, base_url=upstream.url, api_key="unused", max_tokens=20, max_retries=0)
    agent = create_agent(chat, middleware=[middleware])
    return lambda messages: agent.invoke({"messages": messages})


def asked_for_rows(client, session):
    return tenant_of(client).latest_job(session).request().soft_tokens


@pytest.fixture
def _actor_is_known(client):
    wait_until(tenant_of(client).queue.served_actor)


@pytest.mark.usefixtures("_actor_is_known")
@pytest.mark.parametrize(
    ("replica", "model", "has_rows"),
    [
        ("gateway", "alias", True),
        ("gateway", "house", True),
        ("gateway", "other", False),
        ("text_replica", "alias", False),
    ],
)
def test_the_proxy_asks_for_rows_only_if_it_can_send_them(request, upstream, client, session, replica, model, has_rows):
    through_proxy(request.getfixturevalue(replica), session, model)(conversation(20))

    assert asked_for_rows(client, session) == has_rows
    assert (upstream.answered[-1]["num_rows"] > 0) == has_rows


@pytest.mark.usefixtures("_actor_is_known")
@pytest.mark.parametrize(
    ("model", "options", "has_rows"),
    [("alias", {}, True), ("other", {}, False), ("alias", {"soft_tokens": False}, False)],
)
def test_the_middleware_asks_for_rows_only_if_it_can_send_them(upstream, client, session, model, options, has_rows):
    through_middleware(upstream, RemoryMiddleware(client, session=session, **options), model)(conversation(20))

    assert asked_for_rows(client, session) == has_rows
    assert (upstream.answered[-1]["num_rows"] > 0) == has_rows


def check_a_long_run(send, upstream, client, session, policy=""):
    """Add about a twentieth of the window at each call, and wait for any compaction that is under way."""
    num_calls = 24
    messages = conversation(20)
    messages[0]["content"] += policy
    send(messages)
    upstream.reset()

    for step in range(num_calls):
        messages += [assistant("Next."), report(step, lines=4)]
        send(messages)
        wait_until(lambda: tenant_of(client).latest_job(session).has_ended())

    assert len(upstream.answered) == len(upstream.requests) == num_calls, "the upstream refused a prompt"
    assert 2 <= client.fetch(session).version <= num_calls // 3


def test_the_proxy_compacts_now_and_then_and_stays_in_the_window(gateway, upstream, client, session):
    check_a_long_run(through_proxy(gateway, session), upstream, client, session)


def test_the_proxy_does_so_with_a_system_prompt_of_a_third_of_the_window(text_replica, upstream, client, session):
    rule = " Quote the invoice number in each reply."
    policy = rule * (upstream.context_tokens // 3 // len(upstream.tokenizer.encode(rule)))

    check_a_long_run(through_proxy(text_replica, session), upstream, client, session, policy)


@pytest.mark.parametrize("options", [{}, {"soft_tokens": False, "budget": 1100}], ids=["default", "large budget"])
def test_the_middleware_compacts_now_and_then_and_stays_in_the_window(upstream, client, session, options):
    send = through_middleware(upstream, RemoryMiddleware(client, session=session, **options))

    check_a_long_run(send, upstream, client, session)
