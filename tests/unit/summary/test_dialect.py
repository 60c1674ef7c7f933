"""Requests to servers that refuse some fields."""

import pytest

import remory
from remory.settings import WorkerSettings
from remory.summary.endpoint import complete
from tests.support.endpoint import completion, scripted_endpoint
from tests.support.upstream import Upstream, error


@pytest.fixture
def body(request):
    # What a server refuses is remembered by its model's name.
    messages = [{"role": "user", "content": "Go on."}]
    return {"model": request.node.name, "messages": messages, "max_tokens": 50, "temperature": 0}


def without_thinking(url):
    return WorkerSettings(summary_url=url, summary_thinking=False)


def test_what_a_closed_api_refuses_is_learnt_once(body):
    with Upstream([], kind="closed").running() as upstream:
        assert complete(without_thinking(upstream.url), body) == ("Next.", True)
        upstream.requests.clear()
        complete(without_thinking(upstream.url), body)

    (sent,) = upstream.requests
    assert sent.keys() == {"model", "messages", "max_completion_tokens", "reasoning_effort"}
    assert sent["max_completion_tokens"] == 50


@pytest.mark.parametrize("refusal", [error(422, "Bad request"), error(500, "Unexpected reasoning effort none")])
def test_thinking_stays_off_in_the_way_that_the_server_takes(body, refusal):
    with Upstream([]).running() as upstream:
        upstream.fault = lambda sent: "reasoning_effort" in sent and refusal
        complete(without_thinking(upstream.url), body)

    assert upstream.requests[-1]["chat_template_kwargs"]["enable_thinking"] is False


def test_a_refusal_for_another_reason_is_raised_and_teaches_nothing(body):
    with Upstream([]).running() as upstream:
        upstream.fault = lambda _: error(400, "The prompt is too long")
        with pytest.raises(remory.ConfigError, match="answered 400"):
            complete(without_thinking(upstream.url), body)
        upstream.fault = None
        complete(without_thinking(upstream.url), body)

    assert upstream.requests[-1] == upstream.requests[0]


def test_by_default_a_request_has_no_thinking_option_and_keeps_the_addresss_query(body):
    with scripted_endpoint(completion("Done.")) as (url, requests):
        complete(WorkerSettings(summary_url=f"{url}?api-version=1"), body)

    assert requests == [{"path": "/v1/chat/completions?api-version=1", "authorization": None, **body}]
