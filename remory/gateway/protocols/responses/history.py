"""Reading a Responses request's input in pieces, and writing chat messages back as items."""

from itertools import groupby

from remory.errors import InvalidInputError
from remory.gateway.protocols.pieces import Piece, keeps_reasoning
from remory.gateway.protocols.responses.tools import flat_name
from remory.history.formats.fields import Record, children, tag, text
from remory.history.formats.reading import Part, Reading
from remory.history.formats.responses import COMPACTIONS, read_item
from remory.history.messages import Message, calls_of, parse_arguments, text_of

_LASTING = (*COMPACTIONS, "additional_tools", "mcp_list_tools", "configuration_update")
_TEXT_OUTPUTS = (
    "function_call_output",
    "custom_tool_call_output",
    "local_shell_call_output",
    "apply_patch_call_output",
)


def input_items(fields: Record) -> list[Record]:
    if isinstance(fields.get("input"), str):
        return [{"role": "user", "content": fields["input"]}]
    return children(fields, "input")


def is_reference(item: Record) -> bool:
    """Tell whether an item only names one that the provider has stored."""
    return tag(item) == "item_reference" or item.keys() == {"id"}


def read_pieces(fields: Record) -> list[Piece]:
    instructions = text(fields, "instructions")
    system = {"role": "system", "content": instructions}
    pieces = [Piece(entries=[], messages=[system])] if instructions else []
    for is_reply, run in groupby(input_items(fields), _is_of_reply):
        items = list(run)
        pieces += [_read(items)] if is_reply else [_read([item]) for item in items]
    return pieces


def rewrite(message: Message, original: Piece | None) -> list[Record]:
    role = message["role"]
    if role == "assistant":
        return _shortened_reply(message, original) if original else _new_reply(message)
    content = _input_content(message)
    if role != "tool":
        return [{"type": "message", "role": role, "content": content}]
    if original is None:
        return [
            {"type": "function_call_output", "call_id": message["tool_call_id"], "output": content}
        ]
    (item,) = original.entries
    if tag(item) == "shell_call_output":
        outcome = {"type": "exit", "exit_code": message.get("exit_code") or 0}
        return [item | {"output": [{"stdout": text_of(message), "stderr": "", "outcome": outcome}]}]
    # Any other output, such as a screenshot, has a shape that text cannot fill.
    return [item | {"output": content} if tag(item) in _TEXT_OUTPUTS else item]


def _is_of_reply(item: Record) -> bool:
    kind = tag(item)
    return item.get("role") == "assistant" or kind == "reasoning" or kind.endswith("_call")


def _read(items: list[Record]) -> Piece:
    reading = Reading()
    for item in items:
        if tag(item) in _LASTING and tag(item) not in COMPACTIONS:
            continue
        try:
            read_item(_without_namespace(item), reading)
        except InvalidInputError as error:
            raise InvalidInputError(
                f"input has a bad {tag(item) or 'message':.40}: {error}"
            ) from None
    messages = reading.finish()
    kind = tag(items[0])
    unsupported = list(reading.unknown)
    if kind in COMPACTIONS:
        unsupported.append("a compaction item of another provider's")
    elif not messages and kind != "additional_tools" and not _is_of_reply(items[0]):
        unsupported.append(kind)
    return Piece(
        entries=items, messages=messages, unsupported=unsupported, outlasts_folding=kind in _LASTING
    )


def _without_namespace(item: Record) -> Record:
    if not item.get("namespace") or "name" not in item:
        return item
    rest = {name: value for name, value in item.items() if name != "namespace"}
    return rest | {"name": flat_name(item)}


def _new_reply(message: Message) -> list[Record]:
    said = text_of(message)
    items: list[Record] = (
        [{"type": "message", "role": "assistant", "content": said}] if said else []
    )
    for call in calls_of(message):
        named = {"call_id": call.id, "name": call.name}
        items.append({"type": "function_call", **named, "arguments": call.arguments})
    return items


def _shortened_reply(message: Message, original: Piece) -> list[Record]:
    """Change the items in place, since a reasoning item is bound to the ids of those after it."""
    has_reasoning = keeps_reasoning(message, original)
    arguments = {call.id: call.arguments for call in calls_of(message)}
    unsaid = text_of(message)
    items = []
    for item in original.entries:
        given = arguments.get(tag(item, "call_id"))
        if item.get("role") == "assistant":
            if not unsaid:
                continue
            item = item | {"content": [{"type": "output_text", "text": unsaid, "annotations": []}]}
            unsaid = ""
        elif given and tag(item) == "function_call":
            item = item | {"arguments": given}
        elif given and tag(item) == "custom_tool_call":
            item = item | {"input": (parse_arguments(given) or {}).get("input", given)}
        if has_reasoning:
            items.append(item)
        elif tag(item) != "reasoning":
            items.append({name: value for name, value in item.items() if name != "id"})
    return items


def _input_content(message: Message) -> str | list[Record]:
    content = message.get("content")
    return [_input_part(part) for part in content] if isinstance(content, list) else content or ""


def _input_part(part: Part) -> Record:
    if part["type"] == "image_url":
        url = part["image_url"]["url"]
        return {
            "type": "input_image",
            "image_url" if ":" in url else "file_id": url,
            "detail": "auto",
        }
    if part["type"] == "file":
        file = dict(part["file"])
        if ":" in file.get("file_id", ""):
            file["file_url"] = file.pop("file_id")
        return {"type": "input_file", **file}
    return {"type": "input_text", "text": part["text"]} if part["type"] == "text" else part
