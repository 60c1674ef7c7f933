"""OpenHands before its SDK: a stream of actions and observations."""

from typing import Any

from remory.history.formats.blocks import image_part, parts_of
from remory.history.formats.fields import Record, as_text, child, children, optional, tag, text
from remory.history.formats.reading import Reading, text_part
from remory.transcripts.log import Log

_BOOKKEEPING = ("null", "change_agent_state", "agent_state_changed", "condensation_request")
_NOT_ARGUMENTS = ("thought", "confirmation_state", "security_risk", "hidden")
_RECALLED = (
    "repo_instructions",
    "additional_agent_instructions",
    "conversation_instructions",
    "microagent_knowledge",
)
_STILL_RUNNING = -1
"""The exit code of a command that has not ended."""


def recognises(log: Log) -> bool:
    return any(_is_event(event) for event in _events(log))


def read(log: Log, reading: Reading) -> None:
    call_ids_by_event: dict[int | None, str] = {}
    for event in reading.each(_events(log), "event"):
        action = text(event, "action")
        observation = text(event, "observation")
        kind = action or observation
        if kind in _BOOKKEEPING or action == "recall":
            reading.skipped[kind] += 1
        elif action:
            call_id = _read_action(event, reading)
            if call_id:
                call_ids_by_event[optional(event, "id", int)] = call_id
        elif observation:
            call_id = text(child(event, "tool_call_metadata"), "tool_call_id")
            if not call_id:
                call_id = call_ids_by_event.pop(optional(event, "cause", int), None)
            _read_observation(event, call_id, reading)
        else:
            reading.leave_out(event)


def _events(log: Log) -> list[Any]:
    """Return the events as one list. Early evaluation outputs pair them in lists of two."""
    events = []
    for record in log.records:
        events += record if isinstance(record, list) else [record]
    return events


def _is_event(event: Any) -> bool:
    is_action = tag(event, "action") and "args" in event
    is_observation = tag(event, "observation") and "extras" in event
    return bool(is_action or is_observation)


def _read_action(event: Record, reading: Reading) -> str | None:
    """Add an action. Return its call's id if it is a tool call."""
    action = event["action"]
    args = child(event, "args")
    if action == "message":
        _read_message(event, reading)
    elif action == "system":
        reading.add("system", text(args, "content"))
        reading.tools = children(args, "tools")
    elif action == "condensation" and text(args, "summary"):
        reading.add("user", args["summary"], origin="summary")
    elif action == "condensation":
        reading.skipped[action] += 1
    elif event.get("source") == "user":
        notice = f"The user's action: {action} {as_text(_arguments(args))}"
        reading.add("user", notice, origin="harness")
    elif action == "finish" and not event.get("tool_call_metadata"):
        reading.add("assistant", text(args, "final_thought", "thought") or text(event, "message"))
    else:
        return _read_call(event, reading)
    return None


def _read_message(event: Record, reading: Reading) -> None:
    args = child(event, "args")
    images = [image_part(url) for url in optional(args, "image_urls", list) or []]
    parts = [text_part(text(args, "content") or text(event, "message")), *images]
    source = event.get("source")
    if source == "environment":
        reading.add("user", parts, origin="harness")
    else:
        reading.add("user" if source == "user" else "assistant", parts)


def _read_call(event: Record, reading: Reading) -> str:
    args = child(event, "args")
    metadata = child(event, "tool_call_metadata")
    response = child(metadata, "model_response")
    choices = children(response, "choices")
    model_message = child(choices[0], "message") if choices else {}
    call_id = text(metadata, "tool_call_id") or reading.make_id()
    reply = reading.reply(text(response, "id"))
    if not reply.calls:
        content = model_message.get("content") if model_message else text(args, "thought")
        reply.say(parts_of(content, reading))
        reply.think(text(model_message, "reasoning_content"))
    # The action's arguments are a translation, so the model's own come first if the log has them.
    arguments = _models_arguments(model_message, call_id) or _arguments(args)
    reply.call(call_id, text(metadata, "function_name") or event["action"], arguments)
    return call_id


def _models_arguments(model_message: Record, call_id: str) -> Any:
    for call in children(model_message, "tool_calls"):
        if call.get("id") == call_id:
            return child(call, "function").get("arguments")
    return None


def _arguments(args: Record) -> Record:
    return {key: value for key, value in args.items() if key not in _NOT_ARGUMENTS}


def _read_observation(event: Record, call_id: str | None, reading: Reading) -> None:
    kind = event["observation"]
    extras = child(event, "extras")
    content = text(event, "content")
    if kind == "recall":
        recalled = [as_text(extras[key]) for key in _RECALLED if extras.get(key)]
        reading.add("user", "\n".join([content, *recalled]), origin="harness")
        return
    if kind == "condense":
        reading.add("user", content, origin="summary")
        return

    metadata = child(extras, "metadata")
    exit_code = optional(metadata or extras, "exit_code", int)
    if exit_code == _STILL_RUNNING:
        exit_code = None
    if kind == "delegate" and extras.get("outputs"):
        content = f"{content}\n{as_text(extras['outputs'])}".strip()
    # Only the suffix says in words that a command is still running.
    content += text(metadata, "suffix")
    has_failed = kind in ("error", "user_rejected") or extras.get("error") is True
    reading.result(call_id, content, is_error=has_failed or None, exit_code=exit_code)
