"""ShareGPT dialogues, with the `function_call` and `observation` turns that LLaMA-Factory adds."""

from typing import Any

from remory.errors import InvalidInputError
from remory.history.formats.blocks import output_parts, parts_of
from remory.history.formats.fields import Record, embedded_json, first_present, tag, text
from remory.history.formats.reading import Content, Reading
from remory.transcripts.log import Log

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "model", "bot", "bing", "bard"), "assistant"),
    "system": "system",
}
_CALLS = ("function_call", "function-call", "tool_call")
_RESULTS = (
    "observation",
    "tool",
    "function",
    "function_response",
    "function-response",
    "tool_response",
)
_VALUE_KEYS = ("value", "content", "text")
_TELLTALE_ROLES = ("gpt", "observation", *_CALLS)


def recognises(log: Log) -> bool:
    return any(_is_turn(record) for record in log.objects())


def read(log: Log, reading: Reading) -> None:
    system = text(log.envelope, "system")
    if system:
        reading.add("system", system)
    # Results name no call, so a batch of calls and its results are gathered and paired by order.
    call_ids: list[str] = []
    results: list[tuple[Content, Record]] = []
    for turn in reading.each(log.records, "turn"):
        speaker = text(turn, "from", "role").lower()
        if not any(key in turn for key in _VALUE_KEYS):
            raise InvalidInputError("it has no value")
        value = first_present(turn, *_VALUE_KEYS)
        if speaker in _RESULTS:
            results.append((output_parts(value, reading), {}))
            continue
        if results or speaker not in _CALLS:
            reading.results_in_order(call_ids, results)
            reading.open_reply = None
            call_ids = []
            results = []
        if speaker in _CALLS:
            call_ids += _read_calls(value, reading)
        elif speaker in _ROLES:
            reading.add(_ROLES[speaker], parts_of(value, reading))
        else:
            reading.unknown[f"{speaker or 'unnamed'} turn"] += 1
            reading.add("user", parts_of(value, reading), origin="harness")
    reading.results_in_order(call_ids, results)


def _is_turn(record: Record) -> bool:
    has_speaker = tag(record, "from").lower() in (*_ROLES, *_CALLS, *_RESULTS)
    return has_speaker or tag(record, "role") in _TELLTALE_ROLES


def _read_calls(value: Any, reading: Reading) -> list[str]:
    """Add the calls of one turn, and return the ids that were made for them."""
    parsed = embedded_json(value)
    calls = parsed if isinstance(parsed, list) else [parsed]
    reply = reading.reply("calls")
    if not all(tag(call, "name") for call in calls):
        # The model did not write valid JSON, so the call stays text.
        reply.say(output_parts(value, reading))
        return []
    call_ids = []
    for call in calls:
        call_id = reading.make_id()
        reply.call(call_id, call["name"], first_present(call, "arguments", "parameters"))
        call_ids.append(call_id)
    return call_ids
