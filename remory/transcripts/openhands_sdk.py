"""Events of the OpenHands SDK, which name their class in `kind`."""

from remory.history.formats.blocks import data_part, parts_of, signed_reasoning_of, thought_of
from remory.history.formats.fields import Record, child, children, optional, required, tag, text
from remory.history.formats.reading import Reading, Reply, text_part
from remory.transcripts.log import Log

_RESULTS = ("ObservationEvent", "AgentErrorEvent", "UserRejectObservation")
_SUMMARIES = ("Condensation", "CondensationSummaryEvent")
_BOOKKEEPING = {
    *("ConversationStateUpdateEvent", "PauseEvent", "CondensationRequest", "TokenEvent"),
    *("LLMCompletionLogEvent", "HookExecutionEvent", "StreamingDeltaEvent"),
    *_SUMMARIES,
}
_STILL_RUNNING = -1
"""The exit code of a command that has not ended."""


def recognises(log: Log) -> bool:
    return any(
        tag(event, "kind").endswith("Event") and "source" in event for event in log.objects()
    )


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
            reading.leave_out(event, _BOOKKEEPING, kind)


def _as_tool(tool: Record) -> Record:
    """Return a tool's definition. Later versions log a tool's class in place of its schema."""
    if "function" in tool:
        return tool
    return {"name": text(tool, "name", "title", "kind"), "description": text(tool, "description")}


def _read_message(event: Record, reading: Reading) -> None:
    message = required(event, "llm_message", dict)
    role = required(message, "role", str)
    parts = parts_of(message.get("content"), reading)
    if role == "assistant":
        reply = reading.reply()
        reply.say(parts)
        _read_reasoning(message, reply)
    else:
        is_from_harness = role == "user" and event.get("source") != "user"
        reading.add(role, parts, origin="harness" if is_from_harness else None)
    added_parts = parts_of(event.get("extended_content"), reading)
    if added_parts:
        reading.add("user", added_parts, origin="harness")


def _read_action(event: Record, reading: Reading) -> None:
    reply = reading.reply(text(event, "llm_response_id"))
    call = child(event, "tool_call")
    reply.say(parts_of(event.get("thought"), reading))
    _read_reasoning(event, reply)
    function = child(call, "function") or call
    arguments = function.get("arguments", event.get("action"))
    reply.call(required(event, "tool_call_id", str), required(event, "tool_name", str), arguments)


def _read_reasoning(record: Record, reply: Reply) -> None:
    blocks = [*children(record, "thinking_blocks"), child(record, "responses_reasoning_item")]
    thoughts = []
    for block in blocks:
        thoughts.append(thought_of(block))
        reply.signed += signed_reasoning_of(block)
    reply.think(text(record, "reasoning_content") or "\n\n".join(filter(None, thoughts)))


def _read_result(event: Record, reading: Reading) -> None:
    call_id = required(event, "tool_call_id", str)
    name = optional(event, "tool_name", str)
    if event["kind"] != "ObservationEvent":
        reading.result(call_id, text(event, "error", "rejection_reason"), name=name, is_error=True)
        return
    observation = required(event, "observation", dict)
    content = observation.get("content", observation.get("output"))
    parts = [data_part(observation)] if content is None else parts_of(content, reading)
    error_text = tag(observation, "error")
    if error_text:
        parts.append(text_part(error_text))
    is_error = bool(observation.get("error")) or optional(observation, "is_error", bool)
    exit_code = optional(observation, "exit_code", int)
    if exit_code == _STILL_RUNNING:
        exit_code = None
    reading.result(call_id, parts, name=name, is_error=is_error, exit_code=exit_code)
