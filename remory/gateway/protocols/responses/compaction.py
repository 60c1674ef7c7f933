"""The opaque item that `/v1/responses/compact` returns, and expanding it again.

The item holds the context itself, so it still works once its session has been deleted. While the
session exists, the summary's marker leads back to the raw history.
"""

import base64
import json
import zlib

from remory.errors import InvalidInputError
from remory.gateway.protocols.responses.history import input_items
from remory.gateway.protocols.responses.writer import new_id
from remory.history.formats.fields import Record, children, required, tag
from remory.history.formats.responses import COMPACTIONS
from remory.history.limits import check_depth
from remory.history.messages import SYSTEM_ROLES

_FORMAT = "remory1."


def compaction_item(session: str, items: list[Record]) -> Record:
    packed = zlib.compress(json.dumps({"session": session, "items": items}).encode())
    content = _FORMAT + base64.urlsafe_b64encode(packed).decode()
    return {"type": "compaction", "id": new_id("cmp"), "encrypted_content": content}


def expanded(fields: Record, max_bytes: int) -> tuple[Record, str]:
    """Return the request with our last item expanded, and that item's session if there is one."""
    items = fields.get("input")
    ours = (
        [at for at, item in enumerate(items) if _is_ours(item)] if isinstance(items, list) else []
    )
    if not ours:
        return fields, ""
    items = input_items(fields)
    at = ours[-1]
    session, context = _unpack(items[at]["encrypted_content"], max_bytes)
    # The item stands for all before it, except for instructions that the agent put there since.
    held = {_wording(item) for item in context if _instructs(item)}
    added = [item for item in items[:at] if _instructs(item) and _wording(item) not in held]
    return fields | {"input": [*context, *added, *items[at + 1 :]]}, session


def without_trigger(fields: Record) -> Record | None:
    """If the request's last item asks for a compaction, return the request without that item."""
    items = fields.get("input")
    if isinstance(items, list) and items and tag(items[-1]) == "compaction_trigger":
        return fields | {"input": items[:-1]}
    return None


def _is_ours(item: object) -> bool:
    return tag(item) in COMPACTIONS and tag(item, "encrypted_content").startswith(_FORMAT)


def _instructs(item: Record) -> bool:
    return tag(item, "role") in SYSTEM_ROLES or tag(item) == "additional_tools"


def _wording(item: Record) -> str:
    return json.dumps([item.get("content"), item.get("tools")])


def _unpack(content: str, max_bytes: int) -> tuple[str, list[Record]]:
    try:
        inflater = zlib.decompressobj()
        text = inflater.decompress(base64.urlsafe_b64decode(content[len(_FORMAT) :]), max_bytes)
        if not inflater.eof:
            raise ValueError("it is cut off, or too large")
        packed = json.loads(text)
        check_depth(packed, "it")
        return required(packed, "session", str), children(packed, "items")
    except (ValueError, zlib.error, RecursionError, AttributeError):
        raise InvalidInputError(
            "the compaction item is damaged, or expands past REMORY_MAX_BODY_BYTES"
        ) from None
