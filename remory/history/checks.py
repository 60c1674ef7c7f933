"""Checking messages and tools before they are stored, and converting them to OpenAI's form."""

import base64
import json
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from typing import Any

from remory.errors import InvalidInputError
from remory.history.formats import converse, mixed, openai
from remory.history.formats.reading import Reading
from remory.history.formats.tools import as_openai_tool, is_cache_mark
from remory.history.limits import check_bytes, check_count, check_depth, too_deep
from remory.history.messages import Message, Tool


def check_messages(messages: Iterable[Any]) -> list[Message]:
    """Return the messages as plain OpenAI chat messages, or raise `InvalidInputError`.

    Each may be a dict or an SDK object of OpenAI chat, Responses, Anthropic, Bedrock Converse,
    the Vercel AI SDK or LangChain. An OpenAI chat message is copied exactly, because the hash
    chains of stored sessions cover it.
    """
    if isinstance(messages, str | bytes | Mapping) or not isinstance(messages, Iterable):
        raise InvalidInputError(
            f"messages must be a list of chat messages, got {type(messages).__name__}"
        )
    records = _copy_messages(messages)
    reading = Reading()
    try:
        for record in reading.each(records, "message"):
            mixed.read_message(record, reading)
            # This function has no way to report what it left out, so it refuses instead.
            if reading.unknown:
                unknown_type = next(iter(reading.unknown))
                raise InvalidInputError(f"it has an unknown type: {unknown_type:.60}")
    except InvalidInputError as error:
        raise InvalidInputError(f"{reading.place}: {error}") from error
    checked = reading.finish()
    if not checked:
        raise InvalidInputError("the history has no messages")
    check_count(len(checked))
    return checked


def check_tools(tools: Sequence[Any] | None) -> list[Tool]:
    """Return the tool definitions as plain JSON in OpenAI's form, or raise `InvalidInputError`."""
    copied, num_bytes = _copy_as_json([] if tools is None else tools, "the list of tools")
    check_bytes(num_bytes, "the list of tools")
    if not isinstance(copied, list):
        raise InvalidInputError(
            f"tools must be a list of tool definitions, got {type(tools).__name__}"
        )
    checked = [as_openai_tool(tool) for tool in copied if not is_cache_mark(tool)]
    for index, tool in enumerate(checked):
        if not isinstance(tool, dict) or not openai.is_named(tool.get("function", tool)):
            raise InvalidInputError(
                f"tool {index} is not a tool definition: it has no function.name"
            )
    return checked


def _copy_messages(messages: Iterable[Any]) -> list[Any]:
    """Copy each message as plain JSON, and stop as soon as a limit is passed."""
    if isinstance(messages, Sized):
        check_count(len(messages))
    copies = []
    total_bytes = 0
    for position, message in enumerate(messages):
        check_count(position + 1)
        copied, num_bytes = _copy_as_json(message, f"message {position}")
        total_bytes += num_bytes
        check_bytes(total_bytes, "the history")
        copies.append(copied)
    return copies


def _copy_as_json(value: Any, what: str) -> tuple[Any, int]:
    """Return the value as plain JSON, and its size in bytes."""
    dump: Callable[[Any], Any] = _dump_bytes if converse.is_message(value) else _dump_model
    try:
        written = json.dumps(value, allow_nan=False, default=dump)
        copied = json.loads(written)
    except RecursionError as error:
        raise too_deep(what) from error
    except (TypeError, ValueError, RuntimeError) as error:  # Pydantic raises the last.
        raise InvalidInputError(f"{what} cannot be written as JSON: {error}") from error
    check_depth(copied, what)
    return copied, len(written)


def _dump_bytes(value: Any) -> Any:
    """Write bytes as Converse's JSON does. boto3 holds images and encrypted reasoning as bytes."""
    if isinstance(value, bytes | bytearray):
        return base64.b64encode(value).decode()
    return _dump_model(value)


def _dump_model(value: Any) -> Any:
    if hasattr(value, "model_dump"):
        # LangChain keeps any Python object as a result's artifact, which no model sees.
        options = {"exclude": {"artifact"}} if hasattr(value, "artifact") else {}
        return value.model_dump(mode="json", exclude_none=True, **options)
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"it holds a {type(value).__name__}")
