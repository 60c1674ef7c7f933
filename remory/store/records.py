"""The stored records of a session. Later releases may add fields, but must read these as they are."""

import json
from datetime import UTC, datetime
from typing import Literal, Self

from pydantic import BaseModel, Field

from remory.context.fold import Fold, Marker
from remory.envelopes import PromptLayout
from remory.errors import CorruptDataError, NewerFormatError
from remory.hashing import hash_bytes
from remory.history.messages import Message, Tool
from remory.store.keys import FORMAT_VERSION


def now() -> datetime:
    return datetime.now(UTC)


class Record(BaseModel, frozen=True):
    format_version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        # The standard library's encoder, because pydantic's refuses half an emoji.
        body = json.dumps(self.model_dump(), default=datetime.isoformat, separators=(",", ":")).encode("ascii")
        return b'%b,"sha256":"%b"}' % (body[:-1], hash_bytes(body).encode())

    @classmethod
    def from_bytes(cls, data: bytes, key: str) -> Self:
        try:
            fields = json.loads(data)
            if fields["format_version"] > FORMAT_VERSION:
                raise NewerFormatError(
                    f"{key} has format version {fields['format_version']}, and this release reads up to "
                    f"{FORMAT_VERSION}: upgrade remory-service"
                )
            stated = fields.pop("sha256", None)
            if stated not in (None, hash_bytes(json.dumps(fields, separators=(",", ":")).encode())):
                raise CorruptDataError(f"{key} is damaged: it fails its SHA-256")
            return cls.model_validate(fields)
        except (KeyError, TypeError, ValueError) as error:
            # Not chained: the parsers' messages quote the history.
            raise CorruptDataError(f"{key} is damaged ({type(error).__name__})") from None


class SessionHead(Record, frozen=True):
    """Names the session's live generation."""

    session: str
    generation: str
    tenant: str | None = None


class Span(BaseModel, frozen=True):
    """The first `count` messages of a history."""

    count: int
    chain: str


class Segment(Record, frozen=True):
    after: Span
    messages: list[Message]


class ModelInfo(BaseModel, frozen=True):
    fingerprint: str
    """Of the actor, tokenizer, checkpoint and dtype."""
    actor: str
    actor_revision: str | None
    model_type: str
    checkpoint: str | None
    trained: bool
    width: int
    dtype: str
    layout: PromptLayout


class SoftTokensInfo(BaseModel, frozen=True):
    sha256: str
    xxh3_128: str | None = None
    count: int
    node_depths: list[int]
    source_tokens: int
    """Positions that the encoder read, the earlier memory's included."""
    built_from: Literal["history", "parent"]


class Manifest(Record, frozen=True):
    tenant: str
    session: str
    version: int
    parent: int | None
    job: str
    submission: int
    created_at: datetime = Field(default_factory=now)
    fingerprint: str
    """Of the model, the renderer and the prefix. Soft tokens are built on only while it stays the same."""
    model: ModelInfo
    history: Span
    """What was submitted, and is archived."""
    covers: Span
    """What the memory stands for. Later messages are kept as they are."""
    tools: list[Tool]
    fold: Fold | None
    """None if the history fitted as it was."""
    summary_source: str | None
    summary_ids_sha256: str
    context_prefix_chain: str
    soft_tokens: SoftTokensInfo
    budget: int
    history_tokens: int
    context_tokens: int
    notes: dict[str, str]
    """Each way in which this memory is less than it might be: a stable code, and a sentence."""

    @property
    def marker(self) -> Marker:
        return Marker.of(self.tenant, self.session, self.version, self.covers.chain)
