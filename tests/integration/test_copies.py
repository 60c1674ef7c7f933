"""Forks, exports and imports, on the real S3 and engine."""

import io
import json
import random
import zipfile

import numpy as np
import pytest

import remory
from remory.client.client import tenant_of
from remory.copies import session_file
from remory.copies.session_file import INDEX_NAME, Index
from remory.hashing import hash_bytes
from remory.settings import WorkerSettings
from remory.store.bucket import Bucket
from remory.store.removal import purge_ended_generations
from remory.summary.extractive import written_part
from tests.support.histories import call as tool_call
from tests.support.histories import calls, history, result, steps
from tests.support.idle import IdleService
from tests.support.paths import DATA
from worker.retention import apply_retention

BUDGET = 700
FIRST = [*history(2), calls(tool_call("x", "make ferry")), result("x", "Error: no rule for quince3x"), *steps(2, 14)]
SECOND = [*FIRST, *steps(14, 20)]


def compacted(idle, session, messages, **options):
    job = idle.client().compact(session, messages, budget=BUDGET, **options)
    while idle.work():
        pass
    return job.result(60)


def same(one, other, messages):
    return (
        one.apply(messages).messages == other.apply(messages).messages
        and np.array_equal(one.soft_tokens, other.soft_tokens)
        and (one.version, one.ledger, one.notes) == (other.version, other.ledger, other.notes)
    )


@pytest.fixture
def client(idle):
    compacted(idle, "parent", FIRST)
    compacted(idle, "parent", SECOND)
    return idle.client()


@pytest.fixture
def exported(client, tmp_path):
    client.export_session("parent", tmp_path / "parent.zip")
    return tmp_path / "parent.zip"


def test_a_fork_goes_on_from_the_parents_context_after_the_parent_is_deleted(idle, client):
    context = client.fetch("parent").apply(SECOND).messages
    assert same(client.fork("parent", "child"), client.fetch("parent"), SECOND)
    client.delete("parent")

    memory = compacted(idle, "child", [*context, *steps(20, 26)])

    (newest, forked) = client.versions("child")
    assert (newest["version"], newest["parent"], forked["version"]) == (3, 2, 2)
    assert newest["num_messages"] == len(SECOND) + 12
    assert client.read("child", 7) == FIRST[7]
    assert "make ferry" in [entry["target"] for entry in memory.ledger]


def test_a_fork_of_an_earlier_version_has_only_its_history_and_leaves_the_parent_alone(idle, client):
    before = idle.objects()

    assert same(client.fork("parent", "child", 1), client.fetch("parent", version=1), FIRST)
    assert client.search("child", "quince3x")
    assert not [hit for hit in client.search("child", "part17.py") if hit.exact]
    assert client.compact("child", FIRST, budget=BUDGET).status() == "done"
    assert client.stats("child")["compactions"] == 0
    client.delete("child")
    assert idle.objects() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("parent", "parent"), "exists"),
        (("nobody", "child"), "unknown"),
        (("parent", "child", 9), "no version 9"),
        (("parent", ""), "non-empty"),
    ],
)
def test_a_fork_that_cannot_be_made_says_why_and_stores_nothing(idle, client, arguments, cause):
    before = idle.objects()

    with pytest.raises(remory.InvalidInputError, match=cause):
        client.fork(*arguments)
    assert idle.objects() == before


def test_a_session_moves_whole_to_another_deployment_tenant_and_id(stack, engine, idle, client, tmp_path):
    compacted(idle, "helper", history(12, "Help."))
    third = [*SECOND, *steps(20, 22)]
    compacted(idle, "parent", third, subagents=["helper"])
    apply_retention(idle.bucket, idle.queue, WorkerSettings(keep_versions=2), print)
    client.handover("parent", repository="acme/ferry", commit="abc123")
    client.research("parent", "Why?").cancel()
    client.compact("parent", [*third, *steps(22, 23)], budget=BUDGET)
    memories = [client.fetch("parent", version=number) for number in (2, 3)]
    versions = client.versions("parent")
    client.export_session("parent", tmp_path / "file")
    elsewhere = IdleService(stack, engine)
    other = elsewhere.client(tenant="zenith")

    assert other.import_session(tmp_path / "file", "Moved / here") == "Moved / here"

    for memory in memories:
        assert same(other.fetch("Moved / here", version=memory.version), memory, third)
    assert [row | {"job": ""} for row in other.versions("Moved / here")] == [row | {"job": ""} for row in versions]
    jobs = sorted((job["kind"], job["status"]) for job in other.jobs())
    assert jobs == [("compaction", "cancelled"), *[("compaction", "done")] * 3, ("research", "cancelled")]
    assert other.read("Moved / here", len(third)) == steps(22, 23)[0]
    assert other.read("Moved / here", 1_000_001)["content"] == "Help."
    assert other.stats("Moved / here")["compactions"] == 3
    assert "abc123" in other.handover(repository="acme/ferry").text

    job = other.compact("Moved / here", [*memories[0].apply(SECOND).messages, *steps(30, 34)], budget=BUDGET)
    elsewhere.work()
    assert job.result(60).version == 4
    assert other.versions("Moved / here")[0]["num_messages"] == len(SECOND) + 8


def test_a_session_that_a_release_stored_can_be_exported_forked_and_continued(idle, tmp_path):
    folder = DATA / "releases" / "30f2c72" / "bucket"
    expected = json.loads((folder / "expected.json").read_text())
    for path in (folder / "v1").rglob("*.*"):
        idle.bucket.create(path.relative_to(folder).as_posix(), path.read_bytes())
    client = idle.client(tenant="acme")

    client.export_session("ferry", tmp_path / "ferry.zip")
    client.import_session(tmp_path / "ferry.zip", session="imported")
    client.fork("ferry", "forked")
    client.delete("ferry")

    for session in ("imported", "forked"):
        memory = client.fetch(session)
        assert memory.apply(expected["history"]).messages == expected["context"]
        assert memory.soft_tokens.tolist() == expected["soft_tokens"]

        job = client.compact(session, [*expected["context"], *steps(100, 120)], budget=2 * BUDGET)
        while idle.work():
            pass
        # Today's checkpoint is another, so only the text can be built on.
        assert written_part(memory.summary) in job.result(60).summary
        assert client.read(session, 3) == expected["history"][3]


def test_an_import_keeps_the_files_id_and_never_replaces_a_session(client, exported):
    with pytest.raises(remory.InvalidInputError, match="exists"):
        client.import_session(exported)
    client.delete("parent")

    assert client.import_session(exported) == "parent"
    assert exported.stat().st_mode & 0o077 == 0


def test_a_file_that_is_cut_or_has_any_bit_flipped_is_refused_or_unharmed(idle, client, exported):
    whole = exported.read_bytes()
    before = idle.objects()
    rng = random.Random(0)
    tenant = tenant_of(client)
    variants = [b"", b"{}", whole[: len(whole) // 2], whole[:-1], whole[1:]]
    for at in rng.sample(range(len(whole)), 150) + rng.sample(range(len(whole) - 3000, len(whole)), 25):
        variants.append(whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :])

    num_refused = 0
    for data in variants:
        try:
            tenant.import_session(io.BytesIO(data), "copy")
        except remory.InvalidInputError:
            num_refused += 1
        else:
            assert same(client.fetch("copy"), client.fetch("parent"), SECOND)
            client.delete("copy")
    assert num_refused > len(variants) / 2
    assert idle.objects() == before


def rewritten(path, change):
    """A file whose index agrees with its changed members, as a faulty tool might write it."""
    with zipfile.ZipFile(path) as archive:
        members = change({name: archive.read(name) for name in archive.namelist() if name != INDEX_NAME})
    index = Index(session="parent", members={name: hash_bytes(data) for name, data in members.items()})
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in (members | {INDEX_NAME: index.to_bytes()}).items():
            archive.writestr(name, data)
    return path


def without(folder):
    return lambda members: {name: data for name, data in members.items() if not name.startswith(folder)}


def newer(members):
    name = next(name for name in members if name.startswith("manifests/"))
    return members | {name: json.dumps(json.loads(members[name]) | {"format_version": 2}).encode()}


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (without("history/"), "history that"),
        (without("tensors/"), "soft tokens that"),
        (without("jobs/"), "job that"),
        (lambda members: members | {"../../other/session.json": b"{}"}, "no part of a session"),
        (newer, "later release"),
    ],
)
def test_a_file_that_is_not_a_whole_session_is_refused_by_its_fault(idle, client, exported, change, cause):
    before = idle.objects()

    with pytest.raises(remory.InvalidInputError, match=cause):
        client.import_session(rewritten(exported, change), "copy")
    assert idle.objects() == before


def test_an_oversized_file_is_refused_before_it_is_unpacked(idle, client, exported, monkeypatch):
    rewritten(exported, lambda members: members | {"calls/9999999998.json": b" " * 5_000_000})
    monkeypatch.setattr(session_file.SessionFile, "_unpack", None)

    for limit, cause in ((1000, "the file takes"), (1_000_000, "once unpacked")):
        with pytest.raises(remory.InvalidInputError, match=f"{cause}.*REMORY_MAX_IMPORT_BYTES"):
            idle.client(max_import_bytes=limit).import_session(exported, "copy")


def test_a_damaged_session_is_not_exported_and_an_earlier_file_is_kept(idle, client, exported):
    good = exported.read_bytes()
    idle.bucket.mend(next(key for key in idle.objects() if "/history/" in key), b"{}")

    with pytest.raises(remory.CorruptDataError, match="history/"):
        client.export_session("parent", exported)
    assert list(exported.parent.glob(".remory-*")) == []
    assert exported.read_bytes() == good


def test_an_export_that_a_job_overtakes_imports_as_a_session_that_goes_on(idle, client, tmp_path, monkeypatch):
    keys = Bucket.keys
    listed = []

    def with_a_job_after_the_first(bucket, prefix, *rest, **options):
        listed.append(prefix)
        if len(listed) == 2:
            compacted(idle, "parent", [*SECOND, *steps(20, 22)])
        return keys(bucket, prefix, *rest, **options)

    monkeypatch.setattr(Bucket, "keys", with_a_job_after_the_first)
    client.export_session("parent", tmp_path / "file")
    client.import_session(tmp_path / "file", "copy")

    compacted(idle, "copy", history(40))
    assert client.versions("copy")[0]["num_messages"] == 82


def test_a_damaged_log_of_calls_stops_neither_stats_nor_an_export(idle, client, tmp_path):
    idle.bucket.create(f"{tenant_of(client).session('parent').keys.calls}9999999998.json", b"?")

    client.export_session("parent", tmp_path / "file")

    assert client.stats(client.import_session(tmp_path / "file", "copy"))["compactions"] == 2
    assert client.stats("parent")["calls"] == 0


def before_each_write(monkeypatch, act):
    create = Bucket.create

    def watched(bucket, key, data):
        act(key)
        return create(bucket, key, data)

    monkeypatch.setattr(Bucket, "create", watched)


@pytest.mark.parametrize("failing", ["/tensors/", "/submissions/", "session.json"])
def test_an_outage_during_an_import_leaves_nothing(idle, client, exported, monkeypatch, failing):
    before = idle.objects()

    def fail(key):
        assert client.fetch("copy") is None
        if failing in key:
            raise remory.UnavailableError("S3 is away")

    before_each_write(monkeypatch, fail)
    with pytest.raises(remory.UnavailableError):
        client.import_session(exported, "copy")
    assert idle.objects() == before


def test_retention_spares_an_import_and_any_other_purge_fails_it_cleanly(idle, client, exported, monkeypatch):
    def purge(key):
        if key.endswith("spared/session.json"):
            apply_retention(idle.bucket, idle.queue, WorkerSettings(), print)
        if key.endswith("purged/session.json"):
            purge_ended_generations(idle.bucket, key.removesuffix("session.json"))

    before_each_write(monkeypatch, purge)
    client.import_session(exported, "spared")
    with pytest.raises(remory.UnavailableError, match="try again"):
        client.import_session(exported, "purged")

    assert same(client.fetch("spared"), client.fetch("parent"), SECOND)
    assert not [key for key in idle.objects() if "/purged/" in key]


def test_a_purge_that_a_copys_head_overtakes_leaves_its_objects(idle, client, monkeypatch):
    client.fork("parent", "child")
    head_key = "v1/default/child/session.json"
    head = idle.bucket.get(head_key)
    idle.bucket.delete(head_key)
    delete = Bucket.delete

    def as_the_head_arrives(bucket, key):
        bucket.create(head_key, head)
        delete(bucket, key)

    monkeypatch.setattr(Bucket, "delete", as_the_head_arrives)
    assert purge_ended_generations(idle.bucket, "v1/default/child/") == []
    assert same(client.fetch("child"), client.fetch("parent"), SECOND)


def test_the_commands_fork_list_export_and_import(stack, session, tmp_path):
    stack.client().compact(session, FIRST, budget=BUDGET).result(120)
    file = tmp_path / "a b.zip"

    def printed(*words):
        return json.loads(stack.run(*words, "--json").stdout)

    assert printed("fork", session, f"{session}-fork")["version"] == 1
    assert printed("export", f"{session}-fork", "--out", file)["bytes"] == file.stat().st_size
    assert printed("import", file, "--session", f"{session}-copy")["session"] == f"{session}-copy"
    (version,) = printed("versions", f"{session}-copy")["versions"]
    assert f"{version['history_tokens']:,} -> {version['context_tokens']:,}" in stack.run("versions", session).stdout
    assert "exists" in stack.run("import", file, code=2).stderr
    assert "cannot be read" in stack.run("import", tmp_path / "none", code=2).stderr
    assert "cannot be written" in stack.run("export", session, "--out", tmp_path / "no" / "x", code=2).stderr
    assert "the saving is unknown" in stack.run("stats", session).stdout
