"""A new session that goes on from one version of another, and shares no object with it."""

from remory.copies.generation import Origin, moved_to, new_generation
from remory.jobs.log import JobLog
from remory.store.memory import StoredMemory
from remory.store.records import Manifest, Tally
from remory.store.session import Session
from remory.store.subagents import read_rows_file, series_of


def fork(memory: StoredMemory, new_id: str) -> tuple[Session, Manifest]:
    """Return the new session and its one version, which keeps its number."""
    source = memory.session
    manifest = memory.manifest
    request = JobLog(source, manifest.job).request()
    origin = Origin(kind="fork", session=source.id, version=manifest.version)
    with new_generation(source.bucket, source.tenant, new_id, origin) as session:
        session.write_history(memory.submitted_history())
        session.write_tensor(memory.tensor_file)
        _copy_subagents(source, session, manifest)
        job, state = JobLog.submit(session, request)
        job.update(lambda _: state.then("done", version=manifest.version))
        # What the version cost has been counted in the session that made it.
        own = {"parent": None, "submission": state.submission, "tally": Tally(added={}, totals={})}
        copied = moved_to(session, manifest, job.id).model_copy(update=own)
        session.versions.create(copied.version, copied)
    return session, copied


def _copy_subagents(source: Session, session: Session, manifest: Manifest) -> None:
    """Copy those that the version knew of, under the numbers that their positions rest on."""
    last_known = max((each.number for each in manifest.subagents or ()), default=0)
    for subagent in series_of(source).newest_first():
        if subagent.number > last_known:
            continue
        session.write_history(source.read_history(subagent.history))
        if subagent.soft_tokens is not None:
            key = session.keys.subagent_tensor(subagent.soft_tokens.sha256)
            session.bucket.create(key, read_rows_file(source, subagent))
        series_of(session).create(subagent.number, subagent)
