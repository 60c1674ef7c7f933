"""Conversations that name no session, system prompts that change, and an upstream that counts otherwise."""

import json

from redis import Redis

from tests.support.agents import audit
from tests.support.gateway import dead_port, serving
from tests.support.histories import assistant, user
from tests.support.paths import DATA
from tests.support.scripted_model import prompt_of
from tests.support.stack import wait_until


def ask(gateway, messages, key="key-of-acme", **headers):
    """The session, and the version that was applied."""
    with gateway.http(key) as http:
        reply = http.post("/v1/chat/completions", json={"model": "model", "messages": messages}, headers=headers)
    reply.raise_for_status()
    return reply.headers["X-Remory-Session"], int(reply.headers.get("X-Remory-Version", 0))


def test_a_conversation_keeps_its_session_on_any_replica_and_the_header_wins(chat_only, native, client, session):
    replicas = [chat_only[0], native[0]]

    answers = [ask(replicas[step % 2], audit(session, 2 * step)) for step in range(10)]

    (found,) = {name for name, _ in answers}
    assert client.read(found, 1) == user(session)
    assert answers[-1][1] > 0
    assert ask(replicas[0], audit(session, 18))[0] == found
    assert ask(replicas[0], audit(session, 1), **{"X-Remory-Session": "named"})[0] == "named"
    assert ask(replicas[0], audit(session, 19), key="key-of-zenith")[0] != found


def test_runs_that_open_with_the_same_words_never_get_each_others_memory(chat_only, client, session):
    gateway, upstream = chat_only
    names = {"code-plum-17": [], "code-pear-42": []}

    for step in range(0, 20, 2):
        for secret, found in names.items():
            found.append(ask(gateway, audit(session, step, secret))[0])

    plum, pear = (set(found[1:]) for found in names.values())
    assert (len(plum), len(pear), plum & pear) == (1, 1, set())
    assert not any(all(secret in prompt_of(body) for secret in names) for body in upstream.answered)
    assert "code-pear-42" in client.read(pear.pop(), 3)["content"]


def test_a_rewind_and_a_sub_agent_get_sessions_of_their_own(chat_only, session):
    gateway, upstream = chat_only
    parent, _ = ask(gateway, audit(session, 16))
    ask(gateway, [*audit(session, 17), assistant("Next."), user("The abandoned idea.")])

    rewound, _ = ask(gateway, [*audit(session, 16), assistant("Other."), user("A new idea.")])
    assert "abandoned" not in prompt_of(upstream.answered[-1])
    sub_agent, _ = ask(gateway, audit(session, 0, system="You are a helper."))
    goes_on = [*audit(session, 17), assistant("Next."), user("The abandoned idea."), assistant("So."), user("On.")]

    assert len({parent, rewound, sub_agent}) == 3
    assert ask(gateway, goes_on) == (parent, 1)


def test_a_reminder_that_the_agent_drops_again_does_not_lose_the_session(chat_only, session):
    gateway, _ = chat_only

    names = [ask(gateway, [*audit(session, step), user(f"It is {step} o'clock.")])[0] for step in range(5)]

    assert len(set(names[1:])) == 1


def test_runs_that_share_example_turns_are_told_apart_from_their_first_call(chat_only, session):
    gateway, _ = chat_only
    runs = [[*audit(session, 2), user(task)] for task in ("Audit the east.", "Audit the west.")]

    first = [ask(gateway, run)[0] for run in runs]
    second = [ask(gateway, [*run, assistant("Yes."), user("Go on.")])[0] for run in reversed(runs)]

    assert first[0] != first[1]
    assert second == first[::-1]


def test_a_session_that_compacted_is_found_after_redis_has_lost_it(chat_only, native, stack, session):
    found, version = ask(chat_only[0], audit(session, 16, system="It is noon."))
    with Redis.from_url(stack.connection["redis_url"]) as redis:
        redis.delete(*redis.keys("remory:*tip:*"))

    assert ask(native[0], audit(session, 17, system="It is night.")) == (found, version)


def test_with_redis_down_a_conversation_still_gets_its_memory(chat_only, any_agent_settings, session):
    gateway, upstream = chat_only
    found = ask(gateway, audit(session, 16))

    with dead_port() as port:
        settings = any_agent_settings | {"redis_url": f"redis://127.0.0.1:{port}"}
        with serving(**settings, upstream_url=upstream.url) as replica:
            assert ask(replica, audit(session, 17)) == found
            assert ask(replica, audit("Another task.", 1))[1] == 0


def test_a_clock_in_the_system_prompt_costs_no_compaction_and_is_sent_as_it_is(chat_only, client, session):
    gateway, upstream = chat_only
    answers = []
    for step in range(16, 26):
        system = f"It is {step} o'clock. " + "Remember the milk. " * (step % 3)
        answers.append(ask(gateway, audit(session, step, system=system)))
        assert upstream.answered[-1]["messages"][0] == {"role": "system", "content": system}

    (found,) = {name for name, _ in answers}
    assert answers[1][1] == answers[0][1] == 1
    wait_until(lambda: client.fetch(found, version=2))
    assert gateway.http().get(f"/v1/sessions/{found}/memory?version=2").json()["parent"] == 1
    assert client.fetch(found).version <= 4


def test_budgets_follow_the_upstream_when_the_actor_needs_far_more_tokens(chat_only, session):
    gateway, upstream = chat_only
    messages = json.loads((DATA / "field" / "zh-long-policy.json").read_text())["messages"]
    upstream.count = lambda body: len(prompt_of(body)) // 3
    policy = messages[0]["content"]

    answers = [ask(gateway, audit(session, step, system=policy)) for step in range(12, 24)]

    found, version = answers[-1]
    assert gateway.http().get(f"/v1/sessions/{found}/memory").json()["budget"] > upstream.context_tokens
    assert 0 < version < len(answers) * 0.7
    # The room beside the policy is used, and not only the least that a compaction can do with.
    assert upstream.count(upstream.answered[-1]) > upstream.context_tokens / 2


def test_agents_with_their_own_system_prompts_over_one_transcript_keep_their_own_sessions(chat_only, session):
    gateway, _ = chat_only
    personas = ["You serve Alice.", "You serve Bob."]

    rounds = []
    for step in range(1, 5):
        order = personas if step % 2 else personas[::-1]
        rounds.append({system: ask(gateway, audit(session, step, system=system))[0] for system in order})

    assert len(set(rounds[0].values())) == 2
    assert rounds == [rounds[0]] * 4
