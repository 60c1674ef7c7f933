"""Calls that an agent without native tool calls writes in its reply."""

import json
import re

from remory.history.messages import Call, parse_arguments

SHELL = "bash"
"""The tool's name where the reply holds only a command."""

# Each closing tag is optional, since it is often the stop sequence. That also keeps the search linear.
_FUNCTION = re.compile(r'<(?:function=|invoke name=")([\w.-]+)"?>(.*?)(?:</function>|</invoke>|\Z)', re.DOTALL)
_PARAMETER = re.compile(r'<parameter(?:=| name=")([\w.-]+)"?>\n?(.*?)\n?(?:</parameter>|\Z)', re.DOTALL)
_TOOL_CALL = re.compile(r"<tool_call>(.*?)(?:</tool_call>|\Z)", re.DOTALL)
_TAGGED = re.compile(r"<(execute_bash|execute_ipython|execute|bash|command)>(.*?)(?:</\1>|\Z)", re.DOTALL)
_FILE_TAG = re.compile(r"<(\w{1,40}_files?)>\s*<path>([^<\n]*)</path>")
_REACT = re.compile(r"^Action ?\d*: *([\w.-]+) *(?:\[(.*)\]|\nAction Input: *((?s:.*)))", re.MULTILINE)
_KEYSTROKES = re.compile(r'"keystrokes":\s*("(?:[^"\\]|\\.)*+")')
_FENCE = r"```{language}[ \t]*\r?\n(.*?)(?:\n[ \t]*```|\Z)"
_SHELL_FENCE = re.compile(_FENCE.format(language="(bash|sh|shell|mswea_bash_command)"), re.DOTALL)
_ANY_FENCE = re.compile(_FENCE.format(language=r"([\w-]{0,40})"), re.DOTALL)


def calls_in_text(text: str) -> list[Call]:
    """What the reply would run. Only an observation after it shows that it was run, and not just shown."""
    if functions := _FUNCTION.findall(text):
        return [_call(name, dict(_PARAMETER.findall(body))) for name, body in functions]
    if written := [call for body in _TOOL_CALL.findall(text) if (call := _json_call(body))]:
        return written
    if files := _FILE_TAG.findall(text):
        return [_call(name, {"path": path}) for name, path in files]
    if react := _REACT.search(text):
        return [Call(None, react[1], (react[2] or react[3] or "").strip())]
    if typed := [parse_arguments(f'{{"keys": {keys}}}') for keys in _KEYSTROKES.findall(text)]:
        return [_command("".join(each["keys"] for each in typed if each))]
    if blocks := _SHELL_FENCE.findall(text) or _ANY_FENCE.findall(text):
        blocks = blocks[-1:]
    return [
        _json_call(code) or (_call("python", {"code": code}) if "py" in language else _command(code))
        for language, code in blocks or _TAGGED.findall(text)
    ]


def _call(name: str, arguments: object) -> Call:
    return Call(None, name, arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))


def _command(code: str) -> Call:
    return _call(SHELL, {"command": code.strip()})


def _json_call(text: str) -> Call | None:
    written = parse_arguments(text) or {}
    name = written.get("name") or written.get("action")
    arguments = written.get("arguments") or written.get("parameters") or written.get("action_input") or {}
    return _call(name, arguments) if isinstance(name, str) else None
