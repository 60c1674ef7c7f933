"""What users stored with a release still opens. tests/integration/test_store.py opens session-v1* on a real S3."""

import hashlib
import json
from dataclasses import asdict

import pytest

import remory
from remory.handover import stored as stored_handovers
from remory.history.chain import hash_chain
from remory.jobs.log import JobLog, JobState, Request, Submission
from remory.jobs.pending import Pending, pending_ids, read_pending
from remory.research.log import Attempt, Ending, Memo, Question, ResearchLog, read_memos
from remory.search.stored import IndexSegment, StoredIndex
from remory.store.bucket import Bucket
from remory.store.keys import tenant_prefix
from remory.store.records import Manifest, Segment, SessionHead
from remory.store.repositories import RepositoryEntry, RepositoryLink
from remory.store.session import Session
from tests.support.paths import DATA

# These stand for users' data. If one no longer opens, mend the code, and never regenerate the folder.
CHECKSUMS = {
    "session-v1": "c67f99b6c7a8d7e706be851ba7286b41359c0978e7fddad2dc2b6865d7065ae2",
    "session-v1-ledger": "22bd8eaf457ee03215767606c12b51f99b340e7f8773cfd76bd98ce7cf73dd82",
    "releases/30f2c72/bucket": "e7bcdceefcf65d06da28f28cf70f181be50682508b7201241ee07ebc324ae5f4",
    "releases/30f2c72/picks": "e82103dc13fbff85b9b4e7d53be62a7a2c5abddfc56e2217bb79518cdd4b2430",
    "releases/30f2c72/starter": "ab582f0dfb43bc0fb68cbb1968aa8ac1e921d256002fc7b5c853f042f7696d1b",
}
BUCKET = DATA / "releases" / "30f2c72" / "bucket"
EXPECTED = json.loads((BUCKET / "expected.json").read_text())
# Where each kind of record lies, and the class that reads it today.
KINDS = {
    "session.json": SessionHead,
    "history/*": Segment,
    "manifests/*": Manifest,
    "retired/*": Manifest,
    "submissions/*": Submission,
    "jobs/*/request.json": Request,
    "jobs/*/states/*": JobState,
    "_pending*/*": Pending,
    "research/*/question.json": Question,
    "research/*/attempts/*": Attempt,
    "research/*/ending.json": Ending,
    "memos/*": Memo,
    "index/*/*": IndexSegment,
    "anchors/*": stored_handovers._Anchors,
    "repository.json": RepositoryLink,
    "_repositories/*": RepositoryEntry,
}


def files_in(folder):
    paths = [path for path in folder.rglob("*") if path.is_file()]
    return dict(sorted((path.relative_to(folder).as_posix(), path.read_bytes()) for path in paths))


def checksum_of(folder):
    listing = "".join(f"{hashlib.sha256(data).hexdigest()}  {name}\n" for name, data in files_in(folder).items())
    return hashlib.sha256(listing.encode()).hexdigest()


def without_additions(today, stored):
    """`today`, less the fields that `stored` does not have, at any depth."""
    if isinstance(today, dict) and isinstance(stored, dict):
        return {key: without_additions(today[key], stored[key]) for key in today if key in stored}
    if isinstance(today, list) and isinstance(stored, list) and len(today) == len(stored):
        return [without_additions(*pair) for pair in zip(today, stored, strict=True)]
    return today


def assert_holds(today, stored):
    assert without_additions(today, stored) == stored


@pytest.fixture
def bucket(monkeypatch):
    """Every bucket reads a copy of the release's objects, and has no connection to S3."""
    objects = files_in(BUCKET)

    def create(_, key, data):
        is_new = key not in objects
        objects.setdefault(key, data)
        return is_new

    def keys(_, prefix, page_size=None):
        return iter(sorted(key for key in objects if key.startswith(prefix)))

    monkeypatch.setattr(Bucket, "__init__", lambda *_: None)
    monkeypatch.setattr(Bucket, "get", lambda _, key: objects.get(key))
    monkeypatch.setattr(Bucket, "create", create)
    monkeypatch.setattr(Bucket, "keys", keys)
    return Bucket(None)


@pytest.fixture
def client(bucket):
    return remory.Client(tenant="acme", s3_bucket="unused")


@pytest.fixture
def session(bucket):
    return Session.find(bucket, "acme", "ferry")


@pytest.mark.parametrize("name", CHECKSUMS)
def test_stored_samples_are_never_regenerated(name):
    assert checksum_of(DATA / name) == CHECKSUMS[name], f"tests/data/{name} was changed: restore it"


def test_every_stored_sample_has_a_checksum():
    folders = [*DATA.glob("session-v*"), *DATA.glob("releases/*/*/")]
    names = {folder.relative_to(DATA).as_posix() for folder in folders if folder.name != "__pycache__"}

    assert names == set(CHECKSUMS)


@pytest.mark.parametrize("pattern", KINDS)
def test_every_field_of_a_stored_record_is_read(pattern):
    buckets = [DATA / name / "v1" for name in CHECKSUMS]
    paths = [path for bucket in buckets for path in bucket.rglob(pattern)]

    assert paths
    for path in paths:
        stored = json.loads(path.read_bytes())
        stored.pop("sha256", None)
        record = KINDS[pattern].from_bytes(path.read_bytes(), path.name)
        assert_holds(json.loads(record.to_bytes()), stored)


def test_no_stored_record_goes_unread():
    read = {path for pattern in KINDS for path in (BUCKET / "v1").rglob(pattern)}

    assert read == set((BUCKET / "v1").rglob("*.json"))


def test_a_stored_memory_gives_the_contexts_that_it_gave(client):
    memory = client.fetch("ferry")
    context = memory.apply(EXPECTED["history"])

    assert (memory.version, memory.soft_tokens.tolist()) == (2, EXPECTED["soft_tokens"])
    assert context.messages == EXPECTED["context"]
    assert context.for_vllm(soft_tokens=False) == EXPECTED["context_for_vllm"]


def test_the_context_of_a_retired_version_still_leads_to_the_newest(client):
    assert client.fetch("ferry", version=1) is None
    assert client.fetch("ferry").apply(EXPECTED["retired_context"]).messages == EXPECTED["context"]


def test_a_repository_keeps_its_sessions_and_what_they_stated(client):
    note = client.handover(repository="acme/ferry")

    assert_holds([asdict(anchor) for anchor in note.anchors], EXPECTED["anchors"])
    assert note.sessions == ["ferry"]
    assert "4f2a9c1" in note.text
    assert "resolved" in note.text
    assert client.handover("ferry").repository == "acme/ferry"


def test_stored_research_keeps_its_answer_or_its_failure(session):
    answered = ResearchLog(session, EXPECTED["research"]["done"])
    failed = ResearchLog(session, EXPECTED["research"]["failed"])

    assert (answered.question().question, answered.num_attempts()) == ("Why did the tests fail?", 1)
    assert_holds(asdict(answered.ending().answer), EXPECTED["answer"])
    assert failed.ending().error_type == remory.ConfigError.__name__


def test_stored_memos_are_found(session):
    assert read_memos(session, [EXPECTED["page"]]) == {0: "The fare was rounded twice."}


def test_a_stored_index_keeps_its_vectors(session):
    segments = StoredIndex(session, EXPECTED["index"]).read(hash_chain(EXPECTED["history"]))

    assert [row.tolist() for segment in segments.values() for row in segment.rows()] == EXPECTED["vectors"]


def test_work_that_a_release_left_unfinished_is_found(bucket, session):
    def pending_in(lane):
        folder = tenant_prefix("acme")
        return [read_pending(bucket, folder, each, lane) for each in pending_ids(bucket, folder, lane=lane)]

    [compaction] = pending_in("compaction")
    [research] = pending_in("research")

    assert JobLog(session, compaction.job).state().status == "queued"
    assert session.read_history(JobLog(session, compaction.job).request().history) == EXPECTED["history"]
    assert research.job == EXPECTED["research"]["queued"]
