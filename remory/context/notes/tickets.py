"""Which tickets a call looks up, and which it closes."""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise, takewhile
from typing import Any

from remory.ledger.actions import Action, words_of
from remory.ledger.shell import programs_in

_TRACKER = r"issues?|tickets?|tasks?|story|pr|mr|bd|jira|linear|tk"
_SHOWS = ("show", "view", "get", "info")
_CLOSES = ("close", "done", "resolve", "resolved", "complete", "finish")
_UPDATES = ("update", "edit", "set")
_CLOSED_STATES = ("closed", "done", "resolved", "completed")
_SHOWING_COMMAND = re.compile(rf"\b(?:{_TRACKER}) (?:{'|'.join(_SHOWS)}) ", re.IGNORECASE)
_SETS_A_CLOSED_STATE = re.compile(rf"--stat(?:us|e)[ =](?:{'|'.join(_CLOSED_STATES)})\b", re.I)
_TICKET_TOOL = re.compile(r"issue|ticket(?!_?price)|story\b|work_?item|pull_?request|/pull/", re.I)
_NAMES_A_TICKET = re.compile(
    r"(?:(?:issue|ticket|story|work_?item|pull|pr)_?)?(?:id|number|key|id_?or_?key)", re.I
)
_LISTS = re.compile("list|search|history", re.IGNORECASE)
_START_OF_A_TARGET = 400


def looks_up_a_ticket(tool: str, action: Action, *, only_reads: bool) -> bool:
    if action.kind == "command":
        return bool(_SHOWING_COMMAND.search(action.target))
    is_lookup = only_reads and not _LISTS.search(tool)
    return is_lookup and bool(_TICKET_TOOL.search(f"{tool} {action.target[:_START_OF_A_TARGET]}"))


def tickets_shown(action: Action, arguments: dict[str, Any]) -> list[str]:
    """Return the ids that the lookup of a ticket names."""
    if action.kind == "command":
        return [each for words in _words_by_program(action) for each in _ids_after(_SHOWS, words)]
    return _ids_in(arguments)


def tickets_closed(tool: str, action: Action, arguments: dict[str, Any]) -> list[str]:
    """Return the ids of the tickets that a call sets out to close."""
    if action.kind == "command":
        ids = []
        for words in _words_by_program(action):
            sets_state = _SETS_A_CLOSED_STATE.search(" ".join(words))
            ids += _ids_after(_UPDATES if sets_state else _CLOSES, words)
        return ids
    if action.kind != "action" or not _TICKET_TOOL.search(tool):
        return []
    state = str(arguments.get("state") or arguments.get("status")).lower()
    closes = state in _CLOSED_STATES or any(word in _CLOSES for word in words_of(tool))
    return _ids_in(arguments) if closes else []


def _words_by_program(action: Action) -> Iterator[list[str]]:
    for program in programs_in(action.target):
        # The name has the subcommand too, and so do the arguments.
        yield [program.name.partition(" ")[0], *program.arguments]


def _ids_after(verbs: Collection[str], words: list[str]) -> list[str]:
    """Return `12` and `13` for `gh issue close 12 13 --comment ...`."""
    for index, (noun, verb) in enumerate(pairwise(words)):
        if verb in verbs and re.fullmatch(_TRACKER, noun):
            operands = takewhile(lambda word: not word.startswith("-"), words[index + 2 :])
            return [word.removeprefix("#") for word in operands]
    return []


def _ids_in(arguments: dict[str, Any]) -> list[str]:
    return [
        str(value).removeprefix("#")
        for key, value in arguments.items()
        if _NAMES_A_TICKET.fullmatch(key) and isinstance(value, str | int)
    ]
