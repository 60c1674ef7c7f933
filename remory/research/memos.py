"""The memos that research wrote of a session's pages, kept for the next question."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from remory.errors import CorruptDataError
from remory.store.records import Record
from remory.store.session import Session, read_record

_READS_AT_ONCE = 8


class Memo(Record, frozen=True):
    text: str


def read_memos(session: Session, page_names: Sequence[str]) -> dict[int, str]:
    """By the page's number. A damaged memo is passed over."""
    stored = set(session.bucket.keys(f"{session.prefix}memos/"))

    def read(name: str) -> Memo | None:
        try:
            return read_record(session.bucket, key, Memo) if (key := _key(session, name)) in stored else None
        except CorruptDataError:
            return None

    with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
        return {number: memo.text for number, memo in enumerate(pool.map(read, page_names)) if memo}


def write_memo(session: Session, page_name: str, text: str) -> None:
    session.bucket.create(_key(session, page_name), Memo(text=text).to_bytes())


def _key(session: Session, page_name: str) -> str:
    return f"{session.prefix}memos/{page_name}.json"
