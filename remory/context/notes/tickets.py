"""Which tickets a call looks up, closes or reopens.

A ticket that is wrongly taken for closed would be lost to the agent, so in doubt it stays open.
"""

import re
from collections.abc import Collection, Iterator
from itertools import pairwise, takewhile
from typing import Any, Literal, NamedTuple

from remory.ledger.actions import Action, words_of
from remory.ledger.shell import programs_in

State = Literal["open", "closed"]

LISTS = re.compile("list|search|history", re.IGNORECASE)
"""In the name of a tool that shows many things briefly, and none of them whole."""

_TRACKER = r"issues?|tickets?|tasks?|story|pr|mr|bd|jira|linear|tk"
_SHOWS = ("show", "view", "get", "info")
_UPDATES = ("update", "edit", "set")
# Both verbs and the names of states.
_STATE_BY_WORD: dict[str, State] = {
    **dict.fromkeys(("close", "closed", "done", "resolve", "resolved"), "closed"),
    **dict.fromkeys(("complete", "completed", "finish"), "closed"),
    **dict.fromkeys(("reopen", "reopened", "open", "opened", "in_progress"), "open"),
}
_SHOWING_COMMAND = re.compile(rf"\b(?:{_TRACKER}) (?:{'|'.join(_SHOWS)}) ", re.IGNORECASE)
_STATE_OPTION = re.compile(r"--stat(?:us|e)[ =](\w+)")
_PLACE_OPTION = re.compile(r" (?:-R|--repo|--project)[ =](\S+)")
_TICKET_TOOL = re.compile(r"issue|ticket(?!_?price)|story\b|work_?item|pull_?request|/pull/", re.I)
_TICKET_NOUNS = ("issue", "ticket", "story", "item", "request")
_NAMES_A_TICKET = re.compile(
    r"(?:(?:issue|ticket|story|work_?item|pull|pr)_?)?(?:id|number|key|id_?or_?key)", re.I
)
_NAMES_A_PLACE = re.compile("owner|repo|project|team", re.IGNORECASE)
_SAYS_CLOSED = re.compile(r"\bCLOSED\b|(?i:stat(?:e|us)\W{1,4}(?:closed|done|resolved)\b)")
_OPENING_CHARACTERS = 400


class Ticket(NamedTuple):
    id: str
    tracker: tuple[str, ...]
    """What the id belongs to: the program or server, the kind of ticket and the repository."""


def looks_up_a_ticket(tool: str, action: Action, *, only_reads: bool) -> bool:
    if action.kind == "command":
        return bool(_SHOWING_COMMAND.search(action.target))
    is_lookup = only_reads and not LISTS.search(tool)
    return is_lookup and bool(_TICKET_TOOL.search(f"{tool} {action.target[:_OPENING_CHARACTERS]}"))


def says_closed(ticket_text: str) -> bool:
    return bool(_SAYS_CLOSED.search(ticket_text[:_OPENING_CHARACTERS]))


def tickets_shown(tool: str, action: Action, arguments: dict[str, Any]) -> list[Ticket]:
    """Return the tickets that a lookup names."""
    if action.kind == "command":
        return [each for words in _words_by_program(action) for each in _after(_SHOWS, words)]
    return _in_arguments(tool, arguments)


def states_set(tool: str, action: Action, arguments: dict[str, Any]) -> dict[Ticket, State]:
    """Return the tickets that a call sets out to close or to reopen."""
    if action.kind == "command":
        return dict(each for words in _words_by_program(action) for each in _set_by_program(words))
    words = words_of(tool.rpartition("__")[2])
    # `resolve_issue_comment` is about a comment.
    if action.kind != "action" or not words or words[-1] not in _TICKET_NOUNS:
        return {}
    stated = str(arguments.get("state") or arguments.get("status")).lower()
    states = [_STATE_BY_WORD[word] for word in (stated, *words) if word in _STATE_BY_WORD]
    return dict.fromkeys(_in_arguments(tool, arguments), states[0]) if states else {}


def _words_by_program(action: Action) -> Iterator[list[str]]:
    for program in programs_in(action.target):
        # The name has the subcommand too, and so do the arguments.
        yield [program.name.partition(" ")[0], *program.arguments]


def _set_by_program(words: list[str]) -> Iterator[tuple[Ticket, State]]:
    if "--dry-run" in words:
        return
    option = _STATE_OPTION.search(" ".join(words))
    if option and option[1] in _STATE_BY_WORD:
        yield from ((ticket, _STATE_BY_WORD[option[1]]) for ticket in _after(_UPDATES, words))
    for verb in _STATE_BY_WORD.keys() & words:
        yield from ((ticket, _STATE_BY_WORD[verb]) for ticket in _after([verb], words))


def _after(verbs: Collection[str], words: list[str]) -> list[Ticket]:
    """Return tickets 12 and 13 for `gh issue close 12 13 --comment ...`."""
    for index, (noun, verb) in enumerate(pairwise(words)):
        if verb in verbs and re.fullmatch(_TRACKER, noun):
            tracker = (words[0], noun, *_PLACE_OPTION.findall(" ".join(words)))
            operands = takewhile(lambda word: not word.startswith("-"), words[index + 2 :])
            return [Ticket(word.removeprefix("#"), tracker) for word in operands if "$" not in word]
    return []


def _in_arguments(tool: str, arguments: dict[str, Any]) -> list[Ticket]:
    server, _, name = tool.rpartition("__")
    nouns = [word for word in words_of(name) if word in _TICKET_NOUNS]
    places = sorted(str(value) for key, value in arguments.items() if _NAMES_A_PLACE.match(key))
    return [
        Ticket(str(value).removeprefix("#"), (server, *nouns, *places))
        for key, value in arguments.items()
        if _NAMES_A_TICKET.fullmatch(key) and isinstance(value, str | int)
    ]
