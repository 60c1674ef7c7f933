"""Reading a history, a summary or a data set from a user's file."""

import codecs
import gzip
import io
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import chardet

from remory.errors import InvalidInputError
from remory.history.checks import check_messages, check_tools
from remory.history.formats.openai import with_tool_calls
from remory.history.formats.reading import Reading
from remory.history.formats.tools import wrapped
from remory.history.limits import (
    MAX_BYTES,
    MAX_SUMMARY_BYTES,
    MAX_VALUES,
    check_bytes,
    check_depth,
    too_deep,
)
from remory.history.messages import Message, Tool
from remory.transcripts.detect import Conversation, find_conversations
from remory.transcripts.json_text import Parsed, parse_values

_CHUNK_BYTES = 1 << 20
_GZIP_MAGIC = b"\x1f\x8b"
# Unicode, and what Windows saves as "ANSI". Each further code page makes a wrong guess more likely.
_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "cp1250", "cp1251", "cp932", "gb18030", "cp949", "big5hkscs"),
)


@dataclass(frozen=True, kw_only=True)
class Transcript:
    """One conversation of a log as OpenAI chat messages, and an account of what was left out."""

    format: str
    messages: list[Message]
    tools: list[Tool]
    skipped: dict[str, int]
    """Records that are known to hold nothing for the conversation, counted by type."""
    unknown: dict[str, int]
    """Types that no reader knows. Such a block is kept as JSON text; such a record is left out."""
    notes: list[str]
    conversations: int
    """How many conversations the file holds."""

    @property
    def warnings(self) -> list[str]:
        """What the user should hear before relying on the messages."""
        if not self.unknown:
            return self.notes
        counts = ", ".join(f"{kind} ({count})" for kind, count in self.unknown.items())
        consequence = "Such blocks are kept as text, and such records are left out."
        return [*self.notes, f"Unknown types: {counts}. {consequence}"]


def read_transcript(path: Path, conversation: int | None = None) -> Transcript:
    """Read one conversation of a log in any known format, gzipped or not.

    Conversations are numbered from 1, and the first is the default. `-` is standard input.
    """
    with _errors_naming(path):
        parsed, notes = _parse_log(path)
        found = find_conversations(parsed.values)
        if conversation is not None and not 1 <= conversation <= len(found):
            raise InvalidInputError(
                f"it has no conversation {conversation}; choose from 1 to {len(found)}"
            )
        if conversation is None and len(found) > 1:
            notes.append(
                f"The file holds {len(found)} conversations, and this is the first. "
                f"Pick another with --conversation N, from 1 to {len(found)}."
            )
        number = conversation or 1
        lines = {id(value): line for value, line in zip(parsed.values, parsed.lines, strict=True)}
        reading = Reading(lines)
        reading.notes += notes
        try:
            return _read_conversation(found[number - 1], reading, len(found))
        except InvalidInputError as error:
            message = f"{reading.place}: {error}" if reading.place else str(error)
            if len(found) > 1:
                message = f"conversation {number}: {message}"
            raise InvalidInputError(message) from error


def read_text(path: Path, most_bytes: int = MAX_SUMMARY_BYTES) -> str:
    """Read a text file, gzipped or not. `-` is standard input."""
    with _errors_naming(path):
        text, _ = _decode(b"".join(_unpacked_chunks(path, most_bytes)), is_whole=True)
        return text


def read_json_values(path: Path) -> list[Any]:
    """Read every JSON value in a file of any size: one document, or JSON Lines."""
    text = read_text(path, most_bytes=sys.maxsize)
    with _errors_naming(path):
        parsed = parse_values(text)
        if parsed.cut_line:
            raise InvalidInputError(f"line {parsed.cut_line}: not JSON: it is cut off")
        return parsed.values


@contextmanager
def _errors_naming(path: Path) -> Iterator[None]:
    """Turn whatever goes wrong with a file into an `InvalidInputError` that names it."""
    try:
        yield
    except InvalidInputError as error:
        separator = "," if str(error).startswith("line ") else ":"
        raise InvalidInputError(f"{path}{separator} {error}") from error
    except RecursionError as error:
        # JSON inside a string escapes the check of the file's own depth.
        raise too_deep(f"{path}: a value") from error
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"{path} cannot be read: {cause}") from error


def _read_conversation(
    conversation: Conversation, reading: Reading, num_conversations: int
) -> Transcript:
    format_name = conversation.read(reading)
    messages = with_tool_calls(check_messages(reading.finish()), reading)
    return Transcript(
        format=format_name,
        messages=messages,
        tools=[wrapped(tool) for tool in check_tools(reading.tools)],
        skipped=dict(reading.skipped),
        unknown=dict(reading.unknown),
        notes=reading.notes,
        conversations=num_conversations,
    )


def _parse_log(path: Path) -> tuple[Parsed, list[str]]:
    """Return a log's JSON values, and notes for the user.

    A log that is still being written may stop anywhere: in a line, a character or a gzip stream.
    """
    notes = []
    error_suffix = ""
    data = bytearray()
    try:
        for chunk in _unpacked_chunks(path, MAX_BYTES):
            data += chunk
    except EOFError:
        notes.append("The gzip stream is cut off, so the end of the log may be missing.")
        error_suffix = "; its gzip stream is cut off"
    try:
        text, encoding = _decode(data, is_whole=False)
        parsed = parse_values(text, MAX_VALUES)
    except InvalidInputError as error:
        raise InvalidInputError(f"{error}{error_suffix}") from error
    if not encoding.lower().startswith("utf") and not text.isascii():
        notes.append(
            f"The file is not UTF-8 and was read as {encoding}, which is a guess. "
            "If its text looks wrong, save it as UTF-8."
        )
    if not parsed.values:
        raise InvalidInputError(f"it is empty{error_suffix}")
    for value, line in zip(parsed.values, parsed.lines, strict=True):
        check_depth(value, f"line {line}: its JSON")
    if parsed.cut_line:
        notes.append(f"Line {parsed.cut_line}, the last, is cut off and was left out.")
    return parsed, notes


def _unpacked_chunks(path: Path, most_bytes: int) -> Iterator[bytes]:
    """Yield a file's bytes, unpacked if it is gzipped. The limit applies to both forms."""
    if str(path) == "-":
        data = _read_stream(sys.stdin.buffer, most_bytes)
    else:
        with path.open("rb") as file:
            check_bytes(path.stat().st_size, "it", most_bytes)
            data = _read_stream(file, most_bytes)
    if not data.startswith(_GZIP_MAGIC):
        yield data
        return
    with gzip.GzipFile(fileobj=io.BytesIO(data)) as unpacked:
        while chunk := unpacked.read1(_CHUNK_BYTES):
            check_bytes(unpacked.tell(), "unpacked, it", most_bytes)
            yield chunk


def _read_stream(stream: BinaryIO, most_bytes: int) -> bytes:
    """Read a stream in pieces, since one read of the limit's size would allocate all of it."""
    pieces = []
    size = 0
    while piece := stream.read(_CHUNK_BYTES):
        pieces.append(piece)
        size += len(piece)
        check_bytes(size, "it", most_bytes)
    return b"".join(pieces)


def _decode(data: bytes | bytearray, *, is_whole: bool) -> tuple[str, str]:
    """Return the text, with plain line breaks, and the encoding that it was read in."""
    # Most of a log is ASCII, so all of it is examined, less what may be half a UTF-32 character.
    length = len(data) if is_whole else len(data) - len(data) % 4
    detected = chardet.detect(data, max_bytes=max(1, length), include_encodings=_ENCODINGS)
    encoding = detected["encoding"]
    if encoding is None:
        raise InvalidInputError("it is binary, or text in an unknown encoding; save it as UTF-8")
    try:
        text = codecs.getincrementaldecoder(encoding)().decode(data, final=is_whole)
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InvalidInputError(
            f"line {line}: not valid {error.encoding}; save the file as UTF-8"
        ) from error
    return text.replace("\r\n", "\n").replace("\r", "\n"), encoding
