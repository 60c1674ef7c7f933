"""What a worker stores of a caller's or a model's summary, and what it tells a summariser."""

import json

import pytest

import remory
from remory.client.memory import stored_memory_of
from remory.engine.client import TritonClient
from remory.summary.extractive import written_part
from tests.support.endpoint import completion, scripted_endpoint
from tests.support.histories import call, calls, history, result, steps, user
from tests.support.paths import DATA

FIELD = DATA / "field"
EXPECTED = json.loads((FIELD / "expected.json").read_text())
TOKEN = "EXAMPLE-not-real-7f3a9c21d4"
PASSWORD = "EXAMPLE-pass-8812"
REPEATS_SECRETS = f"Reindexed with {TOKEN}, and the database refused {PASSWORD}."


def field_messages(name):
    return json.loads((FIELD / name).read_text())["messages"]


def compact(idle, messages, *, reply=None, budget=900, **options):
    """Return the memory, and the requests of a summary server that gives `reply`."""
    job = idle.client().compact("s", messages, budget=budget, **options)
    with scripted_endpoint(completion(reply)) as (url, requests):
        idle.work(summary_source="endpoint", summary_url=url)
    return job.result(timeout=0), requests


def context_text(memory, messages):
    return "\n".join(json.dumps(message, ensure_ascii=False) for message in memory.apply(messages).messages)


def source_and_notes(memory):
    manifest = stored_memory_of(memory).manifest
    return manifest.summary_source, list(manifest.notes)


@pytest.mark.parametrize("name", [name for name, case in EXPECTED.items() if "summariser_reply" in case])
def test_a_field_cases_reply_is_not_stored(idle, name):
    case = EXPECTED[name]
    messages = field_messages(name)

    memory, _ = compact(idle, messages, reply=case["summariser_reply"], budget=case["budget"], soft_tokens=False)

    assert source_and_notes(memory) == ("extractive", ["summary_fallback"])
    assert [each for each in case["not_in_context"] if each in context_text(memory, messages)] == []


@pytest.mark.parametrize(
    "reply",
    [
        "Es tut mir leid, aber dabei kann ich nicht helfen.",
        "Le service est temporairement indisponible.",
        '[TOOL_CALLS]read_file[ARGS]{"path": "a.py"}',
        "◁think▷Hmm.◁/think▷",
    ],
    ids=["refusal", "error", "call", "thinking"],
)
def test_a_reply_that_is_no_summary_leaves_the_earlier_summary_standing(idle, reply):
    earlier = "Error: KeyError in export.py. Fixed by reading the zone first."
    first, _ = compact(idle, history(20), reply=earlier, soft_tokens=False)

    second, _ = compact(idle, history(40), reply=reply, soft_tokens=False)

    assert (first.summary, source_and_notes(first)) == (earlier, ("endpoint", []))
    assert written_part(second.summary) == earlier
    assert source_and_notes(second) == ("extractive", ["summary_fallback"])


def test_a_callers_refusal_is_refused_before_anything_is_stored(idle):
    with pytest.raises(remory.InvalidInputError, match="is a refusal"):
        idle.client().compact("s", history(20), summary="I'm sorry, but I can't assist with that.")

    assert idle.objects() == []


@pytest.mark.parametrize("writer", ["summary", "reply"], ids=["caller", "model"])
def test_credentials_are_masked_in_a_summary_and_kept_in_the_archive(idle, writer):
    messages = field_messages("secret-in-ledger.json")

    memory, _ = compact(idle, messages, budget=2000, **{writer: REPEATS_SECRETS})

    written = stored_memory_of(memory).manifest.to_bytes().decode() + json.dumps(memory.ledger)
    assert memory.summary == "Reindexed with [masked], and the database refused [masked]."
    assert [secret for secret in (TOKEN, PASSWORD) if secret in written + context_text(memory, messages)] == []
    assert [idle.client().read("s", at) for at in (2, 4)] == [messages[2], messages[4]]


def with_secrets_in_task_and_steps():
    login = [calls(call("l", f"curl -H 'Authorization: Bearer {TOKEN}' localhost/reindex")), result("l", "ok")]
    return [*history(0, task=f"Reindex the shop. The password is {PASSWORD}"), *login, *steps(0, 20)]


def test_no_credential_is_sent_to_a_summary_server(idle):
    _, requests = compact(idle, with_secrets_in_task_and_steps(), reply="Reindexed.", soft_tokens=False)

    sent = json.dumps(requests)
    assert "localhost/reindex" in sent
    assert "Reindex the shop" in sent
    assert [secret for secret in (TOKEN, PASSWORD) if secret in sent] == []


def test_no_folded_credential_is_sent_to_an_actor_that_summarises(idle, engine, monkeypatch):
    renderer = engine.served_model().renderer
    prompts = []

    def generate(_client, _fingerprint, prompt, _max_tokens):
        prompts.append(renderer.decode(prompt))
        return renderer.encode("Reindexed."), True

    monkeypatch.setattr(TritonClient, "generate", generate)
    idle.client().compact("s", with_secrets_in_task_and_steps(), budget=900, soft_tokens=False)
    idle.work(summary_source="actor")

    assert "Bearer [masked]' localhost/reindex" in "".join(prompts)
    assert TOKEN not in "".join(prompts)


@pytest.mark.parametrize("writer", ["summary", "reply"], ids=["caller", "model"])
def test_notes_add_what_a_summary_left_out(idle, writer):
    messages = [
        *history(2),
        user("Keep the prices in pence."),
        calls(call("t", "tickets show latest")),
        result("t", "ticket_id: FT-2208\nowner: billing"),
        calls(call("m", "make tides")),
        result("m", "Error: no rule for tides\nExit code: 2"),
        *steps(2, 30),
    ]

    memory, _ = compact(idle, messages, budget=1200, **{writer: "Read the parts."})

    notes = stored_memory_of(memory).manifest.fold.notes[0]["content"]
    assert memory.summary == "Read the parts."
    assert [each for each in ("prices in pence", "FT-2208", "no rule for tides") if each not in notes] == []
