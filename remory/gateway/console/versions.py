"""One version: its budget, its context, its ledger, what changed, and its soft tokens."""

import json
from collections.abc import Iterable
from contextlib import closing, suppress
from functools import partial
from typing import Annotated, Any, NamedTuple

from fastapi import Depends, HTTPException, Path, Query, Request, Response

from remory.caching import SharedCache
from remory.context.fold import split_context
from remory.engine import protocol
from remory.errors import ConfigError, CorruptDataError, ModelMismatchError, RemoryError
from remory.gateway.console.access import NamedSession, Visitor, page_router
from remory.gateway.console.messages import as_sent
from remory.gateway.console.rendering import ROOT, linked, render
from remory.history.estimate import estimate_tokens
from remory.history.messages import Message, text_of
from remory.settings import ServiceSettings
from remory.store.records import Manifest
from remory.store.version import StoredVersion
from remory.tensors import SOFT_TOKENS

_VERSION = ROOT + "/sessions/{name}/versions/{number}"
_LEDGER_ROWS = 200
_SOFT_TOKEN_ROWS = 256
_ENGINE_TIMEOUT_S = 30
_PART_NAMES = {
    "prefix": "System prompt, tools and task",
    "summary": "Summary",
    "soft_tokens": "Soft tokens",
    "notes": "Notes",
    "tail": "Newest messages",
    "unused": "Unused",
}

_LEDGERS: SharedCache[list[dict[str, Any]]] = SharedCache(8_000_000)
"""A long history's ledger takes seconds to build, and a version's never changes."""

router = page_router()


class Part(NamedTuple):
    """A part of the budget. Its place and width are in percent."""

    key: str
    name: str
    tokens: int
    place: float
    width: float


def _named_version(
    session: NamedSession, number: Annotated[int, Path(ge=1, le=999_999_999)]
) -> StoredVersion:
    manifest = session.versions.get(number)
    if manifest is None:
        fate = "has been retired" if session.retired.get(number) else "does not exist"
        raise HTTPException(404, f"version {number} of this session {fate}")
    return StoredVersion(session, manifest)


NamedVersion = Annotated[StoredVersion, Depends(_named_version)]


@router.get(_VERSION)
def show_context(request: Request, tenant: Visitor, version: NamedVersion) -> Response:
    manifest = version.manifest
    archive = tenant.archive_at(version.session, manifest.history)
    context = version.context_of(archive.messages)
    found = split_context(context, manifest.marker) if manifest.fold else None
    return _page(
        request,
        version,
        "context",
        parts=_parts(manifest, context),
        messages=[as_sent(message) for message in context],
        summary_at=found[1] if found else None,
        tools=json.dumps(manifest.tools, indent=2, ensure_ascii=False),
        link=partial(
            linked,
            session_id=manifest.session,
            version=manifest.version,
            exists=archive.has_message,
        ),
    )


@router.get(_VERSION + "/ledger")
def show_ledger(
    request: Request, tenant: Visitor, version: NamedVersion, skip: Annotated[int, Query(ge=0)] = 0
) -> Response:
    key = version.session.versions.key(version.version)
    newest_first = _LEDGERS.get(key)
    if newest_first is None:
        history = tenant.archive_at(version.session, version.manifest.history).messages
        newest_first = version.ledger(history)[::-1]
        _LEDGERS.put(key, newest_first, 1 + len(str(newest_first)))
    end = skip + _LEDGER_ROWS
    return _page(
        request,
        version,
        "ledger",
        entries=newest_first[skip:end],
        total=len(newest_first),
        next_skip=end if end < len(newest_first) else None,
    )


@router.get(_VERSION + "/changes")
def show_changes(request: Request, version: NamedVersion) -> Response:
    session = version.session
    manifest = version.manifest
    earlier = None
    with suppress(CorruptDataError):
        number = manifest.version - 1
        earlier = session.kept_or_retired(number)
    ours = _written_lines(manifest)
    theirs = _written_lines(earlier) if earlier else {}

    def link(lines: Iterable[str], of: Manifest) -> list[str]:
        return [
            linked(line, session.id, of.version, range(of.history.count).__contains__)
            for line in lines
        ]

    return _page(
        request,
        version,
        "changes",
        earlier=earlier,
        added=link((line for line in ours if line not in theirs), manifest),
        removed=link((line for line in theirs if line not in ours), earlier or manifest),
    )


@router.get(_VERSION + "/soft-tokens")
def show_soft_tokens(
    request: Request, version: NamedVersion, skip: Annotated[int, Query(ge=0)] = 0
) -> Response:
    return _page(request, version, "soft_tokens", skip=skip)


@router.get(_VERSION + "/nearest")
def show_nearest(
    request: Request, version: NamedVersion, skip: Annotated[int, Query(ge=0)] = 0
) -> Response:
    """The engine may be busy, so the page above loads this one into itself."""
    rows = []
    problem = None
    try:
        rows = _nearest_tokens(request.app.state.backend.settings, version, skip)
    except RemoryError as error:
        problem = str(error)
    end = skip + _SOFT_TOKEN_ROWS
    next_skip = end if end < version.manifest.soft_tokens.count else None
    return _page(
        request, version, "nearest", rows=rows, problem=problem, skip=skip, next_skip=next_skip
    )


def _page(request: Request, version: StoredVersion, tab: str, **values: object) -> Response:
    manifest = version.manifest
    template = f"version_{tab}.html"
    return render(request, template, session=manifest.session, manifest=manifest, **values)


def _parts(manifest: Manifest, context: list[Message]) -> list[Part]:
    tokens = dict(manifest.parts or _estimated_parts(manifest, context))
    tokens["unused"] = max(0, manifest.budget - manifest.context_tokens)
    whole = max(1, sum(tokens.values()))
    parts = []
    place = 0.0
    for key, name in _PART_NAMES.items():
        width = 100 * tokens.get(key, 0) / whole
        parts.append(Part(key, name, tokens.get(key, 0), round(place, 2), round(width, 2)))
        place += width
    return parts


def _estimated_parts(manifest: Manifest, context: list[Message]) -> dict[str, int]:
    """Divide the counted whole by the texts' lengths, for a version that records no parts."""
    fold = manifest.fold
    if fold is None:
        return {"tail": manifest.context_tokens}
    texts = {
        "prefix": json.dumps([context[: fold.start], manifest.tools], ensure_ascii=False),
        "summary": fold.summary,
        "notes": "".join(map(text_of, fold.notes)),
        "tail": json.dumps(context[fold.start + 1 + len(fold.notes) :], ensure_ascii=False),
    }
    sizes = {key: estimate_tokens(text) for key, text in texts.items()}
    num_rows = manifest.soft_tokens.count
    scale = (manifest.context_tokens - num_rows) / sum(sizes.values())
    return {key: round(size * scale) for key, size in sizes.items()} | {"soft_tokens": num_rows}


def _written_lines(manifest: Manifest) -> dict[str, None]:
    """Return the distinct lines of the summary and the notes, in order."""
    fold = manifest.fold
    text = "\n".join([fold.summary, *map(text_of, fold.notes)]) if fold else ""
    return dict.fromkeys(line for line in text.split("\n") if line.strip(" `"))


def _nearest_tokens(
    settings: ServiceSettings, version: StoredVersion, skip: int
) -> list[list[tuple[str, float]]]:
    if not settings.triton_url:
        raise ConfigError("this gateway has no REMORY_TRITON_URL, so it cannot ask the engine")
    try:
        from remory.engine.client import TritonClient
    except ModuleNotFoundError:
        raise ConfigError("this gateway lacks the `worker` extra, to ask the engine") from None
    rows = version.read_soft_tokens()[skip : skip + _SOFT_TOKEN_ROWS]
    if not len(rows):
        return []
    with closing(TritonClient(settings)) as engine:
        model = engine.describe(_ENGINE_TIMEOUT_S).model
        if not model.reads_memories_of(version.manifest.model):
            raise ModelMismatchError(
                "the engine now serves another actor than the one that they are for"
            )
        call = protocol.Nearest(fingerprint=model.fingerprint)
        request = protocol.EngineRequest(call, tensors={SOFT_TOKENS: rows})
        nearest, _ = engine.call(request, protocol.NearestTokens, _ENGINE_TIMEOUT_S)
    return nearest.rows
