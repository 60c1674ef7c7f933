"""The latest state of what the agent has read: which results are outdated, and by what."""

import json
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from remory.context.notes.excerpts import without_line_numbers
from remory.context.notes.tickets import (
    LISTS,
    Ticket,
    looks_up_a_ticket,
    says_closed,
    states_set,
    tickets_shown,
)
from remory.history.exchanges import Exchange, all_exchanges
from remory.history.messages import Message, parse_arguments, text_of
from remory.history.notices import split_trailing_notices
from remory.ledger.actions import Action, actions_of
from remory.ledger.effects import effects_of
from remory.ledger.outcomes import outcome_of
from remory.ledger.results import unwrapped
from remory.ledger.shell import Program, programs_in

OLD_TEXT_KEYS = ("old_string", "old_str", "oldText", "oldString", "old_text")
_NEW_TEXT_KEYS = ("new_string", "new_str", "newText", "newString", "new_text")
_CONTENT_KEYS = ("content", "file_text", "contents")
_RANGE_KEYS = ("offset", "limit", "view_range", "start_line", "end_line", "line_range", "range")
_MOST_VIEWS_OF_A_FILE = 8
"""Older views of one file are not kept up to date, so that the work stays linear."""
_MOST_EDITS_APPLIED = 40
_MOST_EDITS_TRIED = 400
"""Each try searches the whole view, even if it fails."""
_MOST_FILES_SHOWN = 100
_VIEWERS = ("cat", "sed", "nl", "head", "tail")
# These rewrite files that their arguments need not name.
_APPLIES_A_PATCH = ("patch", "git apply", "git am")
_REWRITERS = {
    *("git checkout", "git switch", "git restore", "git reset", "git stash", "git pull"),
    *("git merge", "git rebase", "git revert", "git cherry-pick", "cargo fmt", "black", "isort"),
    *("rustfmt", *_APPLIES_A_PATCH),
}
_REWRITING_WORDS = {"--fix", "--write", "format", "fmt", "-pi"}
_HARMLESS_WORDS = {"--check", "--dry-run", "--diff", "--help", "--staged", "list", "show"}
_FILE_NAME = re.compile(r"[^-*][^*]*\.[A-Za-z]\w*")
# What harnesses put around an output, and say in every long one.
_WRAPPING = re.compile(
    r"\A<returncode>0</returncode>\s*|\A(?:Observation|OBSERVATION):\n"
    r"|\A\[\w+ for .{0,400}\] Result:\n"
    r"|^</?(?:output|output_head|output_tail|tool_response)>(?:\n|\Z)"
    r"|^<warning>\nThe output of your last command was too long\.[^<]{0,600}</warning>",
    re.MULTILINE,
)
# Each poll of a running job gives only what is new.
_POLL = re.compile("output|poll|wait|stdin|next|scroll", re.IGNORECASE)
_JOB_OUTPUT = re.compile("(?:task|bash|shell|command|process|terminal|job)_?output|stdin", re.I)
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
_IS_UNCHANGED = re.compile(r"[^\n]{0,200}(?:unchanged|not changed|already (?:been )?read)", re.I)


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
    is_latest_ticket: bool = False
    """Of those that are still open."""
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

    @property
    def position(self) -> int:
        return self.exchange.result_at or self.exchange.call_at

    @property
    def has_ended_well(self) -> bool:
        return self.status not in ("failed", "interrupted", "running")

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
    def shows_a_ticket(self) -> bool:
        """Whether the result says what is to be done, as an issue or a specification does."""
        if self.status == "failed":
            return False
        if self.files:
            return any(_SPECIFICATION.search(file) for file in self.files)
        return looks_up_a_ticket(self.exchange.call.name, self.action, only_reads=self.only_reads)


def steps_in(history: Sequence[Message], start: int) -> list[Step]:
    """Return the steps from message `start` on, each with what later ones have made of it."""
    steps = [_step(each) for each in all_exchanges(history) if each.call_at >= start]
    latest: dict[tuple[Action, str], Step] = {}
    views: dict[str, list[Step]] = defaultdict(list)
    for step in steps:
        _follow_changes(step, views)
        if step.status in ("interrupted", "running"):
            continue
        if _replaces_earlier_result(step):
            key = step.action, _part_read(step)
            if key in latest:
                latest[key].is_replaced = True
            latest[key] = step
        if step.status == "failed":
            continue
        for file in step.files:
            earlier = views[posixpath.basename(file)]
            for view in earlier:
                if _shows_all_of(step, view):
                    view.is_replaced = True
                elif _contradicts(step, view):
                    view.doubted_at = step.position
            earlier[:] = [*earlier[-_MOST_VIEWS_OF_A_FILE:], step]
    _doubt_views_before_rewrites(steps)
    _mark_closed_tickets(steps)
    tickets = [step for step in steps if step.shows_a_ticket and not step.is_closed]
    if tickets:
        tickets[-1].is_latest_ticket = True
    return steps


def _follow_changes(step: Step, views: dict[str, list[Step]]) -> None:
    """Tell the earlier views of each file that a step writes to."""
    # An edit that fails changes nothing, but `sed -i ... && pytest` may fail after its change.
    if not step.has_ended_well and step.action.kind != "command":
        return
    for file in _files_changed(step):
        for view in views[posixpath.basename(file)]:
            if step.has_ended_well and any(_is_same_file(file, shown) for shown in view.files):
                _bring_up_to_date(view, step)
            elif any(_may_be_same_file(file, shown) for shown in view.files):
                view.doubted_at = step.position


def _doubt_views_before_rewrites(steps: Sequence[Step]) -> None:
    """Mark the views that came before a checkout, a patch or a formatter's run."""
    any_file_at = 0
    named_at: dict[str, int] = {}
    for step in reversed(steps):
        for file in step.files:
            later = max(any_file_at, named_at.get(posixpath.basename(file), 0))
            step.doubted_at = max(later, step.doubted_at or 0) or None
        if step.action.kind != "command":
            continue
        for program in filter(_rewrites_files, programs_in(step.action.target)):
            files = [word for word in program.arguments if _FILE_NAME.fullmatch(word)]
            if not files or program.name in _APPLIES_A_PATCH:
                any_file_at = max(any_file_at, step.position)
            for file in files:
                named_at.setdefault(posixpath.basename(file), step.position)


def _mark_closed_tickets(steps: Sequence[Step]) -> None:
    """A ticket's text says that it is open, long after the agent has closed it."""
    closed_at: dict[Ticket, int] = {}
    shown: dict[Step, list[Ticket]] = {}
    for step in steps:
        tool = step.exchange.call.name
        if step.shows_a_ticket:
            shown[step] = tickets_shown(tool, step.action, step.arguments)
            if not says_closed(step.output):
                # The close did not take, or somebody has reopened the ticket.
                for ticket in shown[step]:
                    closed_at.pop(ticket, None)
        for ticket, state in states_set(tool, step.action, step.arguments).items():
            if state == "open":
                closed_at.pop(ticket, None)
            elif _shows_no_trouble(step):
                closed_at[ticket] = step.position

    for step, tickets in shown.items():
        step.closed_at = {each.id: closed_at[each] for each in tickets if each in closed_at}
        step.is_closed = bool(tickets) and all(each in closed_at for each in tickets)


def _shows_no_trouble(step: Step) -> bool:
    """A pipe or a later command can hide a failure from the exit code."""
    return step.has_ended_well and not _TROUBLE.search(step.output)


def _rewrites_files(program: Program) -> bool:
    if program.only_reads or not _HARMLESS_WORDS.isdisjoint(program.arguments):
        return False
    if program.name == "git checkout" and "-b" in program.arguments:
        return False
    return program.name in _REWRITERS or not _REWRITING_WORDS.isdisjoint(program.arguments)


def _step(exchange: Exchange) -> Step:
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


def _replaces_earlier_result(step: Step) -> bool:
    """Two orders give two receipts, and a read that fails gives no newer version of anything."""
    if _POLL.search(step.exchange.call.name) or _IS_UNCHANGED.match(step.output):
        return False
    if step.only_reads:
        return step.status != "failed"
    return step.action.kind in ("command", "code") and not any(effects_of(step.action, {}))


def _part_read(step: Step) -> str:
    """Tell apart calls that have one target but read different parts of it."""
    if step.action.kind not in ("read", "url"):
        return ""
    return repr(sorted((key, repr(value)) for key, value in step.arguments.items()))


def _shows_all_of(step: Step, view: Step) -> bool:
    """Tell whether a step has read the whole of the one file that an earlier view showed."""
    if view is step or len(step.files) != 1 or len(view.files) != 1:
        return False
    if step.action.folder != view.action.folder and not posixpath.isabs(step.files[0]):
        return False
    if step.action.kind == "read":
        is_whole = not any(step.arguments.get(key) for key in _RANGE_KEYS)
    else:
        is_whole = step.action.target.split() == ["cat", *step.files]
    # A viewer may cut a long file short, or say only that it has not changed.
    is_past_its_end = (view.first_line_number or 0) > step.output.count("\n") + 1
    is_complete = 2 * len(step.output) >= len(view.output) and not is_past_its_end
    return is_whole and is_complete and _is_same_file(step.files[0], view.files[0])


def _contradicts(step: Step, view: Step) -> bool:
    """Tell whether two views differ in a numbered line, as they do after a script's edit."""
    if view.edits or not step.first_line_number or not view.first_line_number:
        return False
    if len(step.files) != 1 or step.files != view.files:
        return False
    # The last line may be the viewer's own.
    earlier = dict(enumerate(view.output.split("\n")[:-1], view.first_line_number))
    later = enumerate(step.output.split("\n")[:-1], step.first_line_number)
    return any(earlier.get(number, line) != line for number, line in later)


def _files_changed(step: Step) -> list[str]:
    effects = [
        effect
        for action in actions_of(step.exchange.call)
        for effect in effects_of(action, step.exchange.result or {})
    ]
    return [effect.target for effect in effects if effect.kind == "write"]


def _is_same_file(one: str, other: str) -> bool:
    """`utils.py` and `tests/utils.py` are two files, unless the agent has changed its folder."""
    if posixpath.isabs(one) == posixpath.isabs(other):
        return posixpath.normpath(one) == posixpath.normpath(other)
    return _may_be_same_file(one, other)


def _may_be_same_file(one: str, other: str) -> bool:
    """One of the paths may be relative to a folder that the history does not show."""
    shorter, longer = sorted((posixpath.normpath(one), posixpath.normpath(other)), key=len)
    return longer == shorter or longer.endswith(f"/{shorter}")


def _bring_up_to_date(view: Step, change: Step) -> None:
    is_certain = change.status == "done" and change.action.kind == "write"
    is_rewrite = any(key in change.arguments for key in _CONTENT_KEYS)
    is_append = "append" in f"{change.exchange.call.name}{change.arguments.get('mode')}".lower()
    if is_certain and is_rewrite and not is_append and len(view.files) == 1:
        view.is_replaced = True
        return
    replacements = list(_replacements(change.arguments))
    view.num_edits_tried += len(replacements)
    has_had_enough = (
        len(view.edits) >= _MOST_EDITS_APPLIED or view.num_edits_tried > _MOST_EDITS_TRIED
    )
    if not is_certain or not replacements or has_had_enough:
        view.changed_at = change.position
        return
    for old, new, is_everywhere in replacements:
        if view.output.count(old) == 1 or (is_everywhere and old in view.output):
            view.output = view.output.replace(old, new)
            view.edits.append(change.position)
        else:
            view.changed_at = change.position


def _replacements(arguments: dict[str, Any]) -> Iterator[tuple[str, str, bool]]:
    """Yield an edit's old and new texts, and whether it replaces every occurrence."""
    listed = arguments.get("edits")
    for edit in listed if isinstance(listed, list) else [arguments]:
        if not isinstance(edit, dict):
            continue
        for old_key, new_key in zip(OLD_TEXT_KEYS, _NEW_TEXT_KEYS, strict=True):
            old = edit.get(old_key)
            new = edit.get(new_key)
            if old and isinstance(old, str) and isinstance(new, str):
                yield old, new, edit.get("replace_all") is True
