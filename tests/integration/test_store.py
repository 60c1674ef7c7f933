import json
from concurrent.futures import ThreadPoolExecutor

import pytest

import remory
from remory.client.memory import stored_memory_of
from remory.hashing import checksum, hash_bytes
from remory.jobs.log import JobLog
from remory.store.records import SoftTokensInfo
from remory.store.segments import SEGMENT_BYTES
from remory.store.session import Session
from tests.support.histories import history, user
from tests.support.paths import DATA


def overwrite(bucket, key, data):
    bucket._s3.put_object(Bucket=bucket.name, Key=key, Body=data)


def test_one_of_many_racing_writers_wins(bucket):
    with ThreadPoolExecutor(8) as pool:
        won = list(pool.map(lambda writer: bucket.create("race", bytes([writer])), range(8)))

    assert won.count(True) == 1
    assert bucket.get("race") == bytes([won.index(True)])


def test_racing_clients_share_one_generation(bucket, session):
    with ThreadPoolExecutor(8) as pool:
        sessions = list(pool.map(lambda _: Session.find_or_create(bucket, "default", session), range(8)))

    assert len({each.generation for each in sessions}) == 1


def test_a_growing_history_is_stored_about_once(bucket, session):
    stored = Session.find_or_create(bucket, "default", session)
    messages = [user(f"{number} " * 2000) for number in range(300)]

    spans = [stored.write_history(messages[:length]) for length in range(30, 301, 30)]

    size = sum(len(bucket.get(key)) for key in bucket.keys(f"{stored.prefix}history/"))
    assert size < len(json.dumps(messages)) + len(spans) * SEGMENT_BYTES
    assert [stored.read_history(span) for span in spans[::3]] == [messages[:n] for n in (30, 120, 210, 300)]


def test_objects_are_laid_out_as_documented(client, bucket):
    job = client.compact("layout", history(20), budget=900)
    manifest = stored_memory_of(job.result(timeout=120)).manifest

    root = f"v1/default/layout/{job._log.session.generation}/"
    assert {key.removeprefix(root) for key in bucket.keys("v1/default/layout/")} == {
        "v1/default/layout/session.json",
        f"history/{manifest.history.chain}.json",
        "submissions/9999999998.json",
        f"jobs/{job.id}/request.json",
        *(f"jobs/{job.id}/states/999999999{digit}.json" for digit in "8765"),
        f"tensors/{manifest.soft_tokens.sha256}.safetensors",
        "manifests/9999999998.json",
    }


def test_damage_is_reported_and_the_earlier_version_still_opens(client, bucket, session):
    client.compact(session, history(20), budget=900).result(timeout=120)
    memory = client.compact(session, history(40), budget=900).result(timeout=120)
    root, manifest = stored_memory_of(memory).session.prefix, stored_memory_of(memory).manifest
    segment = f"{root}history/{manifest.history.chain}.json"

    overwrite(bucket, segment, bucket.get(segment).replace(b"invoice", b"receipt"))
    with pytest.raises(remory.CorruptDataError, match="fails its SHA-256"):
        stored_memory_of(memory).session.read_history(manifest.history)
    for key, data, cause in [
        (f"tensors/{manifest.soft_tokens.sha256}.safetensors", b"damaged", "fails its SHA-256"),
        ("manifests/9999999997.json", b'{"format_version": 2}', "format version 2, and this release reads up to 1"),
        ("manifests/9999999997.json", b"{", "is damaged"),
    ]:
        overwrite(bucket, root + key, data)
        with pytest.raises(remory.CorruptDataError, match=cause):
            client.fetch(session)
    assert client.fetch(session, version=1).version == 1


def test_a_sound_tensor_is_read_without_its_sha256(client, session, monkeypatch):
    memory = client.compact(session, history(20), budget=900).result(timeout=120)
    monkeypatch.setattr("remory.store.session.hash_bytes", lambda _: pytest.fail("the tensor was hashed"))

    data = stored_memory_of(memory).session.read_tensor(stored_memory_of(memory).manifest.soft_tokens)

    assert len(memory.soft_tokens)
    assert data.endswith(memory.soft_tokens.tobytes())


@pytest.mark.parametrize("has_checksum", [True, False])
def test_one_changed_bit_of_a_tensor_is_found(bucket, session, has_checksum):
    stored, data = Session.find_or_create(bucket, "default", session), bytes(range(256)) * 100
    stated = SoftTokensInfo.model_construct(
        sha256=stored.write_tensor(data), xxh3_128=checksum(data) if has_checksum else None
    )
    assert stored.read_tensor(stated) == data

    for at in (0, len(data) // 2, len(data) - 1):
        overwrite(bucket, stored.keys.tensor(stated.sha256), data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :])
        with pytest.raises(remory.CorruptDataError, match="fails its SHA-256"):
            stored.read_tensor(stated)


@pytest.mark.parametrize(("name", "tenant"), [("session-v1", "fixture"), ("session-v1-ledger", "ledger")])
def test_a_session_stored_in_format_1_opens_whole(idle, name, tenant):
    """Never regenerate these folders: they stand for what users have stored."""
    folder, bucket = DATA / name, idle.bucket
    expected = json.loads((folder / "expected.json").read_text())
    for path in (folder / "v1").rglob("*.*"):
        bucket.create(path.relative_to(folder).as_posix(), path.read_bytes())
    client = idle.client(tenant=tenant)

    for version, each in enumerate(expected["versions"], 1):
        memory = client.fetch("Fixture/1", version=version)
        messages = expected["history"][: each["messages"]]

        assert (memory.summary, list(memory.soft_tokens.shape)) == (each["summary"], each["shape"])
        assert hash_bytes(memory.soft_tokens.tobytes()) == each["rows_sha256"]
        assert memory.apply(messages).messages == each["context"]
        assert stored_memory_of(memory).session.raw_history(each["context"]) == messages
        assert remory.Job(JobLog(stored_memory_of(memory).session, each["job"])).result(timeout=0).version == version
    job = client.compact("Fixture/1", messages, tools=expected["tools"], budget=expected["budget"])
    assert (job.id, job.status()) == (each["job"], "done")
    assert client.fetch("Fixture/1").version == len(expected["versions"]) == 3
