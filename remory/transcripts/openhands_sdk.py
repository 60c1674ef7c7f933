"""Events of the OpenHands SDK, which name their class in `kind`."""

from remory.history.formats.blocks import data_part, parts_of, thought_of
from remory.history.formats.fields import Record, child, children, optional, required, tag, text
from remory.history.formats.reading import Log, Reading, Reply, text_part

_RESULTS = ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation")
_SUMMARIES = ("Condensation", "CondensationSummaryEvent")
_BOOKKEEPING = {
    *("ConversationStateUpdateEvent", "PauseEvent", "CondensationRequest", "TokenEvent", "LLMCompletionLogEvent"),
    *("HookExecutionEvent", "StreamingDeltaEvent", *_SUMMARIES),
}


def recognises(log: Log) -> bool:
    return any(tag(event, "kind").endswith("Event") and "source" in event for event in log.objects())


def read(log: Log, reading: Reading) -> None:
    for event in reading.each(log.records, "event"):
        kind = tag(event, "kind")
        if kind == "SystemPromptEvent":
            prompts = [event[key] for key in ("system_prompt", "dynamic_context") if event.get(key)]
            reading.add("system", parts_of(prompts, reading))
            reading.tools = [_as_tool(tool) for tool in children(event, "tools")]
        elif kind == "MessageEvent":
            _read_message(event, reading)
        elif kind == "ActionEvent":
            _read_action(event, reading)
        elif kind in _RESULTS:
            _read_result(event, reading)
        elif kind in _SUMMARIES and text(event, "summary"):
            reading.add("user", event["summary"], origin="summary")
        elif kind == "ConversationErrorEvent":
            reading.add("user", f"{text(event, 'code')}: {text(event, 'detail')}", origin="harness")
        else:
            (reading.skipped if kind in _BOOKKEEPING else reading.unknown)[kind or "untyped"] += 1


def _as_tool(tool: Record) -> Record:
    """Later versions log a tool's class in place of its schema."""
    if "function" in tool:
        return tool
    return {"name": text(tool, "name", "title", "kind"), "description": text(tool, "description")}


def _read_message(event: Record, reading: Reading) -> None:
    message = required(event, "llm_message", dict)
    role, parts = required(message, "role", str), parts_of(message.get("content"), reading)
    if role == "assistant":
        reply = reading.reply()
        reply.say(parts)
        _think(message, reply)
    else:
        reading.add(role, parts, origin="harness" if role == "user" and event.get("source") != "user" else None)
    if added := parts_of(event.get("extended_content"), reading):
        reading.add("user", added, origin="harness")


def _read_action(event: Record, reading: Reading) -> None:
    reply, call = reading.reply(text(event, "llm_response_id")), child(event, "tool_call")
    reply.say(parts_of(event.get("thought"), reading))
    _think(event, reply)
    arguments = (child(call, "function") or call).get("arguments", event.get("action"))
    reply.call(required(event, "tool_call_id", str), required(event, "tool_name", str), arguments)


def _think(record: Record, reply: Reply) -> None:
    blocks = [*children(record, "thinking_blocks"), child(record, "responses_reasoning_item")]
    reply.think(text(record, "reasoning_content") or "\n\n".join(filter(None, map(thought_of, blocks))))


def _read_result(event: Record, reading: Reading) -> None:
    call_id, name = required(event, "tool_call_id", str), optional(event, "tool_name", str)
    if event["kind"] != "ObservationEvent":
        reading.result(call_id, text(event, "error", "rejection_reason"), name=name, is_error=True)
        return
    seen = required(event, "observation", dict)
    content = seen.get("content", seen.get("output"))
    parts = [data_part(seen)] if content is None else parts_of(content, reading)
    if error := tag(seen, "error"):
        parts.append(text_part(error))
    is_error = True if seen.get("error") else optional(seen, "is_error", bool)
    # -1 stands for a command that is still running.
    exit_code = optional(seen, "exit_code", int)
    reading.result(call_id, parts, name=name, is_error=is_error, exit_code=None if exit_code == -1 else exit_code)
