"""Finding the conversations in a file's JSON, and the format of each, by content alone."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from remory.errors import InvalidInputError
from remory.history.formats import mixed, unread
from remory.history.formats.fields import Record, children, embedded_json, optional
from remory.history.formats.reading import Reading
from remory.transcripts import (
    atif,
    bodies,
    claude_code,
    codex,
    events,
    gemini,
    gemini_cli,
    mini_swe_agent,
    openhands_sdk,
    openhands_v0,
    pi,
    sharegpt,
    swe_agent,
    tau2,
    traffic,
)
from remory.transcripts.log import Log, Node, records_up_to

# Where an envelope may keep its records, and where a wrapper may keep an envelope.
_RECORD_KEYS = (
    "messages",
    "contents",
    "clientHistory",
    "history",
    "steps",
    "conversations",
    "conversation",
    "traj",
    "trajectory",
    "events",
    "items",
)
_WRAPPER_KEYS = ("body", "params", "kwargs", "values", "channel_values")
_MIXED = mixed.CALL_FIELDS


class Format(NamedTuple):
    """A kind of log: how to recognise it, and how to read it."""

    name: str
    recognises: Callable[[Log], bool]
    read: Callable[[Log, Reading], None]
    tips: Callable[[Log], list[Node]] | None = None
    """Finds the last record of each conversation, if one log can hold several."""
    call_fields: tuple[str, ...] = ()
    """The fields of a turn, beside its content, in which the reader looks for calls."""


# The most particular first: many formats are OpenAI chat messages with more fields.
FORMATS = (
    Format("gemini-cli", gemini_cli.recognises, gemini_cli.read, gemini_cli.tips, ("toolCalls",)),
    Format("claude-code", claude_code.recognises, claude_code.read, claude_code.tips),
    Format("pi", pi.recognises, pi.read, pi.tips),
    Format("codex", codex.recognises, codex.read, codex.tips),
    Format("openhands", openhands_sdk.recognises, openhands_sdk.read, call_fields=("tool_call",)),
    Format("openhands", openhands_v0.recognises, openhands_v0.read),
    Format("atif", atif.recognises, atif.read, call_fields=("tool_calls",)),
    Format("tau2", tau2.recognises, tau2.read, call_fields=("tool_calls",)),
    Format("swe-agent", swe_agent.recognises, swe_agent.read, call_fields=("tool_calls",)),
    Format("mini-swe-agent", mini_swe_agent.recognises, mini_swe_agent.read, call_fields=_MIXED),
    Format("sharegpt", sharegpt.recognises, sharegpt.read),
    Format("responses", traffic.is_responses, traffic.read, traffic.tips),
    Format("converse", traffic.is_converse, traffic.read, traffic.tips),
    Format("anthropic", traffic.is_anthropic, traffic.read, traffic.tips),
    Format("openai-chat", traffic.is_openai, traffic.read, traffic.tips),
    Format("gemini", gemini.recognises, gemini.read, call_fields=("parts",)),
    Format("events", events.recognises, events.read, call_fields=_MIXED),
    Format("langchain", bodies.is_langchain, bodies.read, call_fields=_MIXED),
    Format("responses", bodies.is_responses, bodies.read, call_fields=_MIXED),
    Format("ai-sdk", bodies.is_ai_sdk, bodies.read, call_fields=_MIXED),
    Format("converse", bodies.is_converse, bodies.read, call_fields=_MIXED),
    Format("anthropic", bodies.is_anthropic, bodies.read, call_fields=_MIXED),
    Format("openai-chat", bodies.is_openai, bodies.read, call_fields=_MIXED),
)


class Conversation(NamedTuple):
    """A conversation that has been found but not yet read: a whole log, or one branch of it."""

    format: Format | None
    log: Log
    tip: Node | None = None

    def read(self, reading: Reading) -> str:
        """Write the messages and tools into `reading`, and return the format's name."""
        envelope = self.log.envelope
        if not self.log.records:
            optional(envelope, "messages", list)  # A wrong type is the more useful complaint.
            raise InvalidInputError("the history has no messages")
        if self.format is None:
            names = ", ".join(sorted({each.name for each in FORMATS}))
            raise InvalidInputError(f"its format is not recognised; the known ones are {names}")
        records = records_up_to(self.tip) if self.tip else self.log.records
        self.format.read(Log(records, envelope), reading)
        _check_nothing_is_lost(records, self.format, reading)
        if not reading.tools:
            reading.tools = embedded_json(envelope.get("tools") or envelope.get("functions") or [])
        return self.format.name


def find_conversations(values: list[Any]) -> list[Conversation]:
    """Return every conversation in a file's JSON values. There is always at least one."""
    conversations = []
    for log in _logs_in(values):
        log_format = next((each for each in FORMATS if each.recognises(log)), None)
        tips = log_format.tips(log) if log_format and log_format.tips else []
        if tips:
            conversations += [Conversation(log_format, log, tip) for tip in tips]
        else:
            conversations.append(Conversation(log_format, log))
    return conversations


def _check_nothing_is_lost(records: list[Any], log_format: Format, reading: Reading) -> None:
    """Refuse a log that only resembles its format, where the reader passed over what matters."""
    objects = [record for record in records if isinstance(record, dict)]
    for record in reading.each(objects, "message"):
        unread.check_fields(record, log_format.call_fields)
        unread.check_fields(record.get("message"), log_format.call_fields)
    if len(reading) == 0 and reading.unknown:
        kinds = ", ".join(reading.unknown)
        raise InvalidInputError(f"no reader knows its records, whose types are {kinds:.200}")


def _logs_in(value: Any) -> Iterator[Log]:
    """Yield the logs in a JSON value, however many lists and objects are around them."""
    if isinstance(value, list) and _is_list_of_logs(value):
        for each in value:
            yield from _logs_in(each)
    elif isinstance(value, list):
        yield Log(value, {})
    elif not _holds_a_log(value):
        yield Log([value], {})
    elif "simulations" in value:
        for simulation in children(value, "simulations") or [{}]:
            envelope = value | {"policy": simulation.get("policy")}
            yield Log(children(simulation, "messages"), envelope)
    else:
        yield from _logs_in_envelope(value)


def _logs_in_envelope(envelope: Record) -> Iterator[Log]:
    records = _records_in(envelope)
    if records is None:
        yield from _logs_in(_unwrap(envelope))
        return
    first = records[0] if records else None
    is_list_of_logs = isinstance(first, dict) and "action" not in first and _holds_a_log(first)
    if is_list_of_logs:
        yield from _logs_in(records)
    else:
        yield Log(records, envelope)
    for subagent in children(envelope, "subagent_trajectories"):
        yield from _logs_in(subagent)


def _is_list_of_logs(values: list[Any]) -> bool:
    """Tell a list of logs from one log's records, whose header may have a list of its own."""
    if not values or not _holds_a_log(values[0]):
        return False
    is_header = isinstance(values[0], dict) and not _records_in(values[0])
    is_header = is_header or gemini_cli.is_header(values[0])
    return not is_header or all(map(_holds_a_log, values[1:2]))


def _holds_a_log(value: Any) -> bool:
    """Tell a list or an object that is around records from a record itself."""
    if isinstance(value, list):
        return True
    if not isinstance(value, dict) or "role" in value:
        return False
    return "simulations" in value or _records_in(value) is not None or _unwrap(value) is not None


def _records_in(envelope: Record) -> list[Any] | None:
    """Return the records that an object holds, or None if it is no envelope."""
    candidates = [embedded_json(envelope.get(key)) for key in _RECORD_KEYS]
    lists = [candidate for candidate in candidates if isinstance(candidate, list)]
    if lists or "messages" in envelope:
        return next((records for records in lists if records), [])
    return _responses_items_in(envelope)


def _responses_items_in(body: Record) -> list[Any] | None:
    """Return the input and output items of a Responses body, or None for any other object."""
    if "type" in body:
        return None
    sent = body.get("input")
    output = body.get("output")
    if isinstance(sent, list):
        return sent + output if isinstance(output, list) else sent
    prompt = [{"role": "user", "content": sent}] if sent else []
    if isinstance(output, list):
        return prompt + output
    return prompt if sent and "model" in body else None


def _unwrap(wrapper: Record) -> Any:
    """Return what is inside the extra object that some programs put around a log, or None.

    Batch files, LangGraph's state and SWE-agent's retries all have one.
    """
    if isinstance(wrapper.get("attempts"), list):
        return wrapper["attempts"]
    for key in _WRAPPER_KEYS:
        inner = wrapper.get(key)
        if isinstance(inner, dict) and ("messages" in inner or "input" in inner):
            return inner
    return None
