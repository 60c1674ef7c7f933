"""The file that `remory export` writes: a ZIP archive of a session's objects, and their index.

It may come from anywhere, so nothing in it is believed until `SessionFile` has checked all of it.
"""

import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Iterator
from typing import IO, TypeVar

from remory.errors import CorruptDataError, InvalidInputError, NewerFormatError
from remory.hashing import hash_bytes
from remory.history.chain import hash_chain
from remory.history.json_size import check_values
from remory.history.limits import MAX_BYTES, check_bytes
from remory.jobs.log import JobState, Request, Submission
from remory.research.log import Attempt, Ending, Question
from remory.savings.calls import CallLog
from remory.store.keys import GenerationKeys, number_of, record_name
from remory.store.records import Manifest, Record, Segment, SoftTokensInfo, Span, Subagent
from remory.tensors import SOFT_TOKENS, load_tensors

R = TypeVar("R", bound=Record)

INDEX_NAME = "remory-session.json"
NAMES = GenerationKeys("")
"""A member is named by its key within the session's generation."""

_HASH = "[0-9a-f]{64}"
_JOB = "[0-9a-f]{32}"
_NUMBERED = r"[0-9]{10}\.json"
_TENSOR = re.compile(rf"(?:subagent-)?tensors/({_HASH})\.safetensors")
_RECORDS: dict[str, type[Record]] = {
    rf"history/{_HASH}\.json": Segment,
    rf"(?:manifests|retired)/{_NUMBERED}": Manifest,
    rf"submissions/{_NUMBERED}": Submission,
    rf"jobs/{_JOB}/request\.json": Request,
    rf"jobs/{_JOB}/states/{_NUMBERED}": JobState,
    rf"research/{_JOB}/question\.json": Question,
    rf"research/{_JOB}/attempts/{_NUMBERED}": Attempt,
    rf"research/{_JOB}/ending\.json": Ending,
    rf"subagents/{_NUMBERED}": Subagent,
    rf"calls/{_NUMBERED}": CallLog,
}
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError)
_DEFLATED_OR_STORED = (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED)


class Index(Record, frozen=True):
    session: str
    members: dict[str, str]
    """The SHA-256 of each of the others."""
    repository: str | None = None
    commit: str | None = None
    outcome: str | None = None


class DamagedFileError(InvalidInputError):
    def __init__(self, fault: str) -> None:
        super().__init__(f"the file is damaged, or is not from `remory export`: {fault}")
        self.fault = fault


class SessionFile:
    """Raises `InvalidInputError` unless the file is whole. Only one member is in memory at once."""

    def __init__(self, file: IO[bytes], max_bytes: int) -> None:
        _check_size(file.seek(0, 2), max_bytes, "the file")
        try:
            self._zip = zipfile.ZipFile(file)
        except _ZIP_ERRORS:
            raise DamagedFileError("it is no complete ZIP archive") from None
        unpacked = sum(member.file_size for member in self._zip.infolist())
        _check_size(unpacked, max_bytes, "the file, once unpacked,")
        self.index = self._parse(INDEX_NAME, self._unpack(INDEX_NAME), Index)
        self.names: dict[type[Record], list[str]] = defaultdict(list)
        """The members that are records, by their kind."""
        self._check()

    def read(self, name: str) -> bytes:
        data = self._unpack(name)
        if hash_bytes(data) != self.index.members[name]:
            raise DamagedFileError(f"{name!r:.200} fails its SHA-256")
        return data

    def records(self, kind: type[R]) -> Iterator[tuple[str, R]]:
        for name in self.names[kind]:
            yield name, self._parse(name, self.read(name), kind)

    def _check(self) -> None:
        rows_in = {}
        for name in self.index.members:
            kinds = (kind for pattern, kind in _RECORDS.items() if re.fullmatch(pattern, name))
            kind = next(kinds, None)
            if kind is not None:
                self.names[kind].append(name)
            else:
                rows_in[name] = self._count_rows(name)
        lengths = self._history_lengths()

        def check_history(name: str, span: Span) -> None:
            if span.count and lengths.get(span.chain) != span.count:
                raise DamagedFileError(f"the history that {name} names is missing")

        def check_rows(name: str, tensor: str, stated: SoftTokensInfo) -> None:
            if rows_in.get(tensor) != stated.count:
                raise DamagedFileError(f"the soft tokens that {name} names are missing")

        def check_subagent(name: str, subagent: Subagent) -> None:
            check_history(name, subagent.history)
            if subagent.soft_tokens:
                tensor = NAMES.subagent_tensor(subagent.soft_tokens.sha256)
                check_rows(name, tensor, subagent.soft_tokens)

        last_submission = max(map(number_of, self.names[Submission]), default=0)
        for name, manifest in self.records(Manifest):
            if manifest.submission > last_submission:
                raise DamagedFileError(f"the submission that {name} names is missing")
            check_history(name, manifest.history)
            if manifest.version != number_of(name):
                raise DamagedFileError(f"{name} is of another version")
            if name.startswith(NAMES.manifests):
                check_rows(name, NAMES.tensor(manifest.soft_tokens.sha256), manifest.soft_tokens)
            for subagent in manifest.subagents or ():
                check_subagent(name, subagent)
        for name, subagent in self.records(Subagent):
            check_subagent(name, subagent)
        for name, request in self.records(Request):
            check_history(name, request.history)
        for name, question in self.records(Question):
            check_history(name, question.history)
        for name, submission in self.records(Submission):
            if NAMES.job_request(submission.job) not in self.index.members:
                raise DamagedFileError(f"the job that {name} names is missing")
        for kind in (JobState, Attempt, Ending, CallLog):
            for _ in self.records(kind):
                pass

    def _count_rows(self, name: str) -> int:
        named = _TENSOR.fullmatch(name)
        if named is None:
            raise DamagedFileError(f"{name!r:.200} is no part of a session")
        data = self.read(name)
        try:
            rows = load_tensors(data)[SOFT_TOKENS]
        except (InvalidInputError, KeyError):
            raise DamagedFileError(f"{name} holds no soft tokens") from None
        if rows.ndim != 2 or self.index.members[name] != named[1]:
            raise DamagedFileError(f"{name} is not the tensor that its name says")
        return len(rows)

    def _history_lengths(self) -> dict[str, int]:
        """Return the length of each history that is there from its first message on."""
        links = []
        for name, segment in self.records(Segment):
            try:
                chain = hash_chain(segment.messages, segment.after.chain)[-1]
            except (AttributeError, LookupError, TypeError, ValueError, RecursionError):
                chain = None
            if not segment.messages or chain != record_name(name):
                raise DamagedFileError(f"{name} fails its hash chain")
            links.append((segment.after, record_name(name), len(segment.messages)))
        lengths: dict[str, int] = {}
        for after, end, count in sorted(links, key=lambda link: link[0].count):
            if after.count == 0 or lengths.get(after.chain) == after.count:
                lengths[end] = after.count + count
        return lengths

    def _unpack(self, name: str) -> bytes:
        try:
            member = self._zip.getinfo(name)
        except KeyError:
            raise DamagedFileError(f"it lacks {name!r:.200}") from None
        check_bytes(member.file_size, f"the file's {name!r:.200}", MAX_BYTES)
        # Python unpacks the other methods without a bound on their output.
        if member.compress_type not in _DEFLATED_OR_STORED:
            raise DamagedFileError(f"{name!r:.200} is packed by an unknown method")
        try:
            with self._zip.open(member) as stream:
                return stream.read(member.file_size)
        except _ZIP_ERRORS:
            raise DamagedFileError(f"{name!r:.200} cannot be unpacked") from None

    @staticmethod
    def _parse(name: str, data: bytes, kind: type[R]) -> R:
        check_values(data, f"the file's {name}")
        try:
            return kind.from_bytes(data, name)
        except NewerFormatError as error:
            raise InvalidInputError(f"the file is from a later release: {error}") from None
        except (CorruptDataError, RecursionError):
            raise DamagedFileError(f"{name} cannot be read") from None


def _check_size(num_bytes: int, limit: int, what: str) -> None:
    if num_bytes > limit:
        raise InvalidInputError(
            f"{what} takes {num_bytes:,} bytes, and REMORY_MAX_IMPORT_BYTES is {limit:,}"
        )
