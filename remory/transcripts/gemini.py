"""Gemini's `Content` objects, as in a request to its API or a checkpoint of Gemini CLI."""

import re
from typing import Any

from remory.errors import InvalidInputError
from remory.history.formats import unread
from remory.history.formats.blocks import blocks_of, data_part, data_url, media_part
from remory.history.formats.fields import Record, child, children, required, tag, text
from remory.history.formats.reading import Part, Reading, Reply, text_part
from remory.history.signatures import thought_signature
from remory.transcripts.log import Log

_DATA = ("executableCode", "codeExecutionResult")
# How the texts begin that Gemini CLI itself writes into user turns.
_HARNESS = re.compile(
    r"\s*(This is the Gemini CLI\. We are setting up|<(session|hook)_context>"
    r"|System: Please continue\.)"
)
_FILES_START = "--- Content from referenced files ---"
_FILES_END = "--- End of content ---"


class Turns:
    """Adds turns to a reading. It remembers the calls, since a result may name only its tool."""

    def __init__(self, reading: Reading) -> None:
        self._reading = reading
        self._waiting: dict[str, str] = {}
        """The name of each unanswered call, by its id."""
        self._answered: set[str] = set()
        """The ids that results have stated since the model's last call."""

    def add(self, content: Record) -> None:
        """Add a `Content`: a role and its parts."""
        role = text(content, "role") or "user"
        parts = parts_in(required(content, "parts", list))
        if role in ("model", "assistant"):
            self.add_to_reply(parts, self._reading.reply())
        elif role in ("user", "function", "tool"):
            self.add_user_turn(parts)
        elif role == "system":
            self._reading.add(role, self.converted(parts))
        else:
            raise InvalidInputError(f"its role is {role!r:.40}, not user or model")

    def add_to_reply(self, parts: list[Record], reply: Reply) -> None:
        for part in parts:
            call_id = ""
            if "functionCall" in part:
                call_id = self.add_call(required(part, "functionCall", dict), reply)
            elif part.get("thought"):
                reply.think(text(part, "text"))
            else:
                reply.say(self.converted([part]))
            reply.signed += thought_signature(text(part, "thoughtSignature"), call_id)

    def add_call(self, call: Record, reply: Reply) -> str:
        """Add a call, and return its id."""
        if not reply.calls and self._answered:
            self._waiting.clear()
            self._answered.clear()
        call_id = text(call, "id") or self._reading.make_id()
        name = required(call, "name", str)
        reply.call(call_id, name, call.get("args"))
        self._waiting[call_id] = name
        return call_id

    def add_user_turn(self, parts: list[Record]) -> None:
        """Add a user's words, or results. What follows a result is more of the tool's output."""
        groups: list[list[Record]] = [[]]
        for part in parts:
            if "functionResponse" in part:
                groups.append([])
            groups[-1].append(part)
        for result in groups[1:]:
            response = required(result[0], "functionResponse", dict)
            if text(response, "id") and response["id"] in self._answered:
                self._reading.skipped["repeated result"] += 1
            else:
                self.add_result(matching_call(self._waiting, response), result)
        if groups[0]:
            self._waiting.clear()
            self._add_words(self.converted(groups[0]))

    def add_result(self, call_id: str | None, parts: list[Record], failed: bool = False) -> None:
        content = []
        for part in parts:
            if "functionResponse" not in part:
                content += self.converted([part])
                continue
            function = required(part, "functionResponse", dict)
            response = child(function, "response")
            failed = failed or bool(response.get("error"))
            content.append(_response_part(response))
            content += self.converted(parts_in(function.get("parts")))
            self._answered.add(text(function, "id"))
        self._waiting.pop(call_id or "", None)
        self._answered.add(call_id or "")
        self._reading.result(call_id, content, is_error=failed or None)

    def converted(self, parts: list[Record]) -> list[Part]:
        """Convert text and media. Any other part is kept as JSON text."""
        content = []
        for part in parts:
            if "text" in part:
                content.append(text_part(required(part, "text", str)))
            elif "inlineData" in part or "fileData" in part:
                content.append(_media(child(part, "inlineData") or child(part, "fileData")))
            elif part.keys() - {"thoughtSignature"}:
                if not any(key in part for key in _DATA):
                    unread.check_block(part)
                    self._reading.unknown[f"{next(iter(part))} part"] += 1
                content.append(data_part(part))
        return content

    def _add_words(self, parts: list[Part]) -> None:
        """Add one turn for each run of parts with the same origin."""
        runs: list[tuple[str | None, list[Part]]] = []
        is_in_files = False
        for part in parts:
            words = tag(part, "text").strip()
            is_in_files = is_in_files or words.startswith(_FILES_START)
            origin = "harness" if is_in_files else _origin_of(words)
            is_in_files = is_in_files and not words.endswith(_FILES_END)
            if not runs or runs[-1][0] != origin:
                runs.append((origin, []))
            runs[-1][1].append(part)
        for origin, run in runs:
            self._reading.add("user", run, origin=origin)


def recognises(log: Log) -> bool:
    return any(is_content(record) for record in log.objects())


def read(log: Log, reading: Reading) -> None:
    turns = Turns(reading)
    body = _in_camel_case(log.envelope)
    system = body.get("systemInstruction")
    if system:
        parts = system.get("parts", system) if isinstance(system, dict) else system
        reading.add("system", turns.converted(parts_in(parts)))
    reading.tools = _tools_in(body)
    for content in reading.each(log.records, "message"):
        turns.add(content)


def is_content(record: Record) -> bool:
    """Tell whether the record has Gemini's parts, which unlike the AI SDK's have no type."""
    parts = record.get("parts")
    if "content" in record or not isinstance(parts, list):
        return False
    return any(isinstance(part, dict) and "type" not in part for part in parts)


def matching_call(names_by_id: dict[str, str], record: Record) -> str | None:
    """Return the id of the call that a record is about: the one with its id, or else its name.

    The model may give a call no id, and Gemini CLI then makes one up for its own records.
    """
    if text(record, "id") in names_by_id:
        return text(record, "id")
    name = text(record, "name")
    return next((call_id for call_id, each in names_by_id.items() if each == name), None)


def parts_in(value: Any) -> list[Record]:
    """Return a text, a part or a list of either as a list of parts."""
    parts = blocks_of([value] if isinstance(value, dict) else value)
    return [_in_camel_case(part) for part in parts]


def _in_camel_case(fields: Record) -> Record:
    """Respell the fields as the REST API has them. The Python SDK has underscores, and nulls."""
    return {
        re.sub(r"_([a-z])", lambda found: found[1].upper(), key): value
        for key, value in fields.items()
        if value is not None
    }


def _tools_in(body: Record) -> list[Record]:
    tools = []
    for group in map(_in_camel_case, children(body, "tools")):
        for declaration in map(_in_camel_case, children(group, "functionDeclarations")):
            if "parametersJsonSchema" in declaration:
                declaration["parameters"] = declaration.pop("parametersJsonSchema")
            tools.append(declaration)
        # A built-in tool is an object whose one key is its name.
        tools += [{"name": key} for key in group if key != "functionDeclarations"]
    return tools


def _response_part(response: Record) -> Part:
    """Return the output or the error itself, if the response holds nothing else."""
    if len(response) == 1 and response.keys() <= {"output", "error"}:
        return data_part(next(iter(response.values())))
    return data_part(response)


def _media(source: Record) -> Part:
    source = _in_camel_case(source)
    media_type = text(source, "mimeType")
    data = text(source, "data")
    url = data_url(media_type, data) if data else text(source, "fileUri")
    return media_part(media_type, url, text(source, "displayName"))


def _origin_of(words: str) -> str | None:
    """Return the origin that a part's wording shows, or None for the user's own words."""
    if words.startswith(("<state_snapshot>", "<scratchpad>")) and "</state_snapshot>" in words:
        return "summary"
    return "harness" if _HARNESS.match(words) else None
