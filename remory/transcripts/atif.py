"""Harbor's Agent Trajectory Interchange Format: each step holds a message, its calls and their results."""

from remory.history.formats.blocks import output_parts, parts_of
from remory.history.formats.fields import Record, child, children, required, tag, text
from remory.history.formats.reading import Content, Log, Reading, plain_text, text_part

# How Terminus hands a summary to the agent that continues.
_HANDOVER = ("You are picking up work from a previous AI agent", "Here are the answers the other agent provided")


def recognises(log: Log) -> bool:
    return tag(log.envelope, "schema_version").startswith("ATIF") or any(
        {"step_id", "source"} <= step.keys() for step in log.objects()
    )


def read(log: Log, reading: Reading) -> None:
    reading.tools = children(child(log.envelope, "agent"), "tool_definitions")
    if continuation := text(log.envelope, "continued_trajectory_ref"):
        reading.notes.append(f"The run continues in {continuation}, which was not read.")
    is_opening = True
    for step in reading.each(log.records, "step"):
        source, parts = required(step, "source", str), parts_of(step.get("message"), reading)
        is_opening = is_opening and source == "system"
        if source == "agent":
            reply = reading.reply()
            reply.say(parts)
            reply.think(text(step, "reasoning_content"))
            for call in children(step, "tool_calls"):
                call_id = text(call, "tool_call_id") or reading.make_id()
                reply.call(call_id, required(call, "function_name", str), call.get("arguments"))
            _read_results(step, [call["id"] for call in reply.calls], reading)
        elif source in ("user", "system"):
            origin = "harness" if source == "system" and not is_opening else None
            is_handover = not is_opening and plain_text(parts).startswith(_HANDOVER)
            reading.add("system" if is_opening else "user", parts, origin="summary" if is_handover else origin)
            for result in _results(step):
                is_summary = result.get("content") and "context_management" in child(step, "extra")
                reading.add("user", _content(result, reading), origin="summary" if is_summary else "harness")
        else:
            reading.unknown[f"{source} step"] += 1


def _results(step: Record) -> list[Record]:
    return children(child(step, "observation"), "results")


def _read_results(step: Record, call_ids: list[str], reading: Reading) -> None:
    unanswered, nameless = dict.fromkeys(call_ids), []
    for result in _results(step):
        if call_id := text(result, "source_call_id"):
            unanswered.pop(call_id, None)
            reading.result(call_id, _content(result, reading), **_outcome(result))
        else:
            nameless.append((_content(result, reading), _outcome(result)))
    reading.results_in_order(list(unanswered), nameless)


def _content(result: Record, reading: Reading) -> Content:
    parts = output_parts(result.get("content"), reading)
    for subagent in children(result, "subagent_trajectory_ref"):
        parts.append(text_part(f"[Subagent: {text(subagent, 'trajectory_path', 'trajectory_id', 'session_id')}]"))
    return parts


def _outcome(result: Record) -> Record:
    """The format has no field for these, so agents put them under `extra`."""
    extra = child(result, "extra")
    return {key: extra[key] for key, kind in (("is_error", bool), ("exit_code", int)) if type(extra.get(key)) is kind}
