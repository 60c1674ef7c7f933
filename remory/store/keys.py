"""Names in the bucket. docs/storage.md shows the whole layout."""

import re
from typing import Literal

from remory.hashing import hash_json

FORMAT_VERSION = 1
LAST_NUMBER = 9_999_999_999
ROOT_PREFIX = "v1/"

Lane = Literal["compaction", "research", "index"]
"""A kind of work, with a queue of its own."""

# Lower case only, because S3 servers that keep objects as files may fold case.
_ORDINARY = re.compile(r"[a-z0-9][a-z0-9_.@=-]{0,99}")


def safe_name(name: str) -> str:
    """One path segment for any id. No ordinary id holds `~`, so the two kinds never meet."""
    # MinIO reserves xl.meta for its own files.
    if _ORDINARY.fullmatch(name) and name != "xl.meta":
        return name
    return f"{re.sub(r'[^A-Za-z0-9_-]+', '-', name)[:48]}~{hash_json(name)[:32]}"


def tenant_prefix(tenant: str) -> str:
    return f"{ROOT_PREFIX}{safe_name(tenant)}/"


def session_prefix(tenant: str, session: str) -> str:
    return f"{tenant_prefix(tenant)}{safe_name(session)}/"


def head_key(session_folder: str) -> str:
    return f"{session_folder}session.json"


def pending_prefix(tenant_folder: str, lane: Lane = "compaction") -> str:
    return f"{tenant_folder}_pending/" if lane == "compaction" else f"{tenant_folder}_pending-{lane}/"


def is_session_folder(folder: str) -> bool:
    """No session's name begins with `_` and lacks `~`, so such names are ours."""
    name = folder.split("/")[-2]
    return not name.startswith("_") or "~" in name


def numbered_key(prefix: str, number: int) -> str:
    """S3 lists in ascending order, so counting down puts the newest first."""
    return f"{prefix}{LAST_NUMBER - number:010d}.json"


def number_of(key: str) -> int:
    return LAST_NUMBER - int(key.rpartition("/")[2].removesuffix(".json"))
