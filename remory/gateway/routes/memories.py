"""A session's memory: as JSON, as a tensor, and applied to a history."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, HTTPException, Query, Response
from pydantic import BaseModel, Field

from remory.client.memory import Memory
from remory.gateway.dependencies import StoredSession
from remory.gateway.responses import Json, documented
from remory.gateway.routes.jobs import Messages, StrictBody
from remory.hashing import hash_json
from remory.listings import describe_memory
from remory.store.keys import LAST_NUMBER
from remory.store.memory import StoredMemory
from remory.store.records import Manifest
from remory.store.session import Session
from remory.tensors import SOFT_TOKENS, save_tensors

_BYTES = "application/octet-stream"
_UNCHANGED: dict[int | str, dict[str, Any]] = {
    304: {"description": "If-None-Match names this version"}
}

router = APIRouter(prefix="/v1/sessions/{session}", tags=["memories"])

Version = Annotated[
    int | None, Query(ge=1, le=LAST_NUMBER, description="A version other than the newest.")
]
IfNoneMatch = Annotated[str, Header(description="The ETag of an earlier reply.")]


class MemoryView(BaseModel):
    session: str
    version: int
    parent: int | None
    actor: str = Field(description="The only model that can read the soft tokens.")
    summary: str
    summary_source: str | None
    num_soft_tokens: int
    trained: bool
    source_tokens: int
    history_tokens: int
    context_tokens: int
    budget: int
    notes: dict[str, str]
    messages: list[dict[str, Any]] = Field(
        description="The context of the submitted history, as text."
    )
    ledger: list[dict[str, Any]]


class ContextRequest(StrictBody):
    messages: Messages
    format: Literal["text", "vllm"] = Field(
        default="text", description="vllm adds the soft tokens."
    )
    model: str | None = Field(
        default=None, description="With vllm, any model but the memory's is refused."
    )


class ContextView(BaseModel):
    version: int
    messages: list[dict[str, Any]]


@router.get("/memory", response_model=MemoryView, responses=_UNCHANGED)
def get_memory(
    stored: StoredSession, version: Version = None, if_none_match: IfNoneMatch = ""
) -> Response:
    """The newest memory, or that version. 404 while there is none."""
    return _reply_unless_cached(
        stored, version, if_none_match, lambda memory: Json(describe_memory(memory))
    )


@router.get(
    "/memory/tensor",
    response_class=Response,
    responses={
        200: {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}},
        **_UNCHANGED,
    },
)
def get_tensor(
    stored: StoredSession, version: Version = None, if_none_match: IfNoneMatch = ""
) -> Response:
    """A safetensors file with `soft_tokens`: [rows, width] in the actor's dtype, or no rows."""

    def as_file(memory: StoredMemory) -> Response:
        return Response(save_tensors({SOFT_TOKENS: memory.soft_tokens}), media_type=_BYTES)

    return _reply_unless_cached(stored, version, if_none_match, as_file)


@router.post("/context", response_model=ContextView, responses=documented(400, 409, 413))
def apply_memory(stored: StoredSession, body: ContextRequest, version: Version = None) -> Json:
    """The messages to send to the model: the folded part replaced, and everything after it kept.

    Nothing is stored.
    """
    memory = Memory(_open(stored, _manifest(stored, version)))
    context = memory.apply(body.messages)
    messages = context.for_vllm(body.model) if body.format == "vllm" else context.messages
    return Json({"version": memory.version, "messages": messages})


def _reply_unless_cached(
    stored: Session,
    version: int | None,
    if_none_match: str,
    reply: Callable[[StoredMemory], Response],
) -> Response:
    """Answer 304, without reading the tensor, if the caller already has this version."""
    manifest = _manifest(stored, version)
    # The tag covers the generation, since a session that is deleted and begun anew counts from 1.
    etag = f'"{hash_json([stored.prefix, manifest.version])[:32]}"'
    cached_tags = {each.strip().removeprefix("W/") for each in if_none_match.split(",")}
    if etag in cached_tags or "*" in cached_tags:
        response = Response(status_code=304)
    else:
        response = reply(_open(stored, manifest))
    response.headers["ETag"] = etag
    response.headers["Cache-Control"] = "private, no-cache"
    response.headers["X-Remory-Version"] = str(manifest.version)
    return response


def _manifest(stored: Session, version: int | None) -> Manifest:
    manifest = stored.manifest(version)
    if manifest is None:
        missing = f"version {version}" if version else "memory yet"
        raise HTTPException(404, f"session {stored.id!r:.200} has no {missing}")
    return manifest


def _open(stored: Session, manifest: Manifest) -> StoredMemory:
    memory = StoredMemory.open(stored, manifest)
    if memory is None:
        raise HTTPException(404, f"version {manifest.version} has just been removed")
    return memory
