import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
import torch

from tests.support.gateway import conversation, dead_port, report, serving, unqueued_job
from tests.support.histories import assistant, call, calls, result, user
from tests.support.model_server import RefusedError, assemble
from tests.support.stack import wait_until

TOOLS = [{"type": "function", "function": {"name": "run", "description": "Runs a command.", "parameters": {}}}]


def ask(gateway, session, messages, model="alias", key="key-of-acme", **options):
    """The version that was applied, and the completion."""
    with gateway.openai(session, key) as agent:
        raw = agent.chat.completions.with_raw_response.create(model=model, messages=messages, max_tokens=20, **options)
        return int(raw.headers.get("X-Remory-Version", 0)), raw.parse()


def steps_within(upstream, share):
    def size(num_steps):
        return len(assemble(upstream.tokenizer, conversation(num_steps))[0])

    return next(num_steps for num_steps in range(100) if size(num_steps + 1) > share * upstream.context_tokens)


def test_the_openai_client_carries_a_conversation_to_three_times_the_context(gateway, upstream, client, session):
    messages = conversation(0)
    while len(assemble(upstream.tokenizer, messages)[0]) <= 3 * upstream.context_tokens:
        messages += [assistant("Next."), report(len(messages))]
        version, completion = ask(gateway, session, messages, logprobs=True)
        assert upstream.answered[-1]["body"]["messages"][-1] == messages[-1]

    context = client.fetch(session, version=version).apply(messages)
    with torch.no_grad():
        expected = upstream.model(**context.for_transformers(upstream.model, upstream.tokenizer)).logits[0, -1]
    assert version > 1
    assert upstream.answered[-1]["num_rows"] > 0
    chosen = completion.choices[0].logprobs.content[0]
    assert chosen.logprob == pytest.approx(float(expected.log_softmax(-1).max()), abs=1e-4)


def test_sessions_run_side_by_side_on_replicas_that_take_turns(gateway, text_replica, upstream):
    def run(session):
        replicas = [gateway, text_replica]
        return [ask(replicas[step % 2], session, conversation(step, task=session))[0] for step in range(num_steps)]

    num_steps, sessions = steps_within(upstream, 2), [f"side-by-side-{index}" for index in range(4)]
    with ThreadPoolExecutor(len(sessions)) as pool:
        versions = list(pool.map(run, sessions))

    assert all(each == sorted(each) and each[-1] > 0 for each in versions)
    assert all(sum(session.encode() in each["raw"] for session in sessions) == 1 for each in upstream.requests)


def test_past_the_threshold_it_compacts_in_the_background_and_keeps_forwarding(gateway, upstream, client, session):
    waits, long = gateway.count("waited"), conversation(steps_within(upstream, 0.95))

    assert ask(gateway, session, conversation(1))[0] == 0
    assert gateway.http().get(f"/v1/sessions/{session}/search?query=x").status_code == 404
    assert ask(gateway, session, long)[0] == 0
    assert upstream.requests[-1]["body"]["messages"] == long
    wait_until(lambda: client.fetch(session))
    assert ask(gateway, session, long)[0] == 1
    assert gateway.count("waited") == waits


def test_the_upstreams_count_spares_a_compaction_that_the_estimate_would_begin(gateway, upstream, client, session):
    submitted, messages = gateway.count("submitted"), conversation(0)
    while len(assemble(upstream.tokenizer, messages)[0]) < 0.6 * upstream.context_tokens:
        messages += [assistant("Next."), user("statement " * 30)]
        ask(gateway, session, messages)

    assert gateway.count("submitted") == submitted
    ask(gateway, f"{session}-uncounted", messages)
    wait_until(lambda: client.fetch(f"{session}-uncounted"))


@pytest.mark.parametrize(("model", "share"), [("alias", 1.1), ("alias", 6), ("unmeasured", 2)])
def test_a_request_that_would_overflow_waits_and_then_succeeds(gateway, upstream, model, share):
    messages = conversation(steps_within(upstream, share))
    version, completion = ask(gateway, f"overflow-{model}-{share}", messages, model)

    assert version >= 1
    assert completion.usage.prompt_tokens < upstream.context_tokens
    assert len(upstream.requests) == (1 if share == 6 else 2)


def test_after_a_rewind_or_an_edit_only_a_version_of_that_history_is_applied(gateway, upstream, client, session):
    first = client.compact(session, conversation(6), budget=700).result(100)
    client.compact(session, conversation(12), budget=700).result(100)
    edited = conversation(4)
    edited[3] = user("Something else.")

    assert ask(gateway, session, conversation(12))[0] == 2
    assert ask(gateway, session, conversation(7))[0] == 1
    assert ask(gateway, session, [*first.apply(conversation(12)).messages, assistant("Next."), user("On.")])[0] == 2
    assert ask(gateway, session, edited)[0] == 0
    assert upstream.requests[-1]["body"]["messages"] == edited
    assert ask(gateway, session, conversation(6), key="key-of-zenith")[0] == 0


@pytest.fixture(scope="module")
def folded(client):
    client.compact("folded", conversation(8), tools=TOOLS, budget=900).result(100)
    return conversation(8)


def test_soft_tokens_go_to_the_actor_under_any_name_and_to_no_other_model(gateway, upstream, actor, folded):
    for model in (actor, "alias", "house", "other", "unknown"):
        assert ask(gateway, "folded", folded, model, tools=TOOLS)[0] == 1

    assert [each["num_rows"] > 0 for each in upstream.requests] == [True, True, True, False, False]


def test_another_replica_in_text_only_mode_sends_plain_messages(text_replica, upstream, client, folded):
    assert ask(text_replica, "folded", folded, tools=TOOLS)[0] == 1
    assert upstream.requests[-1]["body"]["messages"] == client.fetch("folded").apply(folded).messages


def test_unknown_fields_tool_calls_and_replies_pass_untouched_but_our_key_does_not(gateway, upstream, folded):
    upstream.script = lambda _: calls(call("c2", "ls"))
    later = [calls(call("c1", "pwd")) | {"content": "", "novel": 1}, result("c1", "/src")]
    extra = {
        "extra_body": {"top_k": 3, "novel": {"a": [None]}},
        "extra_headers": {"X-Trace": "t", "X-Own": "key-of-acme"},
        "extra_query": {"api-version": "2&x=é", "key": "key-of-acme"},
    }
    version, completion = ask(gateway, "folded", [*folded, *later], tools=TOOLS, **extra)
    body, headers = upstream.requests[-1]["body"], upstream.requests[-1]["headers"]

    assert (version, body["messages"][-2:]) == (1, later)
    assert (
        body == {"model": "alias", "messages": body["messages"], "max_tokens": 20, "tools": TOOLS} | extra["extra_body"]
    )
    assert (headers["Authorization"], headers["X-Trace"]) == ("Bearer key-of-upstream", "t")
    assert "key-of-acme" not in str(headers)
    assert upstream.requests[-1]["path"] == "/v1/chat/completions?api-version=2%26x%3D%C3%A9"
    assert "X-Remory-Session" not in headers
    assert (completion.choices[0].message.tool_calls[0].to_dict(), completion.novel) == (call("c2", "ls"), [1.5])


@pytest.mark.parametrize("headers", [{}, {"X-Remory-Session": "bytes"}])
@pytest.mark.parametrize(
    ("body", "status"),
    [
        ('{ "model":"alias", "temperature": 1.50, "messages": [{"role": "user", "content": "é"}] }', 200),
        ('{"model": "alias", "messages": [{"role": "user", "content": "Hi."}, {"role": "new", "content": ""}]}', 200),
        ('{"model": "alias", "max_tokens": 9000, "messages": [{"role": "user", "content": "Hello."}]}', 400),
        ('{"model": "alias"}', 400),
        ("{", 400),
    ],
)
def test_without_a_memory_the_very_bytes_go_up_and_the_upstreams_answer_comes_back(
    http, upstream, headers, body, status
):
    reply = http.post("/v1/chat/completions", content=body.encode(), headers=headers)

    assert [each["raw"] for each in upstream.requests] == [body.encode()]
    assert (reply.status_code, reply.headers["X-Request-Id"]) == (status, "upstream-1")
    assert status == 200 or reply.json()["error"]["type"] == "BadRequestError"


def test_a_system_prompt_that_cannot_fit_gets_the_upstreams_own_error(gateway, upstream, session):
    with pytest.raises(openai.BadRequestError, match="maximum context length is 1500"):
        ask(gateway, session, [{"role": "system", "content": report(1, lines=200)["content"]}, user("Go.")])


def test_the_reserved_string_never_reaches_the_upstream(gateway, upstream, folded):
    tools = json.loads(json.dumps(TOOLS).replace("Runs", "<prompt_embeds>"))
    hidden = call("c1", "<prompt_embeds>")
    hidden["function"]["arguments"] = hidden["function"]["arguments"].replace("<", "\\u003c")
    later = [calls(hidden), result("c1", "<prompt_embeds>")]

    assert ask(gateway, "reserved", [user("<prompt_embeds>"), *later], tools=tools)[0] == 0
    assert ask(gateway, "folded", [*folded, *later], tools=tools)[0] == 1
    assert ask(gateway, "folded", [*folded, *later], "other", tools=tools)[0] == 1


def test_a_stream_arrives_as_it_is_written_and_hanging_up_stops_the_upstream(gateway, upstream, folded):
    upstream.may_finish.clear()
    upstream.script = lambda _: calls(call("c2", "ls"))
    with gateway.openai("folded").chat.completions.create(model="alias", messages=folded, stream=True) as stream:
        assert next(stream).choices[0].delta.tool_calls[0].function.name == "run"

    assert upstream.was_cut_off.wait(60)
    assert upstream.requests[-1]["num_rows"] > 0


def test_the_upstreams_models_are_listed(gateway):
    assert "alias" in [model.id for model in gateway.openai(None).models.list()]


@pytest.mark.parametrize(("service", "hangs"), [("redis_url", False), ("s3_endpoint_url", True)])
def test_with_compaction_down_requests_that_fit_go_through(settings, upstream, session, service, hangs):
    with dead_port(hangs=hangs) as port:
        address = f"{'redis' if service == 'redis_url' else 'http'}://127.0.0.1:{port}"
        with serving(**settings | {service: address}, proxy_wait_s=1) as gateway:
            assert ask(gateway, session, conversation(steps_within(upstream, 0.95)))[0] == 0
            assert gateway.http().get("/readyz").raise_for_status().json()["status"] == "degraded"
            with pytest.raises(openai.InternalServerError, match="too long for the model") as caught:
                ask(gateway, session, conversation(steps_within(upstream, 1.5)))

    assert (caught.value.status_code, caught.value.response.headers["Retry-After"]) == (503, "5")


def test_a_compaction_that_is_late_goes_on_and_serves_the_retry(settings, upstream, client, session):
    messages = conversation(steps_within(upstream, 6))
    with serving(**settings, proxy_wait_s=0) as gateway:
        with pytest.raises(openai.InternalServerError, match="not ready after 0 s"):
            ask(gateway, session, messages)
        wait_until(lambda: client.fetch(session))

        assert ask(gateway, session, messages)[0] == 1


def test_no_job_is_added_while_one_is_under_way_and_an_overflow_waits_for_that_one(gateway, upstream, client, session):
    long = conversation(steps_within(upstream, 0.95))
    job, submitted = unqueued_job(client, session, long[:-2]), gateway.count("submitted")

    assert [ask(gateway, session, long)[0] for _ in range(3)] == [0, 0, 0]
    assert ask(gateway, session, conversation(steps_within(upstream, 1.15)))[0] == 1
    assert (job.state().version, gateway.count("submitted")) == (1, submitted)


def test_an_upstream_that_is_down_is_a_502(settings):
    with (
        dead_port() as port,
        serving(**settings | {"upstream_url": f"http://127.0.0.1:{port}/v1"}) as gateway,
        pytest.raises(openai.InternalServerError, match=r"502.*the upstream did not answer"),
    ):
        ask(gateway, "s", [user("Hello.")])


@pytest.mark.parametrize("route", ["/v1/embeddings", "/v1/completions"])
def test_embeddings_and_plain_completions_pass_through_with_the_upstreams_key(http, upstream, route):
    body = '{"model": "alias",  "input": "Fähre", "prompt": "Fähre"}'.encode()

    reply = http.post(route, content=body, headers={"X-Remory-Session": "unused"})

    (request,) = upstream.requests
    assert (request["path"], request["raw"]) == (route, body)
    assert request["headers"]["Authorization"] == "Bearer key-of-upstream"
    assert (reply.status_code, reply.json()) == (200, {"answered": route})


def test_an_upstream_that_refuses_soft_tokens_gets_text_from_then_on(settings, upstream, folded):
    def without_the_flag(body):
        if "prompt_embeds" in json.dumps(body):
            raise RefusedError("You must set `--enable-prompt-embeds` to input `prompt_embeds`.")

    upstream.script = without_the_flag
    with serving(**settings) as gateway:
        assert [ask(gateway, "folded", folded, tools=TOOLS)[0] for _ in range(2)] == [1, 1]
        assert gateway.count("soft_tokens_refused") == 1
        assert "--enable-prompt-embeds" in gateway.log.read_text()

    assert [each["num_rows"] > 0 for each in upstream.requests] == [True, False, False]
