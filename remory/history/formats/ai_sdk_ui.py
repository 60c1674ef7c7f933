"""The Vercel AI SDK's UI messages. A reply holds all its steps, and each call its result."""

from itertools import groupby
from typing import Any

from remory.history.formats import ai_sdk
from remory.history.formats.blocks import blocks_of, output_parts, parts_of
from remory.history.formats.fields import (
    Record,
    child,
    children,
    first_present,
    required,
    tag,
    text,
)
from remory.history.formats.reading import Content, Reading

_STEP_START: Record = {"type": "step-start"}
_FOR_THE_SCREEN = ("source", "data-")
_STILL_STREAMING = ("partial-call", "input-streaming")


def is_message(record: Record) -> bool:
    """Tell whether the record is a UI message.

    One that says nothing beyond its `content` is an OpenAI message too, and is left as one.
    """
    if tag(record, "role") not in ("system", "user", "assistant") or record.get("tool_calls"):
        return False
    if record.get("toolInvocations") or record.get("experimental_attachments"):
        return True
    parts = record.get("parts")
    if not isinstance(parts, list) or not all(tag(part) for part in parts):
        return False
    if not record.get("content"):
        return bool(parts) or "content" not in record
    return any(_is_call(part) or tag(part) in ("reasoning", "file") for part in parts)


def read_message(record: Record, reading: Reading) -> None:
    parts = _parts_in(record, reading)
    if record["role"] != "assistant":
        blocks = [ai_sdk.as_block(part) for part in parts if tag(part) != "step-start"]
        reading.add(record["role"], parts_of(blocks, reading))
        return
    for step in _steps(parts):
        reply = reading.reply()
        for part in step:
            if _is_call(part):
                call = _call_in(part)
                ai_sdk.add_call(call, _name_of(call), reply)
            else:
                ai_sdk.add_part(part, reply, reading)
        for part in filter(_is_call, step):
            _read_result(_call_in(part), reading)
    reading.open_reply = None


def _parts_in(record: Record, reading: Reading) -> list[Record]:
    """Return the parts that a model is sent. Version 4 may have them in other fields."""
    parts = children(record, "parts")
    if not parts or (record.get("toolInvocations") and not any(map(_is_call, parts))):
        parts = _with_invocations(parts or blocks_of(record.get("content")), record)
    attachments = children(record, "experimental_attachments")
    sent = []
    for part in [*parts, *(each | {"type": "file"} for each in attachments)]:
        if tag(part).startswith(_FOR_THE_SCREEN):
            reading.skipped[f"{tag(part)} part"] += 1
        elif _is_call(part) and tag(_call_in(part), "state") in _STILL_STREAMING:
            reading.skipped["unfinished call"] += 1
        else:
            sent.append(part)
    return sent


def _with_invocations(said: list[Record], record: Record) -> list[Record]:
    """Put the calls in steps. The text follows them, unless one still waits for its result."""
    invocations = children(record, "toolInvocations")
    calls: list[Record] = []
    for _, step in groupby(invocations, lambda invocation: invocation.get("step")):
        if calls:
            calls.append(_STEP_START)
        calls += [{"type": "tool-invocation", "toolInvocation": each} for each in step]
    thought = [{"type": "reasoning", "text": tag(record, "reasoning")}]
    opening = thought if tag(record, "reasoning") else []
    if all("result" in invocation for invocation in invocations):
        return [*opening, *calls, *said]
    return [*opening, *said, *calls]


def _steps(parts: list[Record]) -> list[list[Record]]:
    """Split a reply where a step is marked, or else where words follow a call."""
    has_marks = bool(parts) and tag(parts[0]) == "step-start"
    steps: list[list[Record]] = [[]]
    for part in parts:
        follows_call = bool(steps[-1]) and _is_call(steps[-1][-1])
        if tag(part) == "step-start":
            steps.append([])
        elif follows_call and not _is_call(part) and not has_marks:
            steps.append([part])
        else:
            steps[-1].append(part)
    return [step for step in steps if step]


def _is_call(part: Any) -> bool:
    return tag(part).startswith("tool-") or tag(part) == "dynamic-tool"


def _call_in(part: Record) -> Record:
    return child(part, "toolInvocation") or part


def _name_of(call: Record) -> str:
    """Return the tool's name, which from version 5 on is the end of the part's type."""
    if "toolName" in call or not tag(call).startswith("tool-"):
        return required(call, "toolName", str)
    return tag(call).removeprefix("tool-")


def _read_result(call: Record, reading: Reading) -> None:
    """Add the call's result, if it has one yet."""
    state = text(call, "state")
    approval = child(call, "approval")
    content: Content
    is_error: bool | None = True
    if state == "output-error":
        content = text(call, "errorText")
    elif state == "output-denied" or approval.get("approved") is False:
        content = ai_sdk.denial(text(approval, "reason"))
    elif _has_final_output(call):
        content = output_parts(first_present(call, "output", "result"), reading)
        is_error = None  # A tool may return its error as an ordinary output.
    else:
        return
    reading.result(required(call, "toolCallId", str), content, is_error=is_error)


def _has_final_output(call: Record) -> bool:
    if call.get("preliminary"):
        return False
    has_output = call.get("output") is not None or call.get("result") is not None
    return has_output or tag(call, "state") in ("result", "output-available")
