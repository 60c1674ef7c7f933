"""Real logs, counted without the readers."""

import gzip
import json
import re

import pytest

from remory.history.messages import calls_of, map_strings
from remory.transcripts.files import read_transcript
from tests.support.paths import shared_file

FORMATS = [
    *("anthropic", "atif", "claude-code", "codex", "langchain", "mini-swe-agent", "openai-chat", "openhands", "pi"),
    *("responses", "sharegpt", "swe-agent", "tau2"),
]
# What marks one call, and one result, in a file's text. Other formats have none.
MARKS = {
    "anthropic": ('"type": "tool_use"', '"type": "tool_result"'),
    "atif": ('"function_name":', '"source_call_id":'),
    "claude-code": ('"type": "tool_use"', '"type": "tool_result"'),
    "codex": ('"type": "(function|custom_tool)_call"', '"type": "(function|custom_tool)_call_output"'),
    "langchain": ('"type": "tool_call"', '"ToolMessage"'),
    "openai-chat": ('"arguments":', '"role": "(tool|function)"'),
    "openhands": ('"ActionEvent"|"action": "(run|edit)"', '"ObservationEvent"|"observation": "(run|edit)"'),
    "pi": ('"type": "toolCall"', '"role": "toolResult"'),
    "sharegpt": ('"from": "function_call"', '"from": "observation"'),
    "swe-agent": ('"id": "call_', '"tool_call_ids":'),
    "tau2": ('"arguments": {[^}]*}, "requestor": "assistant"', '"requestor": "assistant", "error"'),
}
SAID = ("content", "text", "value", "summary", "thinking")
# Copies for the screen, and data about the run that no model saw.
ASIDES = {
    *("toolUseResult", "details", "extra", "extras", "raw_data", "tool_call_metadata", "args", "action", "input"),
    *("arguments", "tools", "functions", "tool_definitions", "tasks", "info", "reward_info", "replay_config", "todos"),
}
BOOKKEEPING = ("event_msg", "turn_context", "queue-operation", "system", "ConversationStateUpdateEvent")


def load(path):
    text = (gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()).decode()
    return [json.loads(line) for line in text.split("\n") if line] if ".jsonl" in path.name else json.loads(text)


def all_messages(path):
    numbers = range(1, read_transcript(path).conversations + 1)
    return [message for number in numbers for message in read_transcript(path, number).messages]


def said_in(value):
    if isinstance(value, list):
        for item in value:
            yield from said_in(item)
    elif isinstance(value, dict) and str(value.get("type", value.get("kind"))) not in BOOKKEEPING:
        for key, item in value.items():
            if isinstance(item, str) and (key in SAID or (key == "message" and "step_id" in value)):
                yield item
            elif key not in ASIDES and (key != "input" or "model" in value):
                yield from said_in(item)


@pytest.mark.parametrize("name", FORMATS)
def test_real_logs_are_recognised_and_lose_no_call_result_or_text(name):
    paths = sorted(shared_file(f"transcripts/{name}").iterdir())
    assert paths
    for path in paths:
        transcript = read_transcript(path)
        raw = load(path)
        messages = all_messages(path)
        written = json.dumps(raw)
        kept = []
        map_strings(messages, kept.append)
        whole = "\n".join(kept)

        assert (transcript.format, transcript.unknown) == (name, {})
        assert [
            sum(len(calls_of(message)) for message in messages),
            sum(message["role"] == "tool" for message in messages),
        ] == [len(re.findall(mark, written)) for mark in MARKS.get(name, ("(?!)", "(?!)"))], path.name
        # ShareGPT's calls are JSON text, which becomes a call.
        lost = [said for said in set(said_in(raw)) - set(kept) if not said.startswith('{"name"')]
        assert [said for said in lost if said.strip() not in whole] == [], path.name


def test_a_corpus_run_is_read_as_it_is():
    path = shared_file("corpus/swe-agent.jsonl.gz")
    runs = load(path)

    assert read_transcript(path).conversations == len(runs)
    assert all_messages(path) == [message for run in runs for message in run["messages"]]
