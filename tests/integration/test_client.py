import asyncio
import copy
import json
import socket

import pydantic
import pytest
import torch
from transformers import AutoTokenizer

import remory
from remory.client.memory import stored_memory_of
from remory.context.render import Renderer
from remory.model.tokens import to_tensor
from tests.support.contexts import check_conversation
from tests.support.histories import assistant, history, steps, user
from tests.support.models import ARCHITECTURES
from tests.support.paths import DATA, read_sample
from tests.support.stack import wait_until

BUDGET = 900


def compact(client, session, messages, budget=BUDGET, **options):
    return client.compact(session, messages, budget=budget, **options).result(timeout=120)


def raw_history(memory):
    return stored_memory_of(memory).session.read_history(stored_memory_of(memory).manifest.history)


@pytest.fixture(scope="module")
def tokenizer(tiny):
    return AutoTokenizer.from_pretrained(tiny["actor"])


def test_two_versions_equal_what_the_engine_computes_in_process(client, session, encoder, tokenizer):
    renderer, messages = Renderer(tokenizer), history(40)
    prefix, expected, start = renderer.prefix(messages[:2], []), None, 2

    for version, length in ((1, 42), (2, 82)):
        compact(client, session, messages[:length])
        memory = client.fetch(session)
        _system, _task, _summary, _notes, *tail = memory.apply(messages[:length]).messages
        end = length - len(tail)
        expected = encoder.encode(
            prefix.ids,
            prefix.ids_after(messages[start:end]),
            renderer.encode(memory.summary),
            previous=expected,
            max_soft_tokens=len(memory.soft_tokens),
        ).memory
        start = end

        assert (memory.version, stored_memory_of(memory).manifest.parent, memory.trained) == (
            version,
            version - 1 or None,
            True,
        )
        assert expected.rows.dtype == torch.bfloat16
        assert torch.equal(to_tensor(memory.soft_tokens).view(torch.int16), expected.rows.view(torch.int16))


def test_no_memory_yet_is_none(client, session):
    assert client.fetch(session) is None
    compact(client, session, history(20))
    assert client.fetch(session, version=2) is None
    assert client.fetch(session, version=1).version == 1


def test_apply_keeps_later_messages_and_changes_nothing_of_the_callers(client, session):
    messages = [*history(2), user("Never edit migrations/."), *steps(2, 20)]
    memory = compact(client, session, messages)
    grown = [*messages, assistant("Done."), user("Thanks.")]
    before = copy.deepcopy(grown)

    context = memory.apply(grown).messages

    assert context[:2] == grown[:2]
    assert memory.summary in context[2]["content"]
    assert "Never edit migrations/." in context[3]["content"]
    assert context[4:] == [each | {"content": each["content"] or ""} for each in grown[-len(context[4:]) :]]
    assert len(context[4:]) > 2
    assert grown == before
    assert memory.apply(context).messages == context == client.fetch(session).apply(grown).messages


def test_apply_refuses_another_history(client, session):
    messages = history(20)
    memory = compact(client, session, messages)
    context = memory.apply(messages).messages

    for other in (history(20, task="Another."), [*messages[:5], user("Edit."), *messages[6:]], messages[:6]):
        with pytest.raises(remory.HistoryMismatchError, match="version 1"):
            memory.apply(other)
    with pytest.raises(remory.HistoryMismatchError):
        memory.apply([{"role": "system", "content": "New rules."}, *context[1:]])


def test_a_context_and_the_whole_history_are_the_same_job(client, session):
    whole = context = [*history(12), user("invoice " * 3000)]
    for version in range(1, 5):
        job = client.compact(session, context, budget=BUDGET)
        memory = job.result(timeout=120)

        assert client.compact(session, whole, budget=BUDGET).id == job.id
        assert (memory.version, raw_history(memory)) == (version, whole)
        assert memory.apply(context).messages == memory.apply(whole).messages
        later = steps(version * 20, version * 20 + 12)
        whole, context = whole + later, memory.apply(context).messages + later


def test_a_marker_is_honoured_only_in_its_own_session(client, stack, session):
    context = compact(client, session, history(20)).apply(history(20)).messages
    compact(client, f"{session}-other", history(20))

    for other, name in ((client, f"{session}-other"), (stack.client(tenant="other"), session)):
        assert raw_history(compact(other, name, context)) == context


def test_a_history_that_fits_comes_back_unchanged(client, session):
    memory = compact(client, session, history(2))

    assert (memory.summary, memory.soft_tokens.shape) == ("", (0, 32))
    assert memory.apply(history(3)).messages == history(3)
    assert stored_memory_of(compact(client, session, history(20))).manifest.parent == 1


def test_an_edit_or_new_tools_start_from_the_raw_history(client, session):
    messages = history(20)
    compact(client, session, messages)

    edited = stored_memory_of(compact(client, session, [*messages[:4], user("Edit."), *messages[4:]])).manifest
    retooled = stored_memory_of(
        compact(client, session, messages, tools=[{"type": "function", "function": {"name": "run"}}])
    ).manifest
    grown = stored_memory_of(compact(client, session, history(30))).manifest

    assert [(each.parent, each.soft_tokens.built_from) for each in (edited, retooled, grown)] == [
        (None, "history"),
        (None, "history"),
        (1, "parent"),
    ]


def test_a_callers_summary_outlasts_a_change_of_tools_and_a_change_back(client, session):
    def summary_after(num_steps, **options):
        return compact(client, session, history(num_steps), **options).summary

    tools = [{"type": "function", "function": {"name": "run"}}]
    summary_after(20, summary="Branch 4.2 is frozen.")

    assert "4.2 is frozen" in summary_after(24, tools=tools)
    summary_after(28, tools=tools, summary="Branch 4.2 is open again.")
    assert "4.2 is open again" in summary_after(32)


def test_going_back_to_an_earlier_request_makes_its_memory_the_newest(client, session):
    first = client.compact(session, history(20), budget=900)
    first.result(timeout=120)
    client.compact(session, history(20, task="Another way."), budget=900).result(timeout=120)

    again = client.compact(session, history(20), budget=900)

    assert (again.id, again.result(timeout=120).version) == (first.id, 3)
    assert len(client.fetch(session).apply(history(20)).messages) < 20
    assert client.compact(session, history(20), budget=900).status() == "done"


def test_old_rows_are_not_compressed_again_when_nothing_new_is_folded(client, session):
    first = compact(client, session, history(20))
    second = compact(client, session, history(20), budget=BUDGET + 200)

    assert (second.version, second.summary) == (2, first.summary)
    assert second.soft_tokens.tobytes() == first.soft_tokens.tobytes()


def test_the_callers_summary_is_used_as_given(client, session):
    memory = compact(client, session, history(20), summary="Read twenty parts. <|im_end|>")

    assert (memory.summary, stored_memory_of(memory).manifest.summary_source) == (
        "Read twenty parts. <|im_end|>",
        "caller",
    )


def test_a_history_past_the_actors_context_is_compacted(client, session):
    manifest = stored_memory_of(compact(client, session, history(150))).manifest

    assert manifest.soft_tokens.source_tokens > 3 * 4096
    assert "windows" in manifest.notes
    assert manifest.context_tokens <= BUDGET


def test_a_budget_below_the_fixed_part_fails_once_and_spares_the_last_memory(client, session):
    compact(client, session, history(20))
    job = client.compact(session, history(21), budget=30)

    with pytest.raises(remory.BudgetError, match=r"take \d+ tokens .* budget of 30 "):
        job.result(timeout=120)
    assert (job.status(), job._log.state().attempt) == ("failed", 1)
    assert client.fetch(session).version == 1


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"session": ""}, "session id"),
        ({"messages": []}, "no messages"),
        ({"messages": [user("a"), {"role": "user", "content": object()}]}, "message 1"),
        ({"tools": {"name": "run"}}, "tools must be a list"),
        ({"summary": "<think>Only this.</think>"}, "only thinking"),
        ({"budget": 0}, "budget"),
        ({"budget": "900"}, "budget"),
    ],
)
def test_bad_input_is_refused_before_anything_is_stored(stack, bucket, change, cause):
    with pytest.raises(remory.InvalidInputError, match=cause):
        stack.client(tenant="refused").compact(**{"session": "s", "messages": history(1)} | change)

    assert list(bucket.keys("v1/refused/")) == []


def test_sdk_objects_and_null_fields_are_the_same_history(client, session):
    class SdkMessage(pydantic.BaseModel):
        role: str
        content: str
        refusal: str | None = None

    def with_reply(reply):
        return [*history(1), reply, *steps(1, 20)]

    memory = compact(client, session, with_reply(SdkMessage(**assistant("Hm."))))

    assert memory.apply(with_reply(assistant("Hm.") | {"audio": None})).messages[2]["content"].endswith("]")


EXPECTED = json.loads((DATA / "awkward" / "expected.json").read_text())


@pytest.mark.parametrize("name", [name for name in EXPECTED if not EXPECTED[name].get("error")])
def test_awkward_histories_give_their_expected_result(client, session, name):
    sample, expected = json.loads((DATA / "awkward" / name).read_text()), EXPECTED[name]

    job = client.compact(session, sample["messages"], budget=1500, tools=sample.get("tools"))
    memory = job.result(timeout=120)
    context = memory.apply(sample["messages"]).messages

    check_conversation(context)
    assert raw_history(memory) == sample["messages"]
    assert stored_memory_of(memory).manifest.history_tokens > 1500 >= stored_memory_of(memory).manifest.context_tokens
    assert all(each in json.dumps(context, ensure_ascii=False) for each in expected.get("in_context", ()))
    assert all(each in client.search(session, each)[0].text for each in expected.get("retrievable", ()))
    failed = {entry["target"] for entry in memory.ledger if entry["status"] == "failed"}
    assert failed >= set(expected.get("ledger_open", ()))
    assert failed.isdisjoint(expected.get("ledger_not_open", ()))
    assert client.compact(session, context, budget=1500, tools=sample.get("tools")).id == job.id


def test_awkward_session_ids_stay_apart(stack):
    client, ids = stack.client(tenant="../ids"), ["../x", "a/b", "a", "A", "🙂", "x" * 2000, "\ud83d\n", "xl.meta"]

    jobs = [client.compact(each, history(12), summary=f"Number {n}.", budget=600) for n, each in enumerate(ids)]

    assert [job.result(timeout=120).session for job in jobs] == ids
    assert [client.fetch(each).summary for each in ids] == [f"Number {n}." for n in range(len(ids))]
    assert stack.client().fetch("a") is None


def test_for_transformers_gives_the_checkpoints_layout(client, session, encoder, tokenizer):
    messages, tools = read_sample()
    memory = compact(client, session, messages, budget=2000, tools=tools)
    context, model = memory.apply(messages), encoder.actor.model
    renderer, layout = Renderer(tokenizer), encoder.config.layout
    prefix = renderer.prefix(messages[:2], tools)

    def embed(*parts):
        return model.get_input_embeddings()(torch.tensor([token for part in parts for token in part]))

    summary = (prefix.ids, layout.summary_before, renderer.encode(memory.summary), layout.summary_after)
    continuation = prefix.ids_after(context.messages[3:], for_reply=True)
    expected = [
        embed(*summary, layout.memory_before),
        to_tensor(memory.soft_tokens),
        embed(layout.memory_after, continuation),
    ]
    inputs = context.for_transformers(model, tokenizer)
    assert torch.equal(inputs["inputs_embeds"][0], torch.cat(expected))
    assert inputs["attention_mask"].sum() == stored_memory_of(memory).manifest.context_tokens <= 2000
    assert model.generate(**inputs, max_new_tokens=2, min_new_tokens=2).shape == (1, 2)
    text_only = context.for_transformers(model, tokenizer, soft_tokens=False)
    assert torch.equal(text_only["inputs_embeds"][0], embed(*summary, continuation))


def test_for_transformers_refuses_another_model_or_tokenizer(client, session, encoder, tokenizer):
    context = compact(client, session, history(20), summary="Excerpts were read.").apply(history(20))
    other = copy.deepcopy(tokenizer)
    other.add_tokens(["Excerpts"])

    with pytest.raises(remory.ModelMismatchError, match="not by a gpt2"):
        context.for_transformers(ARCHITECTURES["gpt2"](), tokenizer)
    with pytest.raises(remory.ModelMismatchError, match="tokenizer"):
        context.for_transformers(encoder.actor.model, other)


def test_the_async_client_serves_many_sessions_at_once(stack, session):
    client = remory.AsyncClient(**stack.connection)

    async def agent(number):
        name = f"{session}-{number}"
        assert await client.fetch(name) is None
        job = await client.compact(name, history(15 + number), summary=f"Agent {number}.", budget=BUDGET)
        memory = await job.result(timeout=120)
        return await job.status(), memory.summary, (await client.fetch(name, version=1)).summary

    async def agents():
        return await asyncio.gather(*map(agent, range(8)))

    assert asyncio.run(agents()) == [("done", f"Agent {n}.", f"Agent {n}.") for n in range(8)]


def test_without_redis_fetch_works_and_compact_says_why_it_cannot(client, stack, session):
    compact(client, session, history(20))
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        cut_off = stack.client(redis_url=f"redis://127.0.0.1:{deaf.getsockname()[1]}")

        assert cut_off.fetch(session).version == 1
        with pytest.raises(remory.UnavailableError, match="Redis did not answer"):
            cut_off.compact(session, history(30), budget=BUDGET)

    assert compact(client, session, history(30)).version == 2


def test_the_agents_own_celery_settings_do_not_divert_jobs(stack, session, monkeypatch):
    monkeypatch.setenv("CELERY_BROKER_URL", "memory://")

    assert compact(stack.client(), session, history(20)).version == 1


def test_wrong_s3_credentials_are_a_configuration_error(stack):
    with pytest.raises(remory.ConfigError, match="SignatureDoesNotMatch"):
        stack.client(s3_secret_access_key="wrong").fetch("s")


def test_worker_logs_are_json_with_ids_and_without_text_or_secrets(client, stack, session):
    job = client.compact(session, history(20, task="confidential-task"), summary="confidential-summary", budget=BUDGET)
    job.result(timeout=120)

    wait_until(
        lambda: any(event.get("job") == job.id and event["event"] == "job_done" for event in stack.worker_events())
    )
    events = [event for event in stack.worker_events() if event.get("job") == job.id]
    assert [event["event"] for event in events] == ["job_started", "version_committed", "job_done"]
    assert {(event["tenant"], event["session"]) for event in events} == {("default", session)}
    secrets = json.loads((stack.home / "stack.json").read_text())
    for log in (stack.home / "logs").iterdir():
        for hidden in ("confidential", secrets["redis_password"], secrets["s3_secret_access_key"]):
            assert hidden not in log.read_text()
