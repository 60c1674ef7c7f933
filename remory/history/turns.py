"""What a turn is, beyond its role: the user's words, a call or a result written as text, or a program's notice."""

import json
import re
from collections.abc import Sequence

from remory.envelopes import SUMMARY_HEADING
from remory.history.messages import RESULT_ROLES, SYSTEM_ROLES, Call, Message, calls_of, parse_arguments, text_of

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


_MOST_GREETINGS = 2
_OPENINGS = {
    # Agents without native tool calls hand results back as user turns.
    "observation": r"<returncode>|<tool_response>|<tool_result>|<function_results>|<observation>|EXECUTION RESULT of"
    r'|New Terminal Output:|Current Terminal Screen:|The last command <command>|\{\s*"returncode":'
    r"|\[[a-z]+_\w+(?: for .{0,400})?\] Result:",
    "harness": r"Please always provide EXACTLY ONE action|<task-notification>|<environment_context>"
    r"|<local-command-(stdout|stderr|caveat)>|\[Request interrupted by user[^\]]{0,40}\]\s*\Z"
    r"|<system-reminder>(?>(?s:.*?)</system-reminder>)\s*\Z",
    "summary": rf"{SUMMARY_HEADING}|This session is being continued from a previous conversation"
    r"|Another language model started to solve this problem|You are picking up work from a previous AI agent"
    r"|The conversation history before this point was compacted"
    r"|(?i:[\[<#* ]{0,4}(here is a |here's a )?summary of (the |our )?((earlier|previous|prior) "
    r"(work|conversation|messages|steps|context)|(conversation|work) (so far|to date)))"
    r"|(?i:[\[<#* ]{0,4}(previous |earlier )?(conversation|context)[ _]summary[\]>:*\n])",
}
_ORIGINS = {origin: re.compile(rf"\s*(?:{opening})") for origin, opening in _OPENINGS.items()}
# A person might write these too, so they count only after a command.
_LIKELY_OBSERVATION = re.compile(r"\s*(observation ?\d*|(tool|command|execution) (output|result)|exit ?code):", re.I)
_SHELL_PROMPT = "\nbash-$"
_WRAPPER = re.compile(r"\s*<(tool_response|tool_result|function_results|environment_context|task-notification)>")
# Claude Code puts what the user said on refusing a call into that call's result.
_REFUSAL = re.compile(r"The user doesn't want to (?:proceed|take).{0,400}?the user said:\s*(.+)", re.DOTALL)
_MOST_OPENING_TURNS = 4


def origin_of(history: Sequence[Message], at: int) -> str:
    """`user`, `assistant`, `observation`, `summary` (an earlier one) or `harness`. System turns count as `user`."""
    message = history[at]
    if message["role"] == "assistant":
        return "assistant"
    if message["role"] in RESULT_ROLES:
        return "observation"
    if isinstance(stated := message.get("origin"), str) and stated in _ORIGINS:
        return stated
    text = text_of(message)
    if origin := next((origin for origin, opening in _ORIGINS.items() if opening.match(text)), None):
        return origin
    is_likely = _LIKELY_OBSERVATION.match(text) or text.rstrip().endswith(_SHELL_PROMPT)
    if is_likely and at and history[at - 1]["role"] == "assistant" and calls_in_text(text_of(history[at - 1])):
        return "observation"
    return "user"


def user_words(history: Sequence[Message], at: int) -> str:
    """What the user said in that message, if anything."""
    text = text_of(history[at])
    if (origin := origin_of(history, at)) in ("user", "assistant"):
        return text if origin == "user" else ""
    if history[at]["role"] == "user" and (wrapper := _WRAPPER.match(text)):
        _, closed, rest = text.rpartition(f"</{wrapper[1]}>")
        return rest.strip() if closed else ""
    return refusal[1] if (refusal := _REFUSAL.match(text)) else ""


def prefix_length(messages: Sequence[Message]) -> int:
    """The system prompt and the first task, with any greeting or harness text in between."""
    end = next((at for at, message in enumerate(messages) if message["role"] not in SYSTEM_ROLES), len(messages))
    greetings, user_has_spoken = 0, False
    for at in range(end, len(messages)):
        message, origin = messages[at], origin_of(messages, at)
        if message["role"] == "user" and origin != "summary":
            end, user_has_spoken = at + 1, True
            if origin != "harness":
                break
        elif message["role"] not in SYSTEM_ROLES:
            greetings += 1
            if origin != "assistant" or calls_of(message) or user_has_spoken or greetings > _MOST_GREETINGS:
                break
    return end


def opening_summaries(history: Sequence[Message], start: int) -> list[int]:
    """Summaries from before the work begins. What they stand for is nowhere else in the history."""
    found = []
    for at in range(start, min(len(history), start + _MOST_OPENING_TURNS)):
        origin = origin_of(history, at)
        if origin == "observation" or calls_of(history[at]):
            break
        if origin == "summary" or (origin == "assistant" and _ORIGINS["summary"].match(text_of(history[at]))):
            found.append(at)
    return found
