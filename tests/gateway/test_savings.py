"""What the proxy records of its calls, and shadow mode."""

import json

import httpx
import pytest

from remory import archive_tools
from remory.autocompact.sizes import estimate
from tests.support.gateway import conversation, dead_port, report, serving
from tests.support.histories import assistant, call, calls, result, user
from tests.support.scripted_model import CHAT, RefusedError, Turn, Upstream
from tests.support.stack import wait_until


def ask(http, session, messages, **fields):
    body = {"model": "model", "messages": messages, **fields}
    return http.post("/v1/chat/completions", json=body, headers={"X-Remory-Session": session})


def stats(http, session):
    return http.get(f"/v1/sessions/{session}/stats").json()


def exposed(gateway, count):
    lines = httpx.get(f"{gateway.url}/metrics").text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if f'savings_total{{count="{count}"}}' in line)


@pytest.fixture(scope="module")
def shadow(any_agent_settings):
    with (
        Upstream([CHAT], context_tokens=30_000).running() as upstream,
        serving(
            **any_agent_settings, upstream_url=upstream.url, proxy_shadow=True, proxy_threshold=2000, proxy_budget=1400
        ) as gateway,
        gateway.http() as http,
    ):
        yield http, upstream


@pytest.mark.parametrize("streams", [False, True], ids=["whole", "streamed"])
def test_the_savings_are_the_servers_own_counts_less_the_cost(chat_only, client, streams):
    gateway, upstream = chat_only
    session = f"savings-{streams}"
    fields = {"stream": True, "stream_options": {"include_usage": True}} if streams else {}
    with gateway.http() as http:
        tenant_before = http.get("/v1/stats").json()
        exposed_before = exposed(gateway, "prompt_tokens")
        # The jump from the second history to the third is past the window, so that call waits.
        for num_steps in (1, 2, 30, 31):
            assert ask(http, session, conversation(num_steps), **fields).status_code == 200
        upstream.script = lambda _: (_ for _ in ()).throw(RefusedError("overloaded", 500))
        assert ask(http, session, conversation(32), **fields).status_code == 500
        shown = wait_until(lambda: (found := stats(http, session))["calls"] >= 4 and found)
        tenant = http.get("/v1/stats").json()

    sent = [each["num_tokens"] for each in upstream.requests if "num_tokens" in each]
    memory = client.fetch(session, version=1)
    our_tools = estimate((), archive_tools()).most
    assert (shown["calls"], shown["waited_calls"], shown["estimated_calls"]) == (4, 1, 0)
    assert shown["prompt_tokens"] == sum(sent)
    assert shown["uncompacted_tokens"] == sum(sent) + 2 * (memory.history_tokens - memory.context_tokens - our_tools)
    cost = shown["summary_tokens"] + shown["encoder_tokens"]
    assert shown["saved_tokens"] == shown["uncompacted_tokens"] - sum(sent) - cost > 0
    # Other tests' gateways may still be adding to this tenant.
    assert tenant["prompt_tokens"] - tenant_before["prompt_tokens"] >= sum(sent)
    assert exposed(gateway, "prompt_tokens") - exposed_before == sum(sent)


def test_repeats_after_the_newest_version_and_the_prompts_of_lookups_are_counted(chat_only):
    gateway, upstream = chat_only
    failing = [calls(call("a", "make ferry")), result("a", "make: *** No rule.  Stop.\nexit code 2")]
    first = [*conversation(30), *failing, report(99)]
    with gateway.http() as http:
        ask(http, "repeats", first)
        turns = iter([Turn(calls=[("search_raw_history", {"query": "account 3"})]), Turn("Found.")])
        upstream.script = lambda _: next(turns)
        ask(http, "repeats", [*first, *failing])
        shown = wait_until(lambda: (found := stats(http, "repeats"))["calls"] == 2 and found)

    assert shown["by_version"][0]["after"] == {"calls": 1, "repeated_calls": 1, "repeated_failures": 1}
    sent = [each["num_tokens"] for each in upstream.requests if "num_tokens" in each]
    assert len(sent) == 3
    assert shown["prompt_tokens"] == pytest.approx(sum(sent), rel=0.1)


def test_a_call_succeeds_though_nothing_can_be_recorded(chat_only, any_agent_settings):
    _, upstream = chat_only
    with dead_port() as port:
        away = {"redis_url": f"redis://127.0.0.1:{port}", "s3_endpoint_url": f"http://127.0.0.1:{port}"}
        with serving(**any_agent_settings | away, upstream_url=upstream.url) as gateway, gateway.http() as http:
            assert [ask(http, "lost", conversation(steps)).status_code for steps in (1, 2)] == [200, 200]
            wait_until(lambda: gateway.count("not_recorded"))


def test_shadow_mode_sends_every_prompt_as_it_came_and_reports_what_would_have_been_lacking(shadow, client):
    http, upstream = shadow
    parts = [f"part_{number}_{number * 7919}" for number in range(300)]
    listing = [calls(call("l", "ls")), result("l", "\n".join(f"found file {name}.py" for name in parts))]
    first = [*conversation(2), *listing, assistant("Listed."), user("Go on <prompt_embeds>.")]
    histories = [first, first]
    # This server counts very differently from the worker.
    upstream.count = lambda body: len(json.dumps(body))

    replies = [ask(http, "shadowed", first)]
    memory = wait_until(lambda: client.fetch("shadowed"))
    replies.append(ask(http, "shadowed", first))
    context = json.dumps(memory.apply(first).messages)
    lacking = next(name for name in parts if name not in context)
    kept = next(name for name in parts if f"file {name}.py" in context)
    histories.append([*first, calls(call("c", f"cat {lacking}.py {kept}.py")), result("c", "ok")])
    replies.append(ask(http, "shadowed", histories[-1]))
    shown = wait_until(lambda: (found := stats(http, "shadowed"))["shadow"] and found["shadow"]["calls"] == 3 and found)

    assert upstream.answered == [{"model": "model", "messages": each} for each in histories]
    assert not any("x-remory-version" in reply.headers for reply in replies)
    assert (shown["calls"], shown["saved_tokens"]) == (0, None)
    would = shown["shadow"]
    assert would["uncompacted_tokens"] == sum(each["num_tokens"] for each in upstream.requests if "num_tokens" in each)
    whole = upstream.count(upstream.answered[0])
    share = memory.context_tokens / memory.history_tokens
    assert would["prompt_tokens"] == pytest.approx(whole * (1 + 2 * share), rel=0.1)
    assert (would["needed_values"], would["lacked_values"]) == (2, 1)
    assert would["lacked"] == [{"value": f"{lacking}.py", "position": len(first), "version": 1}]


def test_shadow_mode_passes_on_a_refusal_and_does_not_wait_to_mend_it(shadow):
    http, upstream = shadow
    upstream.reset()

    refused = ask(http, "too-long", conversation(300))

    assert (refused.status_code, "maximum context length" in refused.text) == (400, True)
    assert len([each for each in upstream.requests if each["route"] == CHAT]) == 1
