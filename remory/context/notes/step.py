"""A step: a call with its result, read once for all that the notes ask about it."""

import json
import re
from dataclasses import dataclass, field
from typing import Any

from remory.context.notes.excerpts import without_line_numbers
from remory.context.notes.tickets import (
    LISTS,
    looks_up_a_ticket,
)
from remory.history.exchanges import Exchange
from remory.history.messages import Message, parse_arguments, text_of
from remory.history.notices import split_trailing_notices
from remory.ledger.actions import Action, actions_of
from remory.ledger.effects import effects_of
from remory.ledger.outcomes import outcome_of
from remory.ledger.results import unwrapped
from remory.ledger.shell import programs_in

_MOST_FILES_SHOWN = 100
_VIEWERS = ("cat", "sed", "nl", "head", "tail")
# What harnesses put around an output, and say in every long one.
_WRAPPING = re.compile(
    r"\A<returncode>0</returncode>\s*|\A(?:Observation|OBSERVATION):\n"
    r"|\A\[\w+ for .{0,400}\] Result:\n"
    r"|^</?(?:output|output_head|output_tail|tool_response)>(?:\n|\Z)"
    r"|^<warning>\nThe output of your last command was too long\.[^<]{0,600}</warning>",
    re.MULTILINE,
)
_JOB_OUTPUT = re.compile("(?:task|bash|shell|command|process|terminal|job)_?output|stdin", re.I)
_DELEGATION = re.compile(
    r"task|(?:\w*_)?(?:sub_?)?agent|(?:delegate|transfer_to|hand_?off)\w*", re.IGNORECASE
)
_BRIEF_KEYS = ("prompt", "task", "instruction", "instructions", "message", "subagent_type")
_GUIDANCE_FILE = re.compile(r"(?:SKILL|AGENTS|CLAUDE|GEMINI)\.md\b")
_SPECIFICATION = re.compile(
    r"(?:issue|ticket|task|spec|plan|todo|prd)[^.]{0,200}\.(?:md|txt)$", re.I
)
_DATA_FILE = re.compile(r"(?:\.(?:jsonl|ndjson|log|lock|map|min\.js)|-lock\.\w{4})$", re.I)
# A logger's level, alone or after a time.
_ROUTINE_LOG_LINE = re.compile(
    r"^[\d\[\] :.,/TZ+|-]{0,40}(?:(?:INFO|DEBUG|TRACE)\b|info\]|debug\])", re.MULTILINE
)
_TROUBLE = re.compile(
    r"error\b|exception\b|\b(?:failed|fatal|panic|warn|warning|critical|denied|forbidden|cannot"
    r"|could not|not found)\b",
    re.IGNORECASE,
)


@dataclass(eq=False, kw_only=True)
class Step:
    """A call and its result."""

    exchange: Exchange
    action: Action
    arguments: dict[str, Any]
    status: str
    only_reads: bool
    files: list[str]
    """The files that the result shows."""
    output: str
    record: Any
    """The output as JSON, if it is that."""
    reason: str
    """The line that says why the call failed."""
    first_line_number: int | None
    is_a_routine_log: bool
    """Never true of a file, which is judged by its name."""
    is_current_ticket: bool = False
    """Whether it shows the open ticket that the agent is likeliest to be working on."""
    closed_at: dict[str, int] = field(default_factory=dict)
    """For each ticket that the result shows, the call to close it, if there is one."""
    is_closed: bool = False
    """Whether there is such a call for all of them."""
    is_replaced: bool = False
    """Whether a later call has given a newer version of the same result."""
    edits: list[int] = field(default_factory=list)
    """The later edits that have been applied to `output`."""
    num_edits_tried: int = 0
    changed_at: int | None = None
    """The latest change to the file that could not be applied."""
    doubted_at: int | None = None
    """The latest call that may have changed the file, though the history does not show it."""
    is_contradicted: bool = False
    """Whether a later read has found another text in the file."""
    written: "Step | None" = None
    """The text that the call put into a file, as a view that later changes keep up to date."""

    @property
    def position(self) -> int:
        return self.exchange.result_at or self.exchange.call_at

    @property
    def has_ended_well(self) -> bool:
        return self.status not in ("failed", "interrupted", "running")

    @property
    def is_outdated(self) -> bool:
        """Whether the file is known to differ from `output`."""
        return bool(self.changed_at) or self.is_contradicted

    @property
    def shows_no_trouble(self) -> bool:
        """A pipe or a later command can hide a failure from the exit code."""
        return self.has_ended_well and not _TROUBLE.search(self.output)

    @property
    def loads_a_skill(self) -> bool:
        name = self.exchange.call.name
        is_skill_tool = "skill" in name.lower() and not LISTS.search(name)
        reads_guidance = any(_GUIDANCE_FILE.search(file) for file in self.files)
        return self.status != "failed" and (is_skill_tool or reads_guidance)

    @property
    def shows_a_commands_output(self) -> bool:
        """Whether a program printed the result, in this call or in the background."""
        is_poll = bool(_JOB_OUTPUT.search(self.exchange.call.name))
        return is_poll or self.action.kind in ("command", "code")

    @property
    def shows_machine_output(self) -> bool:
        """Whether it is a log or a file such as programs write, which an agent only consults."""
        if self.files:
            return all(_DATA_FILE.search(file) for file in self.files)
        return self.is_a_routine_log

    @property
    def shows_a_report(self) -> bool:
        """Whether it is a sub-agent's answer, which is brief and costs much to get again."""
        names_a_helper = bool(_DELEGATION.fullmatch(self.exchange.call.name))
        has_a_brief = any(isinstance(self.arguments.get(key), str) for key in _BRIEF_KEYS)
        return names_a_helper and has_a_brief and self.has_ended_well and self.record is None

    @property
    def shows_a_ticket(self) -> bool:
        """Whether the result says what is to be done, as an issue or a specification does."""
        if self.status == "failed":
            return False
        if self.files:
            return any(_SPECIFICATION.search(file) for file in self.files)
        return looks_up_a_ticket(self.exchange.call.name, self.action, only_reads=self.only_reads)


def step_of(exchange: Exchange) -> Step:
    action = actions_of(exchange.call)[0]
    arguments = parse_arguments(exchange.call.arguments) or {}
    status = "interrupted"
    reason = ""
    output = ""
    if exchange.result is not None:
        # The history is masked already.
        outcome = outcome_of(action, exchange.result, mask=str)
        status = outcome.status
        reason = outcome.reason if status == "failed" else ""
        output = _output_of(exchange.result)

    only_reads = action.kind in ("read", "lookup", "url")
    files = [action.target] if action.kind == "read" else []
    if action.kind == "command":
        programs = programs_in(action.target)
        only_reads = all(each.only_reads for each in programs)
        only_reads = only_reads and not any(effects_of(action, {}))
        if only_reads:
            viewers = [each for each in programs if each.name in _VIEWERS]
            files = [each.arguments[-1] for each in viewers if each.arguments]
            files = [file for file in files if "." in file or "/" in file][:_MOST_FILES_SHOWN]

    # A file must stay as it is, since an edit quotes it.
    output = output if files else unwrapped(output).text
    lines = output.split("\n")
    first_number = None
    if only_reads or action.kind == "write":
        lines, first_number = without_line_numbers(lines)
    return Step(
        exchange=exchange,
        action=action,
        arguments=arguments,
        status=status,
        only_reads=only_reads,
        files=files,
        output="\n".join(lines),
        record=None if files else _json_in(output),
        reason=reason,
        first_line_number=first_number,
        is_a_routine_log=not files and _is_a_routine_log(output),
    )


def _is_a_routine_log(output: str) -> bool:
    """Tell whether most lines are a logger's, and none is news."""
    num_lines = output.count("\n") + 1
    return 2 * len(_ROUTINE_LOG_LINE.findall(output)) > num_lines and not _TROUBLE.search(output)


def _json_in(text: str) -> Any:
    if not text.lstrip().startswith(("{", "[")):
        return None
    wrapped = parse_arguments(f'{{"value": {text}}}') or {}
    if len(wrapped) != 1 or not wrapped["value"]:
        return None
    # Decimals stay as they were written. As floats, 19.90 would lose a digit and 1.10 become 1.1.
    return json.loads(f'{{"value": {text}}}', parse_float=str)["value"]


def _output_of(result: Message) -> str:
    text, _ = split_trailing_notices(text_of(result))
    return _WRAPPING.sub("", text).strip("\n")
