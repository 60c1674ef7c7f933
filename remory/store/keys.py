"""Every key in the bucket is spelt here. docs/storage.md shows the whole layout.

A tenant has a folder, and each of its sessions a folder within that. A session's folder holds its
head, and a folder for each generation: deleting a session and using its id again begins a new one.
"""

import re
from dataclasses import dataclass
from typing import Literal

from remory.hashing import hash_json

FORMAT_VERSION = 1
LAST_NUMBER = 9_999_999_999
ROOT_PREFIX = "v1/"

Lane = Literal["compaction", "research", "index"]
"""A kind of work, with a queue of its own."""

# Lower case only, because S3 servers that keep objects as files may fold case.
_ORDINARY_NAME = re.compile(r"[a-z0-9][a-z0-9_.@=-]{0,99}")
_HASHED_NAME = re.compile(r"([A-Za-z0-9_-]{0,48})~[0-9a-f]{32}")
_JOB_KEY = re.compile(r"((?:[^/]+/){4})(?:jobs(?=/\w+/states/)|research)/([0-9a-f]{32})/.+")
_LONGEST_SLUG = 48


def safe_name(name: str) -> str:
    """Turn any id into one path segment.

    An ordinary id stays as it is. Any other gets `~` and its hash, so the two kinds never collide.
    """
    # MinIO reserves xl.meta for its own files.
    if _ORDINARY_NAME.fullmatch(name) and name != "xl.meta":
        return name
    return f"{_slug(name)[:_LONGEST_SLUG]}~{hash_json(name)[:32]}"


def is_safe_name(text: str) -> bool:
    return bool(_ORDINARY_NAME.fullmatch(text) or _HASHED_NAME.fullmatch(text))


def may_name_id_with(safe: str, part: str) -> bool:
    """Tell from a safe name alone whether its id may hold `part`, in any case."""
    hashed = _HASHED_NAME.fullmatch(safe)
    if hashed is None:
        return part.lower() in safe
    return len(hashed[1]) == _LONGEST_SLUG or _slug(part).lower() in hashed[1].lower()


def _slug(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9_-]+", "-", name)


def tenant_prefix(tenant: str) -> str:
    return f"{ROOT_PREFIX}{safe_name(tenant)}/"


def session_prefix(tenant: str, session: str) -> str:
    return f"{tenant_prefix(tenant)}{safe_name(session)}/"


def probe_prefix(token: str) -> str:
    # Not a folder, which would be taken for a tenant's.
    return f"{ROOT_PREFIX}_probe-{token}-"


def subfolder(folder: str, name: str) -> str:
    return f"{folder}{name}/"


def folder_name(folder: str) -> str:
    """Return the last segment of a folder's prefix."""
    return folder.split("/")[-2]


def parent_folder(folder: str) -> str:
    return folder.removesuffix(f"{folder_name(folder)}/")


def is_session_folder(folder: str) -> bool:
    """Tell a session's folder from one of ours, whose name begins with `_` and has no `~`."""
    name = folder_name(folder)
    return not name.startswith("_") or "~" in name


def head_key(session_folder: str) -> str:
    return f"{session_folder}session.json"


def pending_prefix(tenant_folder: str, lane: Lane = "compaction") -> str:
    if lane == "compaction":
        return f"{tenant_folder}_pending/"
    return f"{tenant_folder}_pending-{lane}/"


def pending_key(tenant_folder: str, pending_id: str, lane: Lane) -> str:
    return f"{pending_prefix(tenant_folder, lane)}{pending_id}.json"


def record_name(key: str) -> str:
    """Return a record's file name without `.json`."""
    return key.rpartition("/")[2].removesuffix(".json")


def numbered_key(prefix: str, number: int) -> str:
    """Name a numbered record. S3 lists in ascending order, so names count down: newest first."""
    return f"{prefix}{LAST_NUMBER - number:010d}.json"


def number_of(key: str) -> int:
    return LAST_NUMBER - int(record_name(key))


def job_of_key(key: str) -> tuple[str, str] | None:
    """Return the generation's folder and the job's id, for a compaction's state or for research."""
    found = _JOB_KEY.fullmatch(key)
    return (found[1], found[2]) if found else None


def repository_prefix(tenant_folder: str, repository: str) -> str:
    # Not a folder of its own, which an earlier release's retention takes for a deleted generation.
    return f"{tenant_folder}_repositories/{hash_json(repository)[:32]}-"


def next_repository_key(prefix: str, newest_key: str | None, generation: str) -> str:
    """Name a repository's next entry. Names count down, so the newest is listed first."""
    if newest_key is None:
        number = LAST_NUMBER
    else:
        number = int(newest_key.removeprefix(prefix).partition("-")[0]) - 1
    return f"{prefix}{number:010d}-{generation}.json"


def generation_in_repository_key(key: str) -> str:
    return record_name(key).split("-", 2)[-1]


def index_segment_key(index_folder: str, start: int, end: int, chain: str) -> str:
    return f"{index_folder}{start}-{end}-{chain}.json"


def parse_index_segment_key(key: str) -> tuple[int, int, str]:
    """Return the `start`, `end` and `chain` that `index_segment_key` was given."""
    start, end, chain = record_name(key).split("-")
    return int(start), int(end), chain


@dataclass(frozen=True)
class GenerationKeys:
    """The keys and folders within one generation of a session."""

    prefix: str

    @property
    def manifests(self) -> str:
        return f"{self.prefix}manifests/"

    @property
    def retired_manifests(self) -> str:
        return f"{self.prefix}retired/"

    @property
    def tensors(self) -> str:
        return f"{self.prefix}tensors/"

    def tensor(self, sha256: str) -> str:
        return f"{self.tensors}{sha256}.safetensors"

    @property
    def history(self) -> str:
        return f"{self.prefix}history/"

    def history_segment(self, chain: str) -> str:
        return f"{self.history}{chain}.json"

    @property
    def submissions(self) -> str:
        return f"{self.prefix}submissions/"

    @property
    def jobs(self) -> str:
        return f"{self.prefix}jobs/"

    def job_request(self, job: str) -> str:
        return f"{self.jobs}{job}/request.json"

    def job_states(self, job: str) -> str:
        return f"{self.jobs}{job}/states/"

    @property
    def all_research(self) -> str:
        return f"{self.prefix}research/"

    def research(self, job: str) -> str:
        return f"{self.all_research}{job}/"

    def research_question(self, job: str) -> str:
        return f"{self.research(job)}question.json"

    def research_attempts(self, job: str) -> str:
        return f"{self.research(job)}attempts/"

    def research_ending(self, job: str) -> str:
        return f"{self.research(job)}ending.json"

    @property
    def memos(self) -> str:
        return f"{self.prefix}memos/"

    def memo(self, page_name: str) -> str:
        return f"{self.memos}{page_name}.json"

    @property
    def indexes(self) -> str:
        return f"{self.prefix}index/"

    def anchors(self, anchors_version: int, chain: str) -> str:
        return f"{self.prefix}anchors/{anchors_version}-{chain}.json"

    @property
    def subagents(self) -> str:
        return f"{self.prefix}subagents/"

    @property
    def subagent_tensors(self) -> str:
        # Not among the tensors, where retention would find that no version names them.
        return f"{self.prefix}subagent-tensors/"

    def subagent_tensor(self, sha256: str) -> str:
        return f"{self.subagent_tensors}{sha256}.safetensors"

    @property
    def calls(self) -> str:
        return f"{self.prefix}calls/"

    @property
    def origin(self) -> str:
        return f"{self.prefix}origin.json"

    @property
    def repository_link(self) -> str:
        return f"{self.prefix}repository.json"
