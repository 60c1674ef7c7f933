"""Harbor's Agent Trajectory Interchange Format: a step holds a message, its calls and results."""

from remory.errors import InvalidInputError
from remory.history.formats.blocks import output_parts, parts_of
from remory.history.formats.fields import Record, child, children, required, tag, text
from remory.history.formats.reading import Content, Part, Reading, plain_text, text_part
from remory.transcripts.log import Log

# How Terminus hands a summary to the agent that continues.
_HANDOVER = (
    "You are picking up work from a previous AI agent",
    "Here are the answers the other agent provided",
)


def recognises(log: Log) -> bool:
    if tag(log.envelope, "schema_version").startswith("ATIF"):
        return True
    return any("step_id" in step and "source" in step for step in log.objects())


def read(log: Log, reading: Reading) -> None:
    reading.tools = children(child(log.envelope, "agent"), "tool_definitions")
    continuation = text(log.envelope, "continued_trajectory_ref")
    if continuation:
        reading.notes.append(f"The run continues in {continuation}, which was not read.")
    is_system_prompt = True
    for step in reading.each(log.records, "step"):
        source = required(step, "source", str)
        parts = parts_of(step.get("message"), reading)
        is_system_prompt = is_system_prompt and source == "system"
        if source == "agent":
            _read_agent_step(step, parts, reading)
        elif is_system_prompt:
            reading.add("system", parts)
            _read_notices(step, reading)
        elif source in ("user", "system"):
            reading.add("user", parts, origin=_origin_of(source, parts))
            _read_notices(step, reading)
        else:
            raise InvalidInputError(f"its source is {source!r:.40}, not system, user or agent")


def _origin_of(source: str, parts: list[Part]) -> str | None:
    if plain_text(parts).startswith(_HANDOVER):
        return "summary"
    return "harness" if source == "system" else None


def _read_agent_step(step: Record, parts: list[Part], reading: Reading) -> None:
    reply = reading.reply()
    reply.say(parts)
    reply.think(text(step, "reasoning_content"))
    for call in children(step, "tool_calls"):
        call_id = text(call, "tool_call_id") or reading.make_id()
        reply.call(call_id, required(call, "function_name", str), call.get("arguments"))

    unanswered = dict.fromkeys(call["id"] for call in reply.calls)
    results_without_id = []
    for result in _results(step):
        call_id = text(result, "source_call_id")
        content = _content(result, reading)
        if call_id:
            unanswered.pop(call_id, None)
            reading.result(call_id, content, **_outcome(result))
        else:
            results_without_id.append((content, _outcome(result)))
    reading.results_in_order(list(unanswered), results_without_id)


def _read_notices(step: Record, reading: Reading) -> None:
    """Add the results of a user's or system's step, which answer no call of the agent."""
    for result in _results(step):
        is_summary = result.get("content") and "context_management" in child(step, "extra")
        origin = "summary" if is_summary else "harness"
        reading.add("user", _content(result, reading), origin=origin)


def _results(step: Record) -> list[Record]:
    return children(child(step, "observation"), "results")


def _content(result: Record, reading: Reading) -> Content:
    parts = output_parts(result.get("content"), reading)
    for subagent in children(result, "subagent_trajectory_ref"):
        reference = text(subagent, "trajectory_path", "trajectory_id", "session_id")
        parts.append(text_part(f"[Subagent: {reference}]"))
    return parts


def _outcome(result: Record) -> Record:
    """Return `is_error` and `exit_code`, which agents put under `extra` for want of a field."""
    extra = child(result, "extra")
    outcome = {}
    if type(extra.get("is_error")) is bool:
        outcome["is_error"] = extra["is_error"]
    if type(extra.get("exit_code")) is int:
        outcome["exit_code"] = extra["exit_code"]
    return outcome
