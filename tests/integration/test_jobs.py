"""The worker's logic run in this process, against the real S3 and Triton, so that the order is ours to choose."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from threading import Barrier

import pytest
from pydantic import SecretStr

import remory
from remory.client.memory import stored_memory_of
from remory.engine import protocol
from remory.engine.client import TritonClient
from remory.engine.metrics import TOKENS
from remory.jobs.log import JobLog, Request
from remory.jobs.queue import Queue
from remory.settings import WorkerSettings
from remory.store.session import Session
from tests.support.endpoint import completion, scripted_endpoint
from tests.support.histories import history, steps, user
from tests.support.metrics import engine_metrics
from worker.compaction import attempt as attempts

EXTRACTIVE = WorkerSettings(summary_source="extractive")


@pytest.fixture
def stored(bucket, session):
    return Session.find_or_create(bucket, "default", session)


@pytest.fixture
def attempt(stack):
    # In a database of its own, so that the stack's clients are not told of a model that a test made up.
    queue = Queue(stack.services.model_copy(update={"redis_url": SecretStr(stack.redis_url(database=2))}))
    return partial(attempts.attempt, queue=queue)


def submit(stored, messages, budget=900, summary=None):
    """Recorded but not published, so the stack's own worker never sees it."""
    request = Request(history=stored.write_history(messages), tools=[], summary=summary, budget=budget)
    return JobLog.submit(stored, request)[0]


def test_a_job_delivered_again_after_its_commit_makes_no_second_version(attempt, stored, engine):
    job = submit(stored, history(20))
    attempt(job, engine, EXTRACTIVE)
    attempt(submit(stored, history(30)), engine, EXTRACTIVE)
    # As if the worker had died between its commit and its last record.
    job.update(lambda state: state.then("running"))

    state = attempt(job, engine, EXTRACTIVE)

    assert (state.status, state.version, stored.versions.last_number()) == ("done", 1, 2)
    assert attempt(job, engine, EXTRACTIVE) == state


@pytest.mark.parametrize("lengths", [(20, 20), (20, 30)], ids=["one job twice", "two jobs"])
def test_workers_that_race_without_a_lease_commit_safely(attempt, stored, stack, monkeypatch, lengths):
    jobs, both_built, build = [submit(stored, history(n)) for n in lengths], Barrier(2), attempts.build_version

    def build_together(*given):
        manifest = build(*given)
        if manifest.version == 1:
            both_built.wait(timeout=120)
        return manifest

    monkeypatch.setattr(attempts, "build_version", build_together)
    with ThreadPoolExecutor() as pool:
        states = list(pool.map(lambda job: attempt(job, TritonClient(stack.services), EXTRACTIVE), jobs))

    committed = [manifest.job for manifest in stored.versions.newest_first()]
    assert len(set(committed)) == len(committed)
    assert (committed[0], states[1].status) == (jobs[1].id, "done")
    assert states[0].status == ("done" if jobs[0].id in committed else "superseded")


def test_an_overtaken_job_points_to_the_later_one_until_it_is_submitted_again(attempt, stored, engine):
    earlier, later = submit(stored, history(20)), submit(stored, history(30))
    attempt(later, engine, EXTRACTIVE)

    assert attempt(earlier, engine, EXTRACTIVE).status == "superseded"
    assert stored_memory_of(remory.Job(earlier).result(timeout=0)).manifest.job == later.id
    assert attempt(submit(stored, history(20)), engine, EXTRACTIVE).version == 2


def test_passing_faults_spend_an_allowance_that_a_new_submission_renews(attempt, stored, engine):
    with scripted_endpoint((503, {}), (503, {}), completion("Read the parts.")) as (url, _):
        settings, job = WorkerSettings(summary_url=url, max_attempts=2), submit(stored, history(20))

        assert [attempt(job, engine, settings).status for _ in range(3)] == ["queued", "failed", "failed"]
        with pytest.raises(remory.JobFailedError, match="summary endpoint answered 503"):
            remory.Job(job).result()
        state = attempt(submit(stored, history(20)), engine, settings)

    manifest = stored.versions.last()
    assert (state.status, state.attempt) == ("done", 1)
    assert (manifest.fold.summary, manifest.summary_source) == ("Read the parts.", "endpoint")


def test_a_job_that_keeps_killing_its_worker_ends(attempt, stored, engine):
    job = submit(stored, history(20))
    job.update(lambda state: state.then("running", attempt=EXTRACTIVE.max_attempts))

    state = attempt(job, engine, EXTRACTIVE)

    assert (state.status, state.error) == ("failed", "its worker died or ran out of time in each of 8 attempts")


@pytest.mark.parametrize(
    "reply", [completion(""), completion("Half a sen", "length"), completion("<think>Half a sen</think>")]
)
def test_an_unusable_summary_is_never_stored(attempt, stored, engine, reply):
    with scripted_endpoint(reply) as (url, _):
        strict = attempt(submit(stored, history(20)), engine, WorkerSettings(summary_url=url, summary_fallback=False))
        assert (strict.status, strict.error_type, stored.versions.last()) == ("failed", "UnusableSummaryError", None)
        attempt(submit(stored, history(20)), engine, WorkerSettings(summary_url=url))

    manifest = stored.versions.last()
    assert manifest.summary_source == "extractive"
    assert strict.error in manifest.notes["summary_fallback"]
    assert "Half a sen" not in manifest.fold.summary


@pytest.mark.parametrize(("steps_taken", "operation"), [(20, "summarise"), (150, "generate")])
def test_with_a_checkpoint_the_actor_in_triton_writes_the_summary(
    attempt, stored, engine, monkeypatch, steps_taken, operation
):
    call, written = TritonClient.call, []
    settings = WorkerSettings(summary_max_tokens=12)
    attempt(submit(stored, history(10)), engine, settings)
    assert "cut off" in stored.versions.last().notes["summary_fallback"]

    def as_finished(client, request, *rest):
        """A random actor never stops by itself, so its real tokens are passed on as finished."""
        result, tensors = call(client, request, *rest)
        if isinstance(result, protocol.Generated):
            written.append((request.call.operation, result.token_ids))
            return result.model_copy(update={"finished": True}), tensors
        return result, tensors

    monkeypatch.setattr(TritonClient, "call", as_finished)
    attempt(submit(stored, history(steps_taken)), engine, settings)

    manifest = stored.versions.last()
    assert (manifest.summary_source, manifest.soft_tokens.built_from) == ("actor", "parent")
    assert written[-1][0] == operation
    assert manifest.fold.summary == engine.served_model().renderer.decode(written[-1][1]).strip()


def test_a_job_whose_summary_the_actor_writes_has_its_history_read_once(attempt, stack, stored, engine):
    for count in (20, 40):
        before = engine_metrics(stack, kind="read")[TOKENS]
        attempt(submit(stored, history(count)), engine, WorkerSettings(summary_max_tokens=12))

        source_tokens = stored.versions.last().soft_tokens.source_tokens
        assert source_tokens < engine_metrics(stack, kind="read")[TOKENS] - before < 1.5 * source_tokens


def test_sessions_with_one_system_prompt_share_its_reading_within_a_tenant_alone(stack):
    def cached_by(tenant, task):
        system = {"role": "system", "content": "Check each invoice twice. " * 40}
        before = engine_metrics(stack, kind="cached")[TOKENS]
        stack.client(tenant=tenant).compact(task, [system, user(task), *steps(0, 30)], budget=1500).result(120)
        return engine_metrics(stack, kind="cached")[TOKENS] - before

    assert (cached_by("one", "Pay it."), cached_by("other", "Pay it.")) == (0, 0)
    assert cached_by("one", "Refuse it.") > 128


def test_below_one_node_the_memory_is_text_only_and_later_room_rebuilds_it(attempt, stored, engine, monkeypatch):
    describe = TritonClient.describe
    engine.served_model()
    with monkeypatch.context() as patch:
        patch.setattr(TritonClient, "describe", lambda client: describe(client).model_copy(update={"node_rows": 800}))
        attempt(submit(stored, history(20)), engine, EXTRACTIVE)
    attempt(submit(stored, history(30)), engine, EXTRACTIVE)

    second, first = stored.versions.newest_first()
    assert (first.soft_tokens.count, list(first.notes)) == (0, ["text_only"])
    assert (second.parent, second.soft_tokens.built_from) == (1, "history")
    assert second.soft_tokens.count > 0


def test_a_long_summary_is_shortened_and_says_so(attempt, stored, engine):
    attempt(submit(stored, history(20), summary="Start. " + "invoice " * 2000 + "End."), engine, EXTRACTIVE)

    manifest = stored.versions.last()
    assert "characters left out" in manifest.fold.summary
    assert "summary_shortened" in manifest.notes
    assert manifest.soft_tokens.count > 0
    assert manifest.context_tokens <= 900


def test_instructions_that_do_not_fit_are_noted(attempt, stored, engine):
    rules = [user(f"Rule {number}: keep the invoice.") for number in range(100)]
    attempt(submit(stored, [*history(0), *rules, *steps(0, 10)]), engine, EXTRACTIVE)

    assert "of 100 folded user turns" in stored.versions.last().notes["instructions_shortened"]


@pytest.mark.parametrize(("allowed", "note"), [(False, "no_checkpoint"), (True, "untrained")])
def test_untrained_rows_are_attached_only_when_asked_for(attempt, stored, engine, monkeypatch, allowed, note):
    served = engine.served_model().description
    untrained = served.model_copy(update={"model": served.model.model_copy(update={"trained": False})})
    monkeypatch.setattr(TritonClient, "describe", lambda _: untrained)

    attempt(submit(stored, history(20)), engine, WorkerSettings(summary_source="extractive", allow_untrained=allowed))

    manifest = stored.versions.last()
    assert (manifest.soft_tokens.count > 0, note in manifest.notes) == (allowed, True)


def test_waiting_times_out_and_leaves_the_job_alone(stored):
    job = remory.Job(submit(stored, history(20)))

    with pytest.raises(TimeoutError, match=job.id):
        job.result(timeout=0.05)
    with pytest.raises(TimeoutError, match=job.id):
        asyncio.run(remory.AsyncJob(job).result(timeout=0.05))
    assert job.status() == "queued"
