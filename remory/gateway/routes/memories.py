"""A session's memory: as JSON, as a tensor, and applied to a history."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, HTTPException, Query, Response
from pydantic import BaseModel, Field

from remory.client.memory import Memory, open_memory
from remory.gateway.dependencies import StoredSession
from remory.gateway.responses import Json, documented
from remory.gateway.routes.jobs import Messages
from remory.hashing import hash_json
from remory.ledger.entries import build_ledger
from remory.store.keys import LAST_NUMBER
from remory.store.records import Manifest
from remory.store.session import Session
from remory.tensors import SOFT_TOKENS, save_tensors

_BYTES = "application/octet-stream"
_UNCHANGED: dict[int | str, dict[str, Any]] = {304: {"description": "If-None-Match names this version"}}

router = APIRouter(prefix="/v1/sessions/{session}", tags=["memories"])

Version = Annotated[int | None, Query(ge=1, le=LAST_NUMBER, description="A version other than the newest.")]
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
    messages: list[dict[str, Any]] = Field(description="The context of the submitted history, as text.")
    ledger: list[dict[str, Any]]


class ContextRequest(BaseModel, extra="forbid", strict=True):
    messages: Messages
    format: Literal["text", "vllm"] = Field(default="text", description="vllm adds the soft tokens.")
    model: str | None = Field(default=None, description="With vllm, any model but the memory's is refused.")


class ContextView(BaseModel):
    version: int
    messages: list[dict[str, Any]]


@router.get("/memory", response_model=MemoryView, responses=_UNCHANGED)
def get_memory(stored: StoredSession, version: Version = None, if_none_match: IfNoneMatch = "") -> Response:
    """The newest memory, or that version. 404 while there is none."""
    return _unless_known(stored, version, if_none_match, lambda memory: Json(_view(memory)))


@router.get(
    "/memory/tensor",
    response_class=Response,
    responses={200: {"content": {_BYTES: {"schema": {"type": "string", "format": "binary"}}}}, **_UNCHANGED},
)
def get_tensor(stored: StoredSession, version: Version = None, if_none_match: IfNoneMatch = "") -> Response:
    """A safetensors file with `soft_tokens`, [rows, width] in the actor's dtype. It may have no rows."""

    def as_file(memory: Memory) -> Response:
        return Response(save_tensors({SOFT_TOKENS: memory.soft_tokens}), media_type=_BYTES)

    return _unless_known(stored, version, if_none_match, as_file)


@router.post("/context", response_model=ContextView, responses=documented(400, 409, 413))
def apply_memory(stored: StoredSession, body: ContextRequest, version: Version = None) -> Json:
    """The messages to send to the model: the folded part replaced, and everything after it kept. Stores nothing."""
    memory = _open(stored, _manifest(stored, version))
    context = memory.apply(body.messages)
    messages = context.for_vllm(body.model) if body.format == "vllm" else context.messages
    return Json({"version": memory.version, "messages": messages})


def _unless_known(stored: Session, version: int | None, known: str, reply: Callable[[Memory], Response]) -> Response:
    manifest = _manifest(stored, version)
    # Of the generation too, because a session that is deleted and begun again counts from 1.
    tag = f'"{hash_json([stored.prefix, manifest.version])[:32]}"'
    is_known = {tag, "*"} & {each.strip().removeprefix("W/") for each in known.split(",")}
    response = Response(status_code=304) if is_known else reply(_open(stored, manifest))
    response.headers.update(
        {"ETag": tag, "Cache-Control": "private, no-cache", "X-Remory-Version": str(manifest.version)}
    )
    return response


def _manifest(stored: Session, version: int | None) -> Manifest:
    if manifest := stored.versions.get(version) if version else stored.versions.last():
        return manifest
    raise HTTPException(404, f"session {stored.id!r:.200} has no {f'version {version}' if version else 'memory yet'}")


def _open(stored: Session, manifest: Manifest) -> Memory:
    if memory := open_memory(stored, manifest):
        return memory
    raise HTTPException(404, f"version {manifest.version} has just been removed")


def _view(memory: Memory) -> dict[str, Any]:
    manifest = memory._manifest
    history = memory._session.read_history(manifest.history)
    return {
        **manifest.model_dump(include=set(MemoryView.model_fields)),
        "actor": manifest.model.actor,
        "summary": memory.summary,
        "num_soft_tokens": manifest.soft_tokens.count,
        "trained": memory.trained,
        "source_tokens": manifest.soft_tokens.source_tokens,
        "messages": memory._context_of(history).messages,
        "ledger": [entry.as_dict() for entry in build_ledger(history)],
    }
