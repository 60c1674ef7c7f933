"""Finding the conversations in a file's JSON, and the format of each, by content alone."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from remory.errors import InvalidInputError
from remory.history.formats.fields import Record, children, embedded_json, optional
from remory.history.formats.reading import Log, Reading
from remory.transcripts import (
    atif,
    bodies,
    claude_code,
    codex,
    mini_swe_agent,
    openhands_sdk,
    openhands_v0,
    pi,
    sharegpt,
    swe_agent,
    tau2,
    traffic,
)
from remory.transcripts.branches import Node, records_up_to


class Format(NamedTuple):
    name: str
    recognises: Callable[[Log], bool]
    read: Callable[[Log, Reading], None]
    tips: Callable[[Log], list[Node]] | None = None
    """The last record of each conversation, where one log can hold several."""


# The most particular first: many formats are OpenAI chat messages with more fields.
FORMATS = (
    Format("claude-code", claude_code.recognises, claude_code.read, claude_code.tips),
    Format("pi", pi.recognises, pi.read, pi.tips),
    Format("codex", codex.recognises, codex.read, codex.tips),
    Format("openhands", openhands_sdk.recognises, openhands_sdk.read),
    Format("openhands", openhands_v0.recognises, openhands_v0.read),
    Format("atif", atif.recognises, atif.read),
    Format("tau2", tau2.recognises, tau2.read),
    Format("swe-agent", swe_agent.recognises, swe_agent.read),
    Format("mini-swe-agent", mini_swe_agent.recognises, mini_swe_agent.read),
    Format("sharegpt", sharegpt.recognises, sharegpt.read),
    Format("responses", traffic.is_responses, traffic.read, traffic.tips),
    Format("anthropic", traffic.is_anthropic, traffic.read, traffic.tips),
    Format("openai-chat", traffic.is_openai, traffic.read, traffic.tips),
    Format("langchain", bodies.is_langchain, bodies.read),
    Format("responses", bodies.is_responses, bodies.read),
    Format("anthropic", bodies.is_anthropic, bodies.read),
    Format("openai-chat", bodies.is_openai, bodies.read),
)
_RECORD_KEYS = (
    "messages",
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


class Conversation(NamedTuple):
    format: Format | None
    log: Log
    tip: Node | None = None

    def read(self, reading: Reading) -> str:
        """Returns the format's name."""
        if not self.log.records:
            optional(self.log.envelope, "messages", list)
            raise InvalidInputError("the history has no messages")
        if self.format is None:
            names = ", ".join(sorted({each.name for each in FORMATS}))
            raise InvalidInputError(f"its format is not recognised; the known ones are {names}")
        self.format.read(self.log._replace(records=records_up_to(self.tip)) if self.tip else self.log, reading)
        envelope = self.log.envelope
        reading.tools = reading.tools or embedded_json(envelope.get("tools") or envelope.get("functions") or [])
        return self.format.name


def find_conversations(values: list[Any]) -> list[Conversation]:
    conversations = []
    for log in _logs(values):
        found = next((each for each in FORMATS if each.recognises(log)), None)
        tips = found.tips(log) if found and found.tips else []
        conversations += [Conversation(found, log, tip) for tip in tips] or [Conversation(found, log)]
    return conversations


def _logs(value: Any) -> Iterator[Log]:
    if isinstance(value, list) and value and _holds_a_log(value[0]):
        for each in value:
            yield from _logs(each)
    elif isinstance(value, list):
        yield Log(value, {})
    elif not _holds_a_log(value):
        yield Log([value], {})
    elif "simulations" in value:
        for simulation in children(value, "simulations") or [{}]:
            yield Log(children(simulation, "messages"), value | {"policy": simulation.get("policy")})
    elif (records := _records_in(value)) is not None:
        is_collection = (
            records and isinstance(records[0], dict) and "action" not in records[0] and _holds_a_log(records[0])
        )
        yield from _logs(records) if is_collection else [Log(records, value)]
        for subagent in children(value, "subagent_trajectories"):
            yield from _logs(subagent)
    else:
        yield from _logs(_inside(value))


def _holds_a_log(value: Any) -> bool:
    """True for what is around records, and false for a record."""
    if not isinstance(value, dict) or "role" in value:
        return isinstance(value, list)
    return "simulations" in value or _records_in(value) is not None or _inside(value) is not None


def _records_in(envelope: Record) -> list[Any] | None:
    lists = [found for key in _RECORD_KEYS if isinstance(found := embedded_json(envelope.get(key)), list)]
    if lists or "messages" in envelope:
        return next(filter(None, lists), [])
    sent, output = envelope.get("input"), envelope.get("output")
    if "type" in envelope or not (isinstance(sent, list) or isinstance(output, list) or (sent and "model" in envelope)):
        return None
    items = sent if isinstance(sent, list) else [{"role": "user", "content": sent}] if sent else []
    return items + output if isinstance(output, list) else items


def _inside(wrapper: Record) -> Any:
    """Batch files, LangGraph's state and SWE-agent's retries put one more object around the log."""
    if isinstance(wrapper.get("attempts"), list):
        return wrapper["attempts"]
    inner = (wrapper.get(key) for key in _WRAPPER_KEYS)
    return next((each for each in inner if isinstance(each, dict) and each.keys() & {"messages", "input"}), None)
