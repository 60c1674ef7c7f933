"""Sessions, versions, jobs and their counts, as the client lists them."""

import asyncio

import pytest

import remory
from remory.client.client import tenant_of
from remory.jobs import directory
from tests.support.endpoint import completion, scripted_endpoint
from tests.support.histories import call, calls, history, result, steps


def pages(list_page, limit):
    found = [list_page(limit=limit)]
    while found[-1].next is not None:
        found.append(list_page(limit=limit, after=found[-1].next))
    return found


def test_sessions_come_in_pages_and_one_that_is_damaged_hides_no_other(idle):
    client = idle.client()
    names = ["a", "a-b", "a.b", "B", "日本", "_x", ".."]
    for name in names:
        client.compact(name, history(1))
        idle.work()
    idle.client(tenant="zenith").compact("theirs", history(1))
    idle.bucket.mend(next(key for key in idle.objects() if "/a/" in key and "/manifests/" in key), b"?")

    found = pages(client.sessions, 3)

    assert [len(page) for page in found] == [3, 3, 1]
    assert [row for page in found for row in page] == client.sessions()
    assert {row["session"]: bool(row["damage"]) for row in client.sessions()} == {name: name == "a" for name in names}
    assert "damaged" in client.versions("a")[0]["damage"]


@pytest.mark.parametrize(("part", "expected"), [("ERR", 3), ("y 日本", 1), ("日", 1), ("/", 1), ("nothing", 0)])
def test_the_filter_finds_any_part_of_any_id(idle, part, expected):
    for name in ("ferry", "Ferry 日本", "x" * 120 + "/ferry", "bus", "Bus 한국"):
        idle.client().compact(name, history(1))

    assert len(tenant_of(idle.client()).sessions(containing=part)) == expected


def test_versions_come_newest_first_with_the_counts_that_their_memories_give(idle):
    client = idle.client()
    for num_steps in (1, 12, 16):
        client.compact("s", history(num_steps), budget=700)
        idle.work()

    found = pages(lambda **paging: client.versions("s", **paging), 2)

    assert [[row["version"] for row in page] for page in found] == [[3, 2], [1]]
    memory = client.fetch("s")
    counts = {name: getattr(memory, name) for name in ("history_tokens", "context_tokens", "budget", "notes")}
    assert counts.items() <= found[0][0].items()
    assert memory.context_tokens <= 700 < memory.history_tokens
    assert asyncio.run(remory.AsyncClient(**idle.connection).versions("s")) == client.versions("s")


@pytest.mark.parametrize("redis", ["up", "read in batches", "not set"])
def test_jobs_come_in_pages_with_research_among_them(idle, monkeypatch, redis):
    client = idle.client()
    assert client.jobs() == []
    ids = []
    for number in range(4):
        ids.append(client.compact(f"s{number % 2}", history(number + 1)).id)
        idle.work()
        ids.append(client.research(f"s{number % 2}", "Why?").id)
    if redis == "not set":
        client = idle.client(redis_url=None)
    if redis == "read in batches":
        idle.queue.redis.delete("remory:directory:v1/default/", "remory:recent:v1/default/")
        monkeypatch.setattr(directory, "_ENTRIES_AT_ONCE", 4)

    listed = [row for page in pages(client.jobs, 3) for row in page]

    assert [row["id"] for row in listed] == ids[::-1]
    assert [(row["kind"], row["status"]) for row in listed[:2]] == [("research", "queued"), ("compaction", "done")]
    assert [row["id"] for row in client.jobs(status="queued")] == ids[::-2]
    assert [row["id"] for page in pages(lambda **paging: client.jobs("s1", **paging), 1) for row in page] == [
        ids[at] for at in (7, 6, 3, 2)
    ]
    assert idle.client(tenant="zenith").jobs() == []


@pytest.mark.parametrize("arguments", [{"limit": 0}, {"after": "x"}, {"after": 3}, {"after": "é"}, {"status": "fine"}])
def test_a_wrong_limit_cursor_or_status_is_named(idle, arguments):
    with pytest.raises(remory.InvalidInputError, match=next(iter(arguments))):
        idle.client().jobs(**arguments)


def failing(number):
    return [calls(call(f"f{number}", "make ferry")), result(f"f{number}", "make: *** No rule.  Stop.\nexit code 2")]


def test_stats_count_each_repeat_once_on_its_side_of_a_compaction_and_what_models_cost(idle):
    client = idle.client()
    first = [*history(12), *failing(0), *failing(1)]
    second = [*first, *failing(2), *failing(3), *steps(0, 1), *steps(12, 16)]
    with scripted_endpoint(completion("The parts were read.")) as (url, requests):
        for messages in (first, second):
            client.compact("s", messages, budget=700)
            idle.work(summary_source="endpoint", summary_url=url)

    stats = client.stats("s")

    before = {"calls": 14, "repeated_calls": 1, "repeated_failures": 1}
    after = {"calls": 7, "repeated_calls": 3, "repeated_failures": 2}
    assert (stats["before"], stats["after"], stats["compactions"]) == (before, after, 2)
    assert [(row["before"], row["after"]) for row in stats["by_version"]] == [(after, None), (before, after)]
    encode = idle.engine.served_model().renderer.encode
    prompts = [request["messages"][0]["content"] for request in requests]
    assert stats["summary_tokens"] == sum(len(encode(f"{prompt}The parts were read.")) for prompt in prompts)
    assert stats["encoder_tokens"] > 0
    assert (stats["calls"], stats["saved_tokens"]) == (0, None)
    of_tenant = client.stats()
    assert all(of_tenant[name] == value for name, value in stats.items() if name not in ("session", "by_version"))
    assert idle.client(tenant="zenith").stats()["compactions"] == 0


def test_no_call_counts_twice_when_the_prefix_changes_or_an_old_job_is_retried(idle):
    client = idle.client()
    first = client.compact("s", history(12), budget=700)
    idle.work()
    later = [{"role": "system", "content": "It is noon."}, *history(20)[1:]]
    client.compact("s", later, budget=700, tools=[{"name": "run"}])
    idle.work()
    tenant_of(client).retry(tenant_of(client).find_job(first.id))
    idle.work()
    client.compact("s", [*later, *steps(20, 21)], budget=700)
    idle.work()

    stats = client.stats("s")

    assert (stats["before"]["calls"], stats["after"]["calls"], stats["compactions"]) == (12, 9, 4)
