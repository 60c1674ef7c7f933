"""The finished sub-agents that a session has taken in.

Their histories and soft tokens are copied into the session, so deleting them leaves it whole.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from remory.caching import SharedCache
from remory.errors import CorruptDataError
from remory.hashing import hash_bytes, hash_json
from remory.history.chain import hash_chain
from remory.history.messages import Message
from remory.history.secrets import Mask, secret_masker
from remory.ledger.entries import Entry, build_ledger
from remory.store.records import Span, Subagent
from remory.store.session import Series, Session

MOST_SUBAGENTS = 16
"""How many one call may name, and how many of the newest a context speaks of."""
_RECORD_BYTES = 2000
_RECORDS: SharedCache[Subagent] = SharedCache(8_000_000)


class Finished(NamedTuple):
    """A sub-agent's session, and the history that was last submitted to it."""

    session: Session
    history: Span


def take_in(parent: Session, finished: Sequence[Finished]) -> list[str]:
    """Copy the sub-agents into the parent, and return a hash of each. Safe to repeat."""
    identities = []
    for source, history in finished:
        # A sub-agent's own sub-agents come along, and their soft tokens are already in its own.
        for nested in subagents_of(source):
            known = {(each.session, each.history.chain) for each in all_records(parent)}
            if (nested.session, nested.history.chain) not in known and nested.session != parent.id:
                _copy(nested.model_copy(update={"soft_tokens": None}), source, parent)
        subagent = _describe(source, history)
        identities.append(_identity(subagent))
        if identities[-1] not in map(_identity, all_records(parent)):
            _copy(subagent, source, parent)
    return identities


def subagents_of(session: Session) -> list[Subagent]:
    return without_replaced(all_records(session))


def without_replaced(records: Sequence[Subagent]) -> list[Subagent]:
    """One that went on working, and was taken in again, counts only as it was last."""
    replaced = {number for each in records for number in each.replaces}
    return [each for each in records if each.number not in replaced]


def all_records(session: Session) -> list[Subagent]:
    """Return them oldest first. They never change, so each is downloaded once."""
    series = series_of(session)
    records = []
    for number in series.numbers():
        record = _RECORDS.get(series.key(number)) or series.get(number)
        if record is not None:
            _RECORDS.put(series.key(number), record, _RECORD_BYTES + len(record.summary))
            records.append(record)
    return records[::-1]


def series_of(session: Session) -> Series[Subagent]:
    return Series(session.bucket, session.keys.subagents, Subagent)


def read_rows_file(session: Session, subagent: Subagent) -> bytes:
    assert subagent.soft_tokens is not None
    key = session.keys.subagent_tensor(subagent.soft_tokens.sha256)
    data = session.bucket.get(key)
    if data is None or hash_bytes(data) != subagent.soft_tokens.sha256:
        raise CorruptDataError(f"{key} is missing or damaged")
    return data


def histories_and_mask(
    session: Session, history: Sequence[Message], subagents: Sequence[Subagent]
) -> tuple[list[list[Message]], Mask]:
    """Read the sub-agents' histories. The mask knows their credentials and those of `history`."""
    histories = [session.read_history(each.history) for each in subagents]
    return histories, secret_masker(list(chain(history, *histories)))


def ledger_of(subagent: Subagent, history: Sequence[Message], mask: Mask) -> Iterator[Entry]:
    """Yield a sub-agent's ledger, with the positions that its parent knows its messages by."""
    for entry in build_ledger(history, mask):
        yield replace(entry, position=subagent.first_position + entry.position)


def _describe(source: Session, history: Span) -> Subagent:
    newest = source.versions.last()
    has_rows = newest is not None and newest.soft_tokens.count > 0
    return Subagent(
        number=0,
        session=source.id,
        history=history,
        summary=newest.fold.summary if newest and newest.fold else "",
        soft_tokens=newest.soft_tokens if newest and has_rows else None,
        model_fingerprint=newest.model.fingerprint if newest else None,
    )


def _copy(subagent: Subagent, source: Session, parent: Session) -> None:
    messages = source.read_history(subagent.history)
    parent.write_history(messages)
    beginnings = set(hash_chain(messages))
    replaces = [
        each.number
        for each in all_records(parent)
        if each.session == subagent.session and each.history.chain in beginnings
    ]
    if subagent.soft_tokens is not None:
        key = parent.keys.subagent_tensor(subagent.soft_tokens.sha256)
        parent.bucket.create(key, source.read_tensor(subagent.soft_tokens))
    series = series_of(parent)
    while True:
        number = series.last_number() + 1
        if series.create(
            number, subagent.model_copy(update={"number": number, "replaces": replaces})
        ):
            return


def _identity(subagent: Subagent) -> str:
    return hash_json(subagent.model_dump(include={"session", "history", "summary", "soft_tokens"}))
