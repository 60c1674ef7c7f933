"""OpenHands before its SDK: a stream of actions and observations."""

from typing import Any

from remory.history.formats.blocks import image_part, parts_of
from remory.history.formats.fields import Record, as_text, child, children, optional, tag, text
from remory.history.formats.reading import Log, Reading, text_part

_BOOKKEEPING = ("null", "change_agent_state", "agent_state_changed", "condensation_request")
_NOT_ARGUMENTS = ("thought", "confirmation_state", "security_risk", "hidden")
_RECALLED = ("repo_instructions", "additional_agent_instructions", "conversation_instructions", "microagent_knowledge")


def recognises(log: Log) -> bool:
    return any(
        (tag(event, "action") and "args" in event) or (tag(event, "observation") and "extras" in event)
        for event in _events(log)
    )


def read(log: Log, reading: Reading) -> None:
    call_ids: dict[object, str] = {}
    for event in reading.each(_events(log), "event"):
        action, observation = text(event, "action"), text(event, "observation")
        if (action or observation) in _BOOKKEEPING or action == "recall":
            reading.skipped[action or observation] += 1
        elif action:
            if call_id := _read_action(event, reading):
                call_ids[optional(event, "id", int)] = call_id
        elif observation:
            call_id = text(child(event, "tool_call_metadata"), "tool_call_id")
            _read_observation(event, call_id or call_ids.pop(optional(event, "cause", int), None), reading)
        else:
            reading.unknown["untyped"] += 1


def _events(log: Log) -> list[Any]:
    """Early evaluation outputs pair each action with its observation."""
    return [event for record in log.records for event in (record if isinstance(record, list) else [record])]


def _read_action(event: Record, reading: Reading) -> str | None:
    """Returns the call's id, if the action is one."""
    action, args, is_users = event["action"], child(event, "args"), event.get("source") == "user"
    if action == "message":
        images = [image_part(url) for url in optional(args, "image_urls", list) or []]
        origin = "harness" if event.get("source") == "environment" else None
        role = "user" if is_users or origin else "assistant"
        reading.add(role, [text_part(text(args, "content") or text(event, "message")), *images], origin=origin)
    elif action == "system":
        reading.add("system", text(args, "content"))
        reading.tools = children(args, "tools")
    elif action == "condensation" and text(args, "summary"):
        reading.add("user", args["summary"], origin="summary")
    elif action == "condensation":
        reading.skipped[action] += 1
    elif is_users:
        reading.add("user", f"The user's action: {action} {as_text(_arguments(args))}", origin="harness")
    elif action == "finish" and not event.get("tool_call_metadata"):
        reading.add("assistant", text(args, "final_thought", "thought") or text(event, "message"))
    else:
        return _read_call(event, reading)
    return None


def _read_call(event: Record, reading: Reading) -> str:
    args, metadata = child(event, "args"), child(event, "tool_call_metadata")
    response = child(metadata, "model_response")
    written = child(next(iter(children(response, "choices")), {}), "message")
    call_id = text(metadata, "tool_call_id") or reading.make_id()
    reply = reading.reply(text(response, "id"))
    if not reply.calls:
        reply.say(parts_of(written.get("content") if written else text(args, "thought"), reading))
        reply.think(text(written, "reasoning_content"))
    # The model's own arguments, where the log has them: the action's are a translation.
    own = (child(call, "function") for call in children(written, "tool_calls") if call.get("id") == call_id)
    arguments = next(own, {}).get("arguments") or _arguments(args)
    reply.call(call_id, text(metadata, "function_name") or event["action"], arguments)
    return call_id


def _arguments(args: Record) -> Record:
    return {key: value for key, value in args.items() if key not in _NOT_ARGUMENTS}


def _read_observation(event: Record, call_id: str | None, reading: Reading) -> None:
    kind, extras, content = event["observation"], child(event, "extras"), text(event, "content")
    if kind == "recall":
        recalled = [as_text(extras[key]) for key in _RECALLED if extras.get(key)]
        reading.add("user", "\n".join([content, *recalled]), origin="harness")
    elif kind == "condense":
        reading.add("user", content, origin="summary")
    else:
        metadata = child(extras, "metadata")
        exit_code = optional(metadata or extras, "exit_code", int)
        if kind == "delegate" and extras.get("outputs"):
            content = f"{content}\n{as_text(extras['outputs'])}".strip()
        is_error = kind in ("error", "user_rejected") or extras.get("error") is True or None
        # -1 stands for a command that is still running, which only the suffix says in words.
        content += text(metadata, "suffix")
        reading.result(call_id, content, is_error=is_error, exit_code=None if exit_code == -1 else exit_code)
