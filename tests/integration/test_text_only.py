"""Asking for text only, and what soft tokens may cost the text."""

import asyncio
import json

import pytest

import remory
from remory.client.memory import stored_memory_of
from remory.engine.metrics import TOKENS
from tests.support.histories import call, calls, history, result, steps, user
from tests.support.metrics import engine_metrics
from tests.support.stack import Stack

BUDGET = 900


def manifest_of(memory):
    return stored_memory_of(memory).manifest


def compact(client, session, messages, budget=BUDGET, **options):
    return client.compact(session, messages, budget=budget, **options).result(timeout=120)


def test_no_room_is_kept_for_soft_tokens_when_a_long_result_is_only_shortened(client, session):
    rows = "\n".join(f"row {number} has value {number**3:x}" for number in range(400))
    messages = [*history(0), calls(call("a", "cat rows")), result("a", rows)]

    memory = compact(client, session, messages)

    assert len(memory.soft_tokens) == 0
    assert memory.context_tokens > 0.85 * BUDGET


def test_text_only_skips_the_encoder_and_gives_text_the_whole_budget(stack, client, session):
    before = engine_metrics(stack, kind="read")[TOKENS]
    text = manifest_of(compact(client, session, history(30), soft_tokens=False))
    after = engine_metrics(stack, kind="read")[TOKENS]
    mixed = manifest_of(compact(client, f"{session}-mixed", history(30)))

    assert before == after < engine_metrics(stack, kind="read")[TOKENS]
    assert (text.soft_tokens.count, text.notes) == (0, {})
    assert 0.9 * BUDGET < text.context_tokens <= BUDGET
    assert text.context_tokens > mixed.context_tokens - mixed.soft_tokens.count


def test_the_async_client_can_ask_for_text_only(stack, session):
    async def compact_as_text():
        client = remory.AsyncClient(**stack.connection)
        job = await client.compact(session, history(20), budget=BUDGET, soft_tokens=False)
        return await job.result(timeout=120)

    manifest = manifest_of(asyncio.run(compact_as_text()))

    assert manifest.fold is not None
    assert manifest.soft_tokens.count == 0


def test_the_setting_is_a_clients_default_which_an_argument_overrides(stack, session, monkeypatch):
    monkeypatch.setenv("REMORY_SOFT_TOKENS", "false")
    client = stack.client()

    assert len(compact(client, session, history(20)).soft_tokens) == 0
    assert len(compact(client, session, history(20), soft_tokens=True).soft_tokens) > 0


def test_a_worker_with_the_setting_makes_no_soft_tokens_and_says_why(idle, monkeypatch):
    job = idle.client().compact("s", history(20), budget=BUDGET)
    monkeypatch.setenv("REMORY_SOFT_TOKENS", "false")

    idle.work()

    manifest = manifest_of(job.result(timeout=0))
    assert manifest.soft_tokens.count == 0
    assert manifest.context_tokens > 0.9 * BUDGET
    assert "REMORY_SOFT_TOKENS" in manifest.notes["text_only"]


@pytest.mark.parametrize(("flags", "setting"), [(["--text-only"], {}), ([], {"soft_tokens": "false"})])
def test_the_command_asks_a_running_stack_for_text_only(stack, session, flags, setting):
    shell = Stack(stack.home, **stack.settings, **setting)

    shown = shell.json("compact", "-", "--session", session, "--budget", BUDGET, *flags, input=json.dumps(history(20)))

    assert (shown["num_soft_tokens"], shown["source_tokens"], shown["notes"]) == (0, 0, {})
    assert shown["context_tokens"] < shown["history_tokens"]


def test_a_choice_that_is_no_boolean_is_refused(client, session):
    with pytest.raises(remory.InvalidInputError, match="soft_tokens must be True or False"):
        client.compact(session, history(1), soft_tokens="false")


def test_a_session_can_go_from_soft_tokens_to_text_and_back(client, session):
    first = manifest_of(compact(client, session, history(20)))
    second = manifest_of(compact(client, session, history(30), soft_tokens=False))
    third = manifest_of(compact(client, session, history(40)))

    assert [each.soft_tokens.count > 0 for each in (first, second, third)] == [True, False, True]
    assert (second.parent, third.parent) == (1, 2)
    # The first version's rows lack what only the second folded.
    assert third.soft_tokens.built_from == "history"
    assert third.soft_tokens.source_tokens > 2 * first.soft_tokens.source_tokens
    assert max(second.context_tokens, third.context_tokens) <= BUDGET


@pytest.mark.parametrize("choices", [(True, False), (False, True)])
def test_one_history_that_is_queued_both_ways_gives_each_caller_what_it_asked_for(idle, choices):
    jobs = [idle.client().compact("s", history(20), budget=BUDGET, soft_tokens=choice) for choice in choices]

    while idle.work():
        pass

    assert tuple(len(job.result(timeout=0).soft_tokens) > 0 for job in jobs) == choices
    assert (idle.client().fetch("s").version, idle.depth()) == (2, 0)


def test_soft_tokens_never_push_out_a_once_only_action_an_open_failure_or_the_request(client, session):
    messages = [
        *history(3),
        calls(call("push", "git push origin release-7")),
        result("push", "release-7 -> release-7\nExit code: 0"),
        calls(call("make", "make tides")),
        result("make", "Error: no rule for tides\nExit code: 2"),
        *steps(3, 6),
        user("Now write the totals to drafts/frost.txt."),
        *steps(6, 20),
    ]
    essentials = ("git push origin release-7", "make tides", "drafts/frost.txt")

    def outcome(budget, soft_tokens):
        memory = compact(client, f"{session}-{budget}-{soft_tokens}", messages, budget, soft_tokens=soft_tokens)
        context = json.dumps(memory.apply(messages).messages)
        return [each for each in essentials if each in context], len(memory.soft_tokens)

    for budget in (350, 500, 800):
        kept_as_text, _ = outcome(budget, soft_tokens=False)
        kept, num_rows = outcome(budget, soft_tokens=True)
        assert kept == kept_as_text, f"at a budget of {budget}"
    assert kept == list(essentials)
    assert num_rows > 0
