"""ShareGPT dialogues, with the `function_call` and `observation` turns that LLaMA-Factory adds."""

from typing import Any

from remory.history.formats.blocks import output_parts, parts_of
from remory.history.formats.fields import Record, embedded_json, tag, text
from remory.history.formats.reading import Content, Log, Reading

_ROLES = {
    **dict.fromkeys(("human", "user"), "user"),
    **dict.fromkeys(("gpt", "assistant", "chatgpt", "model", "bot", "bing", "bard"), "assistant"),
    "system": "system",
}
_CALLS = ("function_call", "function-call", "tool_call")
_RESULTS = ("observation", "tool", "function", "function_response", "function-response", "tool_response")


def recognises(log: Log) -> bool:
    return any("from" in turn or tag(turn, "role") in ("gpt", "observation", *_CALLS) for turn in log.objects())


def read(log: Log, reading: Reading) -> None:
    if system := text(log.envelope, "system"):
        reading.add("system", system)
    call_ids: list[str] = []
    results: list[tuple[Content, Record]] = []
    for turn in reading.each(log.records, "turn"):
        speaker = text(turn, "from", "role").lower()
        value = next((turn[key] for key in ("value", "content", "text") if key in turn), None)
        if speaker in _RESULTS:
            results.append((output_parts(value, reading), {}))
            continue
        if results or speaker not in _CALLS:
            reading.results_in_order(call_ids, results)
            call_ids, results, reading.open_reply = [], [], None
        if speaker in _CALLS:
            call_ids += _read_calls(value, reading)
        elif speaker in _ROLES:
            reading.add(_ROLES[speaker], parts_of(value, reading))
        else:
            reading.unknown[f"{speaker or 'unnamed'} turn"] += 1
            reading.add("user", parts_of(value, reading), origin="harness")
    reading.results_in_order(call_ids, results)


def _read_calls(value: Any, reading: Reading) -> list[str]:
    parsed, reply = embedded_json(value), reading.reply("calls")
    calls = parsed if isinstance(parsed, list) else [parsed]
    if not all(tag(call, "name") for call in calls):
        reply.say(output_parts(value, reading))  # The model did not write valid JSON, so the call stays text.
        return []
    call_ids = [reading.make_id() for _ in calls]
    for call_id, call in zip(call_ids, calls, strict=True):
        reply.call(call_id, call["name"], call.get("arguments", call.get("parameters")))
    return call_ids
