"""Telling what a turn is beyond its role.

A user turn may hold the user's words, a tool's result, an earlier summary or a notice from the
harness, which is the program that runs the agent. An assistant turn may write its calls as text.
"""

import json
import re
from collections.abc import Sequence
from itertools import takewhile

from remory.envelopes import SUMMARY_HEADING
from remory.history.messages import (
    RESULT_ROLES,
    SYSTEM_ROLES,
    Call,
    Message,
    calls_of,
    parse_arguments,
    text_of,
)
from remory.history.notices import split_notices

SHELL = "bash"
"""The tool's name for a call that is written as a bare command."""

_MOST_GREETINGS = 2
_MOST_OPENING_TURNS = 4
_MOST_CALLS_IN_TEXT = 64
"""A reply's calls may share one result, which is read for each. Further ones stay plain text."""

# How a user turn that no user wrote begins, for each origin.
_OPENINGS = {
    # Agents without native tool calls hand results back as user turns.
    "observation": (
        r"<returncode>|<tool_response>|<tool_result>|<function_results>|<observation>"
        r"|EXECUTION RESULT of|New Terminal Output:|Current Terminal Screen:"
        r'|The last command <command>|\{\s*"returncode":'
        r"|(?:Call id: \S+\s+)?Observation:\r?\n|Execution logs:|exitcode: -?\d+ \(execution"
        r"|\[[a-z]+_\w+(?: for .{0,400})?\] Result:"  # [read_file for 'a.py'] Result:
    ),
    "harness": (
        r"Please always provide EXACTLY ONE action|\[ERROR\] You did not use a tool"
        r"|Base directory for this skill:|Stop hook feedback:|# AGENTS\.md instructions for "
        # This counts only as the whole turn, since the user's words may follow it.
        r"|\[Request interrupted by user[^\]]{0,40}\]\s*\Z"
    ),
    "summary": (
        rf"{SUMMARY_HEADING}|This session is being continued from a previous conversation"
        r"|Another language model started to solve this problem"
        r"|You are picking up work from a previous AI agent"
        r"|The conversation history before this point was compacted"
        # A heading such as "## Summary of the conversation so far".
        r"|(?i:[\[<#* ]{0,4}(here is a |here's a )?summary of (the |our )?"
        r"((earlier|previous|prior) (work|conversation|messages|steps|context)"
        r"|(conversation|work) (so far|to date)))"
        # A label such as "[Previous conversation summary]" or "<context_summary>".
        r"|(?i:[\[<#* ]{0,4}(previous |earlier )?(conversation|context)[ _]summary[\]>:*\n])"
    ),
}
_ORIGINS = {origin: re.compile(rf"\s*(?:{opening})") for origin, opening in _OPENINGS.items()}
# How the notes that follow our own summary begin, in this release and in earlier ones.
_OUR_NOTES = re.compile(
    r"What the user said earlier, word for word:|Notices that are not from the user"
    r"|Your earlier steps\. Fenced|What your sub-agents did\.|Your plan:|In the raw history: "
    r"|Already (?:tried|done) \(#n is a message|\[\d+ user turns left out\]"
)
# A person might write these two as well, so they count only after a command.
_LIKELY_OBSERVATION = re.compile(
    r"\s*(observation ?\d*|(tool|command|execution) (output|result)|exit ?code):", re.IGNORECASE
)
_SHELL_PROMPT = "\nbash-$"

# Calls written as text. Each closing tag is optional, since it is often the stop sequence. That
# also keeps the search linear.
# <function=name> or <invoke name="name">, with the body that holds its parameters.
_FUNCTION = re.compile(
    r'<(?:function=|invoke name=")([\w.-]+)"?>(.*?)(?:</function>|</invoke>|\Z)', re.DOTALL
)
# <parameter=name> or <parameter name="name">, with its value.
_PARAMETER = re.compile(
    r'<parameter(?:=| name=")([\w.-]+)"?>\n?(.*?)\n?(?:</parameter>|\Z)', re.DOTALL
)
_TOOL_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_TAGGED_CODE = re.compile(
    r"<(execute_bash|execute_ipython|execute|bash|command|code)>(.*?)(?:</\1>|\Z)", re.DOTALL
)
# <read_file><path>a.py</path>
_FILE_TAG = re.compile(r"<(\w{1,40}_files?)>\s*<path>([^<\n]*)</path>")
# ReAct's "Action: name[input]", or "Action: name" with "Action Input:" on the next line.
_REACT = re.compile(
    r"^Action ?\d*: *([\w.-]+) *(?:\[(.*)\]|\nAction Input: *((?s:.*)))", re.MULTILINE
)
# A JSON string, with its quotes, that a terminal agent types.
_KEYSTROKES = re.compile(r'"keystrokes":\s*("(?:[^"\\]|\\.)*+")')
# A Markdown code block: its language and its code.
_FENCE = r"```{language}[ \t]*\r?\n(.*?)(?:\n[ \t]*```|\Z)"
_SHELL_FENCE = re.compile(_FENCE.format(language="(bash|sh|shell|mswea_bash_command)"), re.DOTALL)
_ANY_FENCE = re.compile(_FENCE.format(language=r"([\w-]{0,40})"), re.DOTALL)


def origin_of(history: Sequence[Message], at: int) -> str:
    """Return where the message at `at` came from.

    That is `user`, `assistant`, `observation`, `summary` (an earlier one) or `harness`. System
    turns count as `user`.
    """
    message = history[at]
    if message["role"] == "assistant":
        return "assistant"
    if message["role"] in RESULT_ROLES:
        return "observation"
    stated = message.get("origin")
    if isinstance(stated, str) and stated in _ORIGINS:
        return stated
    text = text_of(message)
    for origin, opening in _ORIGINS.items():
        if opening.match(text):
            return origin
    if is_our_notes(history, at):
        return "summary"
    words, notices = split_notices(text)
    if notices and not words:
        return "harness"
    looks_like_output = _LIKELY_OBSERVATION.match(text) or text.rstrip().endswith(_SHELL_PROMPT)
    if looks_like_output and at:
        previous = history[at - 1]
        if previous["role"] == "assistant" and calls_in_text(text_of(previous)):
            return "observation"
    return "user"


def is_our_notes(history: Sequence[Message], at: int) -> bool:
    """Tell whether a user turn holds the notes of a context that some session handed out."""
    if not _OUR_NOTES.match(text_of(history[at])):
        return False
    # A template that demands strict turns puts one of the assistant's in between.
    before = history[max(0, at - 2) : at]
    return any(text_of(message).startswith(SUMMARY_HEADING) for message in before)


def split_system(messages: Sequence[Message]) -> tuple[list[Message], list[Message]]:
    """Return the system messages that open a history, and the rest of it."""
    system = list(takewhile(lambda message: message["role"] in SYSTEM_ROLES, messages))
    return system, list(messages[len(system) :])


def prefix_length(messages: Sequence[Message]) -> int:
    """Count the opening messages: the system prompt and the first task.

    Any greeting or harness text between the two counts as well.
    """
    num_system = len(split_system(messages)[0])
    length = num_system
    num_greetings = 0
    has_user_turn = False
    for at in range(num_system, len(messages)):
        message = messages[at]
        origin = origin_of(messages, at)
        if message["role"] == "user" and origin != "summary":
            length = at + 1
            has_user_turn = True
            if origin != "harness":
                break
        elif message["role"] not in SYSTEM_ROLES:
            is_greeting = origin == "assistant" and not calls_of(message) and not has_user_turn
            num_greetings += 1
            if not is_greeting or num_greetings > _MOST_GREETINGS:
                break
    return length


def opening_summaries(history: Sequence[Message], start: int) -> list[int]:
    """Return the positions of the summaries that come after `start` and before any work.

    What they stand for is nowhere else in the history.
    """
    positions = []
    for at in range(start, min(len(history), start + _MOST_OPENING_TURNS)):
        message = history[at]
        origin = origin_of(history, at)
        if origin == "observation" or calls_of(message):
            break
        is_own_summary = origin == "assistant" and _ORIGINS["summary"].match(text_of(message))
        if origin == "summary" or is_own_summary:
            positions.append(at)
    return positions


def calls_in_text(text: str) -> list[Call]:
    """Return the calls that a reply writes as text, in the first notation that it uses.

    Only an observation after the reply shows that they were run, and not just shown.
    """
    return _all_calls_in(text)[:_MOST_CALLS_IN_TEXT]


def _all_calls_in(text: str) -> list[Call]:
    functions = _FUNCTION.findall(text)
    if functions:
        return [_call(name, dict(_PARAMETER.findall(body))) for name, body in functions]

    parsed_calls = [_json_call(body) for body in _TOOL_CALL.findall(text)]
    json_calls = [call for call in parsed_calls if call]
    if json_calls:
        return json_calls

    file_tags = _FILE_TAG.findall(text)
    if file_tags:
        return [_call(name, {"path": path}) for name, path in file_tags]

    react = _REACT.search(text)
    if react:
        arguments = react[2] or react[3] or ""
        return [Call(None, react[1], arguments.strip())]

    keystrokes = _KEYSTROKES.findall(text)
    if keystrokes:
        typed = [parse_arguments(f'{{"keys": {literal}}}') for literal in keystrokes]
        return [_shell_call("".join(each["keys"] for each in typed if each))]

    fences = _SHELL_FENCE.findall(text) or _ANY_FENCE.findall(text)
    blocks = fences[-1:] or _TAGGED_CODE.findall(text)
    return [_code_call(language, code) for language, code in blocks]


def _call(name: str, arguments: object) -> Call:
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return Call(None, name, text)


def _shell_call(command: str) -> Call:
    return _call(SHELL, {"command": command.strip()})


def _json_call(text: str) -> Call | None:
    """Read a JSON object that names a tool and its arguments. Return None for any other text."""
    fields = parse_arguments(text) or {}
    name = fields.get("name") or fields.get("action")
    if not isinstance(name, str):
        return None
    arguments = fields.get("arguments") or fields.get("parameters") or fields.get("action_input")
    return _call(name, arguments or {})


def _code_call(language: str, code: str) -> Call:
    """Read a block of code as a call in JSON, as Python, or else as a shell command."""
    call = _json_call(code)
    if call:
        return call
    is_python = "py" in language or language == "code"
    return _call("python", {"code": code}) if is_python else _shell_call(code)
