"""Search by meaning, research and handover, on a stack of their own that serves the real default embedder."""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict

import numpy as np
import pytest
from mcp import Client as McpClient

import remory
from remory.client.client import tenant_of
from remory.engine.client import TritonClient
from remory.engine.protocol import embed_through
from remory.history.estimate import estimate_tokens
from remory.jobs.control import request_index
from remory.jobs.queue import Queue
from remory.mcp_server import Caller, create_server
from remory.search.relay import Relay
from remory.search.stored import StoredIndex
from remory.settings import EmbedderSettings, RecallSettings, WorkerSettings
from remory.store.bucket import Bucket
from remory.store.session import Session
from tests.support.endpoint import completion, scripted_endpoint
from tests.support.gateway import serving
from tests.support.histories import call, calls, history, result, steps, user
from tests.support.idle import frozen_engine
from tests.support.mcp import over_stdio, replies
from tests.support.research import FACT, FACT_AT, by_rote, prompt_of, role_of, served_by_rote, voyage
from tests.support.stack import Stack, wait_until
from worker.chores import sweep
from worker.indexing import IndexWork, Pacer, answer_query
from worker.lanes import work_once
from worker.research import ResearchWork
from worker.retention import apply_retention

# It shares no word with the fact.
PARAPHRASE = "boat trip called off in stormy weather"
QUESTION = "Why did the ferry not sail?"


@pytest.fixture(scope="module")
def stack(tmp_path_factory, tiny):
    def reply(request):
        if "Kill" in prompt_of(request) and not killed:
            killed.extend(each for each in stack.processes() if "celery" in str(each.parent().cmdline()))
            for child in killed:
                child.kill()
            Queue(stack.services).redis.flushdb()
        return served_by_rote(plan={"questions": [PARAPHRASE]})(request)

    killed = []
    with scripted_endpoint(reply) as (url, _):
        recall = {"embedder": EmbedderSettings.model_fields["embedder"].default, "search_deadline_s": 60}
        home = tmp_path_factory.mktemp("recall") / "home"
        stack = Stack(home, summary_source="extractive", summary_url=url, lease_s=5, **recall, **tiny)
        with stack.stopped_afterwards():
            stack.run("up")
            yield stack


@pytest.fixture(scope="module")
def engine(stack):
    return TritonClient(stack.services)


@pytest.fixture(autouse=True)
def _patient_searches(monkeypatch):
    monkeypatch.setenv("REMORY_SEARCH_DEADLINE_S", "60")


def by_meaning(client, session):
    with suppress(remory.UnavailableError):
        return [hit for hit in client.search(session, PARAPHRASE, method="dense")[:1] if hit.position == FACT_AT]
    time.sleep(0.5)
    return None


def compacted(idle, session, messages, **settings):
    client = idle.client(**settings)
    client.compact(session, messages)
    idle.work()
    return client


def index(idle, session, **settings):
    request_index(idle.queue, Session.find(idle.bucket, "default", session))
    recall = RecallSettings(**{"index_busy_share": 1} | settings)
    pacer, lane = Pacer(idle.queue, recall.index_busy_share), idle.queue.in_lane("index")
    while work_once(lane, WorkerSettings(), lambda job: IndexWork(job, idle.connections, pacer, recall.atom_quantile)):
        pass


def searched(idle, client, session, query, **options):
    """With this test as the worker that embeds the query."""
    relay = Relay(idle.queue.redis)
    relay.next_ask(0.01)
    with ThreadPoolExecutor() as pool:
        search = pool.submit(client.search, session, query, **options)
        while not search.done():
            answer_query(relay, idle.engine, RecallSettings().atom_quantile, 0.05)
        return search.result()


def research_once(idle, url, **settings):
    worker = WorkerSettings(**{"summary_url": url, "retry_backoff_s": 0.01} | settings)
    lane = idle.queue.in_lane("research")
    return work_once(lane, worker, lambda job: ResearchWork(job, idle.connections, worker, RecallSettings(), False))


def research(idle, url, **settings):
    while idle.queue.in_lane("research").depths():
        research_once(idle, url, **settings)


def test_a_paraphrase_is_found_after_a_compaction_and_researched(stack):
    client = stack.client()
    client.compact("voyage", voyage(34), budget=900).result(timeout=300)
    wait_until(lambda: by_meaning(client, "voyage"), 300)

    found = stack.json("search", "voyage", PARAPHRASE, "--budget", 300)
    answer = stack.json("research", "voyage", QUESTION)

    assert (found["method"], found["hits"][0]["text"]) == ("fusion", FACT)
    assert client.search("voyage", PARAPHRASE, method="bm25") == []
    assert 50 < estimate_tokens(stack.run("search", "voyage", "invoice", "--budget", 100).stdout.strip()) <= 100
    assert client.search("voyage", "part3.py")[0].exact
    assert FACT in client.call_tool("voyage", {"name": "search_raw_history", "arguments": {"query": PARAPHRASE}})
    assert (answer["text"], answer["stopped"], answer["notes"]) == ("A gale.", "sufficient", {})
    assert [(each["position"], each["quote"]) for each in answer["citations"]] == [(FACT_AT, FACT[32:-1])]
    assert client.delete("voyage")
    assert list(Bucket(stack.services).keys("v1/default/voyage/")) == []


def test_research_is_finished_though_its_worker_is_killed_and_redis_emptied(stack):
    client = stack.client()
    client.compact("killed", [user(FACT)]).result(timeout=300)
    wait_until(lambda: StoredIndex.any_in(Session.find(tenant_of(client).bucket, "default", "killed")), 300)

    job = client.research("killed", f"Kill the worker. {QUESTION}")

    assert (job.result(timeout=300).text, job._log.num_attempts()) == ("A gale.", 2)


def test_the_embedder_gives_unit_vectors_for_any_text(engine):
    texts = ["a storm", "", "\0 [SEP] \ud83d", "word " * 5000, "a storm"]

    vectors = embed_through(engine.infer)(texts, "document").vectors

    assert np.allclose(np.linalg.norm(vectors, axis=1), 1, atol=1e-5)
    assert np.allclose(vectors[0], vectors[-1], atol=1e-5)


def test_only_new_messages_are_embedded_and_an_edit_forgets_the_old(idle):
    client = compacted(idle, "s", voyage(31))
    index(idle, "s")
    first = [key for key in idle.objects() if "/index/" in key]
    compacted(idle, "s", [*voyage(31), user("Now water the tulips.")])
    assert searched(idle, client, "s", PARAPHRASE, method="rsm")[0].text == FACT
    index(idle, "s")

    (added,) = {key for key in idle.objects() if "/index/" in key} - {*first}
    assert added.split("/")[-1].startswith("66-67-")
    assert searched(idle, client, "s", "garden flowers", method="dense")[0].position == 66

    compacted(idle, "s", voyage(31, fact="Nothing to report."))
    assert searched(idle, client, "s", PARAPHRASE) == []
    # That search found no index of its history, and asked for one.
    assert idle.queue.in_lane("index").depths()


def test_a_damaged_or_outdated_index_is_made_again(idle):
    client = compacted(idle, "s", [user(FACT)])
    index(idle, "s", atom_quantile=0.5)
    index(idle, "s")
    (key,) = (key for key in idle.objects() if "/index/" in key)
    idle.bucket.mend(key, idle.bucket.get(key).replace(b'"start":0', b'"start":1'))

    assert searched(idle, client, "s", PARAPHRASE) == []
    index(idle, "s")
    assert searched(idle, client, "s", PARAPHRASE)[0].text == FACT


def test_a_session_deleted_while_it_is_indexed_leaves_nothing(idle, monkeypatch):
    client, write = compacted(idle, "s", history(1)), StoredIndex.write
    monkeypatch.setattr(StoredIndex, "write", lambda *given: client.delete("s") and write(*given))

    index(idle, "s")

    assert (idle.objects(), idle.queue.in_lane("index").depths()) == ([], [])


def test_indexing_waits_for_compactions_and_holds_none_up(idle):
    client = compacted(idle, "s", history(1))
    job = client.compact("s", history(2))
    with ThreadPoolExecutor() as pool:
        indexed = pool.submit(index, idle, "s", index_busy_share=0.02)
        wait_until(lambda: idle.queue.redis.keys("remory:index:lease:*"))
        time.sleep(1)
        assert not [key for key in idle.objects() if "/index/" in key]
        idle.work()
        assert job.status() == "done"
        indexed.result(timeout=120)

    assert [key.split("/")[-1][:4] for key in idle.objects() if "/index/" in key] == ["0-6-"]


def test_keywords_work_with_triton_frozen_and_only_one_search_waits(stack, idle, monkeypatch):
    compacted(idle, "s", [user(FACT)])
    index(idle, "s")
    monkeypatch.setenv("REMORY_SEARCH_DEADLINE_S", "0.3")
    client, asks, ask = idle.client(), [], Relay.ask
    monkeypatch.setattr(Relay, "ask", lambda *given: asks.append(given) or ask(*given))

    with frozen_engine(stack):
        hits = [searched(idle, client, "s", "gale ferry") for _ in range(3)]
        with pytest.raises(remory.UnavailableError, match="the method rsm cannot be used"):
            searched(idle, client, "s", "gale ferry", method="rsm")

    assert ([each[0].text for each in hits], len(asks)) == ([FACT] * 3, 2)


@pytest.mark.parametrize("settings", [{}, {"redis_url": None}], ids=["no worker", "no Redis"])
def test_keywords_work_with_s3_alone(idle, settings):
    compacted(idle, "s", [user(FACT)])
    index(idle, "s")

    assert idle.client(**settings).search("s", "gale ferry")[0].text == FACT


def test_memos_are_written_for_the_first_question_and_kept_for_the_next(idle):
    client = compacted(idle, "s", voyage())
    with scripted_endpoint(served_by_rote()) as (url, requests):
        assert not [key for key in idle.objects() if "/memos/" in key]
        first = client.research("s", QUESTION)
        assert (first.status(), idle.depth()) == ("queued", 0)
        research(idle, url)
        num_pages = len([key for key in idle.objects() if "/memos/" in key])
        compacted(idle, "s", voyage(61))
        second = client.research("s", QUESTION)
        research(idle, url)

    roles, a_round = [role_of(prompt_of(each)) for each in requests], ["plan", "findings", "reflection"]
    assert num_pages > 3
    assert roles == ["memo"] * num_pages + a_round + ["memo", *a_round]
    assert first.result(0) == second.result(0) == tenant_of(client).find_research("s", first.id).ending().answer
    assert (first.status(), first.cancel(), tenant_of(client).find_research("s", "0" * 32)) == ("done", False, None)
    assert not [key for key in idle.objects() if "_pending" in key]


def cut_off_in(cut_role):
    """A model whose thinking, opened by its template, holds a draft of the reply and never ends."""

    def reply(request):
        prompt = prompt_of(request)
        if role_of(prompt) == cut_role:
            return completion(f"I could say {by_rote(prompt)} but wait, the", finish_reason="length")
        return completion(by_rote(prompt))

    return reply


def test_a_memo_that_was_cut_off_is_not_stored(idle):
    job = compacted(idle, "s", [user(FACT)]).research("s", QUESTION)

    with scripted_endpoint(cut_off_in("memo")) as (url, _):
        research(idle, url)

    assert not [key for key in idle.objects() if "/memos/" in key]
    assert (job.result(0).text, [*job.result(0).notes]) == ("A gale.", ["memos_missing"])


def test_findings_that_were_cut_off_are_no_answer(idle):
    job = compacted(idle, "s", [user(FACT)]).research("s", QUESTION)

    with scripted_endpoint(cut_off_in("findings")) as (url, _):
        research(idle, url)

    with pytest.raises(remory.JobFailedError, match=r"cut off.*REMORY_SUMMARY_THINKING=false"):
        job.result(0)


def test_without_an_endpoint_research_says_what_to_set(idle):
    job = compacted(idle, "s", history(1)).research("s", QUESTION)

    research(idle, None)

    with pytest.raises(remory.ConfigError, match="set REMORY_SUMMARY_URL"):
        job.result(0)


@pytest.mark.parametrize("outage", [(503, {}), (200, "<html>")])
def test_research_outlasts_a_short_outage(idle, outage):
    job = compacted(idle, "s", [user(FACT)]).research("s", QUESTION)

    with scripted_endpoint(outage, outage, outage, served_by_rote()) as (url, _):
        research(idle, url)

    assert (job.result(0).text, [*job.result(0).notes]) == ("A gale.", ["memos_missing"])


@pytest.mark.parametrize(
    ("reply", "error", "words"),
    [
        ((503, {}), remory.JobFailedError, "answered 503"),
        ((401, {}), remory.ConfigError, "answered 401"),
        (served_by_rote(plan="{", findings="Sure!"), remory.JobFailedError, "never replied with the JSON"),
    ],
)
def test_a_lasting_fault_is_an_error_and_not_an_empty_answer(idle, reply, error, words):
    job = compacted(idle, "s", [user(FACT)]).research("s", QUESTION)

    with scripted_endpoint(reply) as (url, _):
        research(idle, url, max_attempts=2)

    with pytest.raises(error, match=words):
        job.result(0)


def test_research_ends_though_redis_is_emptied_or_its_workers_die(idle):
    client, lane = compacted(idle, "s", [user(FACT)]), idle.queue.in_lane("research")
    lost, deadly = client.research("s", QUESTION), client.research("s", QUESTION)
    idle.queue.redis.flushdb()
    assert (sweep(idle.bucket, idle.queue, pytest.fail), sweep(idle.bucket, lane, pytest.fail)) == (0, 2)
    # What killed workers leave: attempts that never ended, and a lease.
    deadly._log.begin_attempt(), deadly._log.begin_attempt(), lane.claim(0.2)

    with scripted_endpoint(served_by_rote()) as (url, _):
        research(idle, url, max_attempts=2)

    assert lost.result(0).text == "A gale."
    with pytest.raises(remory.JobFailedError, match="its worker died in each of 2 attempts"):
        deadly.result(0)


def test_research_that_meets_a_newer_format_waits_and_spends_no_attempts(idle):
    job = compacted(idle, "s", [user(FACT)]).research("s", QUESTION)
    key = Session.find(idle.bucket, "default", "s").keys.research_question(job.id)
    readable = idle.bucket.get(key)
    idle.bucket.mend(key, b'{"format_version": 2}')

    with scripted_endpoint(served_by_rote()) as (url, _):
        for _ in range(5):
            wait_until(lambda: research_once(idle, url, max_attempts=2))
        assert job.status() == "queued"
        idle.bucket.mend(key, readable)
        research(idle, url, max_attempts=2)

    assert job.result(0).text == "A gale."


@pytest.mark.parametrize("is_deleted", [False, True], ids=["cancelled", "deleted"])
def test_research_under_way_holds_up_no_compaction_and_can_be_stopped(idle, is_deleted):
    client, released = compacted(idle, "s", history(1)), threading.Event()
    job = client.research("s", QUESTION)
    with scripted_endpoint(lambda _: released.wait(120) and (503, {})) as (url, requests), ThreadPoolExecutor() as pool:
        working = pool.submit(research, idle, url)
        wait_until(lambda: requests)
        assert compacted(idle, "s", history(2)).fetch("s").version == 2
        assert job.status() == "running"

        assert client.delete("s") if is_deleted else job.cancel()
        working.result(timeout=60)
        released.set()

    with pytest.raises(remory.JobCancelledError):
        job.result(0)
    assert [key for key in idle.objects() if is_deleted or "_pending" in key] == []


def test_a_sessions_questions_are_taken_in_order(idle):
    client = compacted(idle, "s", history(1))
    jobs = [client.research("s", QUESTION) for _ in range(8)]

    assert idle.queue.in_lane("research").claim(1)[0].job == jobs[0].id


def test_too_many_questions_are_refused_and_compactions_are_not(idle):
    client = compacted(idle, "s", history(1), queue_limit=1)
    client.research("s", QUESTION)

    with pytest.raises(remory.QueueFullError):
        client.research("s", QUESTION)
    assert client.compact("s", history(2)).status() == "queued"


def work_on(file, exit_code=0):
    commands = {f"sed -i s/a/b/ {file}": 0, "pytest -q": exit_code}
    turns = [(calls(call("c", each)), result("c", f"Exit code: {code}")) for each, code in commands.items()]
    return [user("Fix it."), *(message for turn in turns for message in turn), *steps(0, 1)]


def test_a_repositorys_note_merges_its_own_live_sessions_and_no_others(idle):
    client, stranger = idle.client(), idle.client(tenant="other")
    client.compact("elsewhere", work_on("other.py"))
    client.handover("elsewhere", repository="acme/Ferry")
    stranger.compact("first", work_on("theirs.py"))
    stranger.handover("first", repository="acme/ferry")
    before = idle.objects()
    client.compact("first", work_on("a.py", exit_code=1))
    client.compact("second", work_on("b.py"))
    client.handover("first", repository="acme/ferry", commit="1a2b3c")
    reader = idle.client(redis_url=None)

    merged = reader.handover("second", repository="acme/ferry", outcome="Solved.")

    assert merged.text.splitlines() == [
        *("Repository: acme/ferry", "Outcome: Solved.", "Files changed:", "- b.py", "- a.py"),
        *("Checks:", "- pytest -q -> exit 0", "Read, newest first:", "- part0.py"),
    ]
    with pytest.raises(remory.InvalidInputError, match="belongs to the repository 'acme/ferry'"):
        client.handover("first", repository="acme/Ferry")
    assert apply_retention(idle.bucket, idle.queue, WorkerSettings(), pytest.fail) == {}

    client.delete("second")
    client.compact("first", work_on("rewound.py", exit_code=2))
    note = reader.handover(repository="acme/ferry")
    assert [anchor.target for anchor in note.anchors] == ["rewound.py", "pytest -q", "part0.py"]
    assert (note, note.sessions, "Commit: 1a2b3c" in note.text) == (reader.handover("first"), ["first"], True)

    client.delete("first")
    assert (idle.objects(), reader.handover(repository="acme/ferry").text) == (before, "")


def test_the_command_and_the_async_client_give_the_same(stack):
    client, twin = stack.client(), remory.AsyncClient(**stack.connection)
    client.compact("twin", [*work_on("a.py"), user(FACT)])

    async def both():
        return await twin.handover("twin"), await (await twin.research("twin", QUESTION)).result(120)

    note, answer = asyncio.run(both())

    assert stack.json("handover", "twin") == asdict(note)
    assert answer.rounds == 1


@pytest.mark.parametrize(
    ("method", "arguments", "words"),
    [
        ("research", {"session": "nobody", "question": "Why?"}, "is unknown"),
        ("research", {"session": "s", "question": " "}, "question must be some text"),
        ("research", {"session": "s", "question": "Why? " * 1000}, "may have 4,000 characters"),
        ("search", {"session": "s", "query": "a", "method": "best"}, "method must be one of"),
        ("handover", {}, "name a session, a repository or both"),
        ("handover", {"session": "nobody", "repository": "r"}, "is unknown"),
        ("handover", {"repository": ""}, "repository must be text"),
        ("handover", {"session": "s", "commit": "1a2b"}, "needs both"),
    ],
)
def test_bad_input_is_refused_and_stores_nothing(idle, method, arguments, words):
    with pytest.raises(remory.InvalidInputError, match=words):
        getattr(idle.client(), method)(**arguments)

    assert idle.objects() == []


def test_the_http_api_gives_a_research_answer_with_its_citations(stack):
    client = stack.client(tenant="acme")
    client.compact("a/b", voyage())
    wait_until(lambda: by_meaning(client, "a/b"))

    with serving(**stack.connection) as gateway, gateway.http() as http:
        accepted = http.post("/v1/sessions/a%2Fb/research", json={"question": QUESTION})
        ended = http.get(accepted.headers["Location"], params={"wait": 100}).json()

    assert (ended["status"], ended["session"]) == ("done", "a/b")
    assert [each["position"] for each in ended["answer"]["citations"]] == [FACT_AT]


def test_mcp_gives_a_research_answer_with_its_citations(stack):
    client = stack.client()
    client.compact("over-mcp", voyage())
    wait_until(lambda: by_meaning(client, "over-mcp"))

    (reply,) = replies(over_stdio(stack, "--session", "over-mcp"), ("research_raw_history", {"question": QUESTION}))

    assert reply.startswith("A gale.\n\n[page ")
    assert reply.endswith(f"message {FACT_AT}]\n{FACT[32:-1]}")


@pytest.mark.parametrize("submission_lag_s", [0, 1])
def test_research_is_cancelled_when_its_mcp_client_gives_up(idle, monkeypatch, submission_lag_s):
    client = compacted(idle, "s", history(1))
    lane = idle.queue.in_lane("research")
    research = tenant_of(client).research

    def queue_and_lag(*arguments):
        log = research(*arguments)
        time.sleep(submission_lag_s)
        return log

    monkeypatch.setattr(tenant_of(client), "research", queue_and_lag)

    async def give_up():
        async with McpClient(create_server(lambda _: Caller(tenant_of(client), "s"))) as mcp:
            asking = asyncio.create_task(mcp.call_tool("research_raw_history", {"question": QUESTION}))
            await asyncio.to_thread(wait_until, lane.depths)
            asking.cancel()
            await asyncio.to_thread(wait_until, lambda: not lane.depths())

    asyncio.run(give_up())

    assert [key for key in idle.objects() if "_pending" in key] == []
