"""A session's stored records. Later releases may add fields, but must read these as they are."""

import json
from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, model_serializer

from remory.context.fold import Fold, Marker
from remory.envelopes import PromptLayout
from remory.errors import CorruptDataError, NewerFormatError
from remory.hashing import hash_bytes, hash_json
from remory.history.chain import hash_chain
from remory.history.messages import SIGNED_REASONING, Message, Tool
from remory.history.signatures import without_signatures
from remory.ledger.repeats import Repeats
from remory.store.flags import Flag, flags_of
from remory.store.keys import FORMAT_VERSION

POSITIONS_PER_SUBAGENT = 1_000_000
"""Message n of a session's k-th sub-agent has the position k * 1,000,000 + n. No history is that
long, so the positions neither collide nor move as the session's own history grows."""


def now() -> datetime:
    return datetime.now(UTC)


class Record(BaseModel, frozen=True):
    """A JSON object in S3. Its last field is the SHA-256 of the others."""

    format_version: int = FORMAT_VERSION

    def to_bytes(self) -> bytes:
        # The standard library's encoder, because pydantic's refuses half an emoji.
        text = json.dumps(self._to_fields(), default=datetime.isoformat, separators=(",", ":"))
        body = text.encode("ascii")
        # The hash is spliced in before the closing brace, which spares a second encoding.
        return b'%b,"sha256":"%b"}' % (body[:-1], hash_bytes(body).encode())

    @classmethod
    def from_bytes(cls, data: bytes, key: str) -> Self:
        try:
            fields = json.loads(data)
            if fields["format_version"] > FORMAT_VERSION:
                raise NewerFormatError(
                    f"{key} has format version {fields['format_version']}, and this release "
                    f"reads up to {FORMAT_VERSION}: upgrade remory-service"
                )
            stated = fields.pop("sha256", None)
            actual = hash_bytes(json.dumps(fields, separators=(",", ":")).encode())
            if stated not in (None, actual):
                raise CorruptDataError(f"{key} is damaged: it fails its SHA-256")
            return cls._from_fields(fields)
        except (LookupError, TypeError, ValueError) as error:
            # Not chained: the parsers' messages quote the history.
            raise CorruptDataError(f"{key} is damaged ({type(error).__name__})") from None

    def _to_fields(self) -> dict[str, Any]:
        return self.model_dump()

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls.model_validate(fields)


class SessionHead(Record, frozen=True):
    """Names the session's live generation."""

    session: str
    generation: str
    tenant: str | None = None


class Span(BaseModel, frozen=True):
    """The first `count` messages of a history, identified by their hash chain."""

    count: int
    chain: str
    flags: list[Flag] | None = None
    """The flags that a whole history was submitted with. If None, its segments' own flags hold."""

    @classmethod
    def of(cls, messages: Sequence[Message]) -> Self:
        """Return the span of a whole history as it is submitted."""
        return cls(count=len(messages), chain=hash_chain(messages)[-1], flags=flags_of(messages))

    @property
    def cache_key(self) -> str:
        """A name for what is derived from these messages. It changes if a flag is corrected."""
        return hash_json(self.model_dump()) if self.flags else self.chain

    @model_serializer(mode="wrap")
    def _without_null_flags(self, dump: Callable[[Self], dict[str, Any]]) -> dict[str, Any]:
        return {name: value for name, value in dump(self).items() if value is not None}


class Segment(Record, frozen=True):
    """A run of the raw history, and the beginning that it follows.

    Signed reasoning is stored beside the messages, as pairs of an index and the annotation. Inside
    a message, an older release would hash it, and take the segment for damaged.
    """

    after: Span
    messages: list[Message]

    def _to_fields(self) -> dict[str, Any]:
        fields = self.model_dump()
        signed = [
            [index, message[SIGNED_REASONING]]
            for index, message in enumerate(self.messages)
            if SIGNED_REASONING in message
        ]
        if signed:
            fields["messages"] = [without_signatures(message) for message in fields["messages"]]
            fields[SIGNED_REASONING] = signed
        return fields

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        for index, details in fields.pop(SIGNED_REASONING, []):
            fields["messages"][index][SIGNED_REASONING] = details
        return cls.model_validate(fields)


class ModelInfo(BaseModel, frozen=True):
    fingerprint: str
    """A hash of the actor, tokenizer, checkpoint and dtype."""
    actor: str
    actor_revision: str | None
    model_type: str
    checkpoint: str | None
    trained: bool
    width: int
    dtype: str
    layout: PromptLayout

    def reads_memories_of(self, other: "ModelInfo") -> bool:
        """Soft tokens are written for an actor, so they outlast the checkpoint that wrote them."""
        if self.actor_revision is None:
            # A folder's name says nothing of the weights in it.
            return self.fingerprint == other.fingerprint
        return (self.actor_revision, self.dtype) == (other.actor_revision, other.dtype)


class SoftTokensInfo(BaseModel, frozen=True):
    sha256: str
    xxh3_128: str | None = None
    count: int
    node_depths: list[int]
    source_tokens: int
    """Positions that the encoder read, the earlier memory's included."""
    built_from: Literal["history", "parent"]


class Subagent(Record, frozen=True):
    """A finished sub-agent, as its parent's session keeps it."""

    number: int
    """Counts the parent's sub-agents from 1."""
    session: str
    history: Span
    summary: str
    soft_tokens: SoftTokensInfo | None
    model_fingerprint: str | None
    replaces: list[int] = Field(default_factory=list)
    """The numbers under which a beginning of the same work was taken in before."""

    @property
    def first_position(self) -> int:
        return self.number * POSITIONS_PER_SUBAGENT


class Tally(BaseModel, frozen=True):
    """What a version cost, and how the agent had fared since the one before."""

    added: dict[str, int]
    """The counters that docs/storage.md lists, for this version alone."""
    totals: dict[str, int]
    """The same for the session, up to and including this version."""
    task: str = ""
    """A hash of the first user turn."""
    counted_until: int = 0
    """The most messages that a history of that task has had. Their calls are not counted again."""

    @property
    def repeats(self) -> Repeats:
        counts = {
            name: self.added.get(f"before_{name}", 0) + self.added.get(f"after_{name}", 0)
            for name in Repeats.model_fields
        }
        return Repeats(**counts)

    @property
    def summary_tokens(self) -> int:
        return self.added.get("summary_tokens", 0)

    @property
    def encoder_tokens(self) -> int:
        return self.added.get("encoder_tokens", 0)


class Manifest(Record, frozen=True):
    """One version of a session's memory. The version exists once this is written."""

    tenant: str
    session: str
    version: int
    parent: int | None
    job: str
    submission: int
    created_at: datetime = Field(default_factory=now)
    fingerprint: str
    """A hash of the model, renderer and prefix. A version builds only on one with the same."""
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
    returns_signed_reasoning: bool = True
    """Whether contexts carry signed reasoning. A version that was stored without this field does
    not, so that its contexts keep their bytes."""
    # An earlier release's worker writes none of the rest.
    parts: dict[str, int] | None = None
    """The context's tokens, by the part that they are in."""
    tally: Tally | None = None
    subagents: list[Subagent] | None = None
    copied_tag: str | None = None
    """For a version that was made in another session: its marker's tag there. Keeping it lets an
    agent go on from the context that it holds."""

    @classmethod
    def _from_fields(cls, fields: dict[str, Any]) -> Self:
        return cls.model_validate({"returns_signed_reasoning": False} | fields)

    @property
    def marker(self) -> Marker:
        return Marker(self.version, self.copied_tag) if self.copied_tag else self._own_marker

    def has_marker(self, marker: Marker) -> bool:
        """A client of an earlier release ignores `copied_tag`, and writes the other marker."""
        return marker in (self.marker, self._own_marker)

    @property
    def compaction_tokens(self) -> int:
        return self.tally.summary_tokens + self.tally.encoder_tokens if self.tally else 0

    @property
    def _own_marker(self) -> Marker:
        return Marker.of(self.tenant, self.session, self.version, self.covers.chain)
