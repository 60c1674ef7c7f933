"""Storing an exported session. Versions keep their numbers and contexts. Jobs get new ids."""

import secrets
from collections.abc import Iterator
from contextlib import suppress

from remory.copies.generation import Origin, moved_to, new_generation
from remory.copies.session_file import SessionFile
from remory.errors import CorruptDataError
from remory.jobs.log import JobLog, Request, Submission
from remory.research.log import Ending, Question, ResearchLog
from remory.store.bucket import Bucket
from remory.store.records import Manifest
from remory.store.repositories import add_to_repository
from remory.store.session import Session

_ORDERING_DIGITS = 16
"""This much of a research job's id says when it was asked."""


def import_session(bucket: Bucket, tenant: str, session_id: str, file: SessionFile) -> Session:
    origin = Origin(kind="import", session=file.index.session)
    with new_generation(bucket, tenant, session_id, origin) as session:
        # An id is unique within a tenant, to which the same file may come twice.
        compactions = {
            _job_in(name): JobLog.of(session, request).id for name, request in file.records(Request)
        }
        research = {
            _job_in(name): _job_in(name)[:_ORDERING_DIGITS] + secrets.token_hex(8)
            for name in file.names[Question]
        }
        for name, data in _renamed(file, session, compactions | research):
            bucket.create(session.prefix + name, data)
        _cancel_unfinished(session, list(compactions.values()), list(research.values()))
    index = file.index
    if index.repository:
        add_to_repository(session, index.repository, index.commit, index.outcome)
    return session


def _renamed(
    file: SessionFile, session: Session, new_ids: dict[str, str]
) -> Iterator[tuple[str, bytes]]:
    for name, manifest in file.records(Manifest):
        yield name, moved_to(session, manifest, new_ids.get(manifest.job, "")).to_bytes()
    for name, submission in file.records(Submission):
        yield name, Submission(job=new_ids[submission.job]).to_bytes()

    rewritten = {*file.names[Manifest], *file.names[Submission]}
    for name in file.index.members:
        if name.startswith(("jobs/", "research/")):
            old_id = _job_in(name)
            if old_id in new_ids:
                yield name.replace(old_id, new_ids[old_id], 1), file.read(name)
        elif name not in rewritten:
            yield name, file.read(name)


def _cancel_unfinished(session: Session, compactions: list[str], research: list[str]) -> None:
    """No queue here knows of the jobs that were under way, so they would never end."""
    for job_id in compactions:
        job = JobLog(session, job_id)
        with suppress(CorruptDataError):
            if job.find_state():
                job.update(lambda state: None if state.has_ended else state.then("cancelled"))
    for job_id in research:
        ResearchLog(session, job_id).end(Ending(status="cancelled"))


def _job_in(name: str) -> str:
    return name.split("/")[1]
