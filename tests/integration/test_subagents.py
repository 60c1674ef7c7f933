"""Sub-agents in their parent's context, soft tokens and search; and contexts of other sessions."""

import numpy as np
import pytest

import remory
from remory.client.memory import stored_memory_of
from remory.context.fold import message_gist
from remory.context.notes.note import Section
from remory.history.messages import text_of
from remory.settings import WorkerSettings
from tests.support.histories import assistant, call, calls, history, result, steps, user
from worker.retention import apply_retention

BUDGET = 1500
KEY = "sk-" + "a1B2" * 8
HELPER = [
    *history(1, "Find the tide tables."),
    calls(call("x", "curl https://tides.example.org/holm.csv")),
    result("x", "curl: (22) The requested URL returned error: 404 quince3x"),
    *steps(1, 24),
    assistant(f"The tables are in /srv/holm.csv. The key was {KEY}."),
]
PARENT = history(24)
RULE = 'Never revert "Fix rounding" (#4512)\n#812 is the ticket for that.'


def compacted(idle, session, messages, **options):
    job = idle.client().compact(session, messages, **{"budget": BUDGET} | options)
    while idle.work():
        pass
    return job.result(60)


def text(memory, messages):
    return "\n".join(map(text_of, memory.apply(messages).messages))


@pytest.fixture
def client(idle):
    compacted(idle, "helper", HELPER, summary="The mirror at Holm is gone.")
    return idle.client()


@pytest.mark.parametrize("messages", [PARENT, history(1)], ids=["long parent", "parent that fits"])
def test_a_parent_gets_the_summary_reply_ledger_and_soft_tokens_within_its_budget(idle, client, messages):
    alone = compacted(idle, "alone", messages)

    memory = compacted(idle, "parent", messages, subagents=["helper"])

    theirs = text(memory, messages).partition(Section.SUBAGENTS.value)[2]
    for words in ("The mirror at Holm is gone.", "/srv/holm.csv", "404", "(#1000005)"):
        assert words in theirs
    assert KEY not in text(memory, messages)
    assert memory.apply(messages).messages[-1] == messages[-1]
    assert memory.context_tokens <= memory.budget == BUDGET
    assert [entry["subagent"] for entry in memory.ledger if entry["status"] == "failed"] == ["helper"]
    assert len(memory.soft_tokens) > 0
    assert not np.array_equal(memory.soft_tokens, alone.soft_tokens)


def test_a_parent_that_fits_keeps_every_message_of_its_own(idle, client):
    messages = history(2)

    memory = compacted(idle, "parent", messages, subagents=["helper"], soft_tokens=False)

    assert list(map(message_gist, memory.apply(messages).messages[-4:])) == list(map(message_gist, messages[2:]))
    assert "shortened" not in memory.summary


def test_a_subagent_stays_through_later_compactions_retention_and_its_own_deletion(idle, client):
    first = compacted(idle, "parent", PARENT, subagents=["helper"])
    client.delete("helper")
    apply_retention(idle.bucket, idle.queue, WorkerSettings(orphan_age_s=0), print)
    longer = [*first.apply(PARENT).messages, *steps(24, 40)]

    later = compacted(idle, "parent", longer)
    rewound = compacted(idle, "parent", history(30, "Another task."))

    assert "Holm is gone" in text(later, longer)
    assert stored_memory_of(later).manifest.soft_tokens.built_from == "parent"
    assert "Holm is gone" in text(rewound, history(30, "Another task."))
    assert client.fork("parent", "fork").ledger == rewound.ledger
    for session in ("parent", "fork"):
        (hit, *_) = client.search(session, "quince3x")
        assert (hit.subagent, hit.position, hit.exact) == ("helper", 1_000_005, True)
        assert client.read(session, hit.position) == HELPER[5]


@pytest.mark.parametrize("who_names_it", ["parent", "second"])
def test_a_credential_that_one_agent_names_is_masked_where_another_has_it_bare(idle, client, who_names_it):
    password = "Zx81QmT7vK29pLw4"
    named = [calls(call("e", "env")), result("e", f"DB_PASSWORD={password}")]
    bare = [calls(call("b", f"login {password}")), result("b", f"Error: {password} has expired")]
    own, theirs = (named, bare) if who_names_it == "parent" else (bare, named)
    compacted(idle, "second", [*history(1, "Log in."), *theirs, *steps(1, 24), assistant(f"I used {password}.")])
    messages = [*history(1), *own, *steps(1, 24)]

    memory = compacted(idle, "parent", messages, subagents=["second"])

    assert "has expired" in text(memory, messages)
    assert password not in text(memory, messages) + str(memory.ledger)
    assert ("subagents_credentials" in memory.notes) == (who_names_it == "parent")


def test_a_handover_note_masks_a_credential_that_a_later_subagent_names(idle, client):
    password = "Zx81QmT7vK29pLw4"
    check = [calls(call("b", f"pytest --login {password}")), result("b", "3 passed") | {"exit_code": 0}]
    messages = [*history(1), *check, *steps(1, 24)]
    compacted(idle, "parent", messages)
    client.handover("parent", repository="shop")
    assert password in client.handover(repository="shop").text
    named = [calls(call("e", "env")), result("e", f"DB_PASSWORD={password}")]
    compacted(idle, "second", [*history(1, "Log in."), *named, *steps(1, 24)])

    compacted(idle, "parent", messages, subagents=["second"])

    for note in (client.handover("parent"), client.handover(repository="shop")):
        assert "pytest --login" in note.text
        assert password not in note.text


def test_a_later_job_that_overtakes_the_one_with_the_subagents_still_has_them(idle, client):
    overtaken = client.compact("parent", PARENT, budget=BUDGET, subagents=["helper"])

    memory = compacted(idle, "parent", history(25))

    assert overtaken.status() == "superseded"
    assert "Holm is gone" in text(memory, history(25))


def test_naming_a_subagent_again_is_the_same_job_and_without_it_another(idle, client):
    compacted(idle, "parent", PARENT)
    compacted(idle, "parent", PARENT, subagents=["helper"])

    assert compacted(idle, "parent", PARENT, subagents=("helper", "helper")).version == 2
    assert len([key for key in idle.objects() if "/subagents/" in key]) == 1


def test_twins_and_a_subagents_own_subagents_are_all_taken_in(idle, client):
    client.fork("helper", "twin")
    compacted(idle, "middle", history(3, "Delegate."), subagents=["helper", "twin"])

    compacted(idle, "parent", PARENT, subagents=["middle"])

    assert {hit.subagent for hit in client.search("parent", "quince3x")} == {"helper", "twin"}


def test_an_id_that_is_used_again_is_another_subagent_unless_it_only_went_on(idle, client):
    compacted(idle, "parent", PARENT, subagents=["helper"])
    for messages in ([*HELPER, *steps(30, 31)], history(2, "Something else.")):
        compacted(idle, "helper", messages)
        memory = compacted(idle, "parent", PARENT, subagents=["helper"])

    assert [hit.position for hit in client.search("parent", "quince3x") if hit.exact] == [2_000_005]
    assert [entry["position"] for entry in memory.ledger if entry["status"] == "failed"] == [2_000_005]
    assert client.read("parent", 1_000_005) == HELPER[5]
    assert client.read("parent", 3_000_001)["content"] == "Something else."


def test_a_subagent_that_comes_both_by_name_and_within_another_is_copied_once(idle, client):
    compacted(idle, "middle", history(3, "Delegate."), subagents=["helper"])

    for _ in range(2):
        compacted(idle, "parent", PARENT, subagents=["helper", "middle"])

    assert len([key for key in idle.objects() if "/parent/" in key and "/subagents/" in key]) == 2


def test_the_models_tools_search_and_read_a_subagent(idle, client):
    compacted(idle, "parent", PARENT, subagents=["helper"])

    found = client.call_tool("parent", {"name": "search_raw_history", "arguments": {"query": "quince3x"}})
    read = client.call_tool("parent", {"name": "read_raw_history", "arguments": {"position": 1_000_005}})
    beyond = client.call_tool("parent", {"name": "read_raw_history", "arguments": {"position": 1_000_999}})

    assert "[message 1000005, a sub-agent's tool" in found
    assert "quince3x" in read
    assert beyond.startswith("Error")


@pytest.mark.parametrize(
    ("tenant", "subagents", "cause"),
    [
        ("zenith", ["helper"], "no session 'helper'"),
        ("default", ["helper", "busy"], "still being compacted"),
        ("default", ["parent"], "its own sub-agent"),
        ("default", "helper", "must be a list"),
        ("default", [str(number) for number in range(17)], "at most 16"),
    ],
)
def test_a_subagent_that_cannot_be_folded_is_refused_and_nothing_is_stored(idle, client, tenant, subagents, cause):
    client.compact("busy", PARENT)
    before = idle.objects()

    with pytest.raises(remory.InvalidInputError, match=cause):
        idle.client(tenant=tenant).compact("parent", PARENT, subagents=subagents)
    assert idle.objects() == before


def test_a_context_under_a_new_id_is_never_quoted_as_the_user_or_with_its_old_positions(idle, client):
    messages = [*HELPER[:6], user(RULE), *HELPER[6:]]
    context = compacted(idle, "old", messages, budget=900).apply(messages).messages
    assert "(#5)" in text_of(context[3])
    longer = [*context, user("Now chart the tides, please."), *steps(30, 70)]

    memory = compacted(idle, "new", longer, budget=3000, soft_tokens=False)

    fold = stored_memory_of(memory).manifest.fold
    assert fold.instructions == f"{Section.USER.value}\n- Now chart the tides, please."
    assert RULE in fold.summary
    assert "404" in fold.summary
    assert "(#5)" not in text(memory, longer)
