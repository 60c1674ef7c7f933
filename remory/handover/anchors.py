"""Reading a history's anchors: the files changed, the checks run and the locations read.

The term is from the CoReMem method. Here they are found by rules, without a model.
"""

import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from remory.handover import commands
from remory.handover.endings import Ending, endings_of, exit_code_of
from remory.handover.path_index import PathIndex
from remory.handover.paths import is_repository_file
from remory.history.exchanges import Exchange, all_exchanges
from remory.history.messages import Message, parse_arguments, text_of, valid_unicode
from remory.history.secrets import MASK, Mask, secret_masker
from remory.ledger.actions import Action, actions_of
from remory.ledger.outcomes import Status, outcome_of
from remory.ledger.shell import Program, Statement, statements_in
from remory.ledger.wording import hints_at_setback, is_refusal

ANCHORS_VERSION = 5
"""Raise it when the same messages come to give other anchors."""
REMOVED = "its file is gone"
_MOST_REMOVED_SCRIPTS = 3
_MOST_REREAD_CHARACTERS = 8_000_000
_TEST_BY_NAME = re.compile("test|repro|check|verif", re.IGNORECASE)
# A repository's own test runner, such as `bin/test`.
_TEST_RUNNER = re.compile(r"(?:^|/)(?:doc)?test$")
_MASKED_VARIABLE = re.compile(rf"""(?<!\S)([A-Z_][A-Z\d_]*)=(['"]?){re.escape(MASK)}\2""")

Kind = Literal["changed", "check", "read"]


@dataclass(frozen=True, kw_only=True)
class Anchor:
    """A file that was changed, a check that was run, or a location that was read."""

    kind: Kind
    target: str
    """A path, or a command."""
    detail: str = ""
    """`deleted`; how a check last ended; or the lines or symbol that were read."""
    exit_code: int | None = None
    position: int
    """The position of the call that it comes from."""
    session: str = ""


def anchors_in(history: Sequence[Message], shared_mask: Mask | None = None) -> list[Anchor]:
    """Return the files changed, then the checks, then the locations read, each newest first.

    `shared_mask` knows the sub-agents' credentials as well as this history's.
    """
    trail = _Trail(shared_mask or secret_masker(history))
    for exchange in all_exchanges(history):
        # A harness's demonstration shows calls that were never made.
        if exchange.result is not None and history[exchange.call_at].get("origin") != "harness":
            trail.follow(exchange, exchange.result)
    return trail.anchors()


class _Trail:
    """Follows an agent's calls in order, and keeps what they have left behind so far."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._found: dict[Kind, dict[str, Anchor]] = {"changed": {}, "check": {}, "read": {}}
        """The anchors of each kind by their targets, oldest first."""
        self._paths: dict[Kind, PathIndex] = {"changed": PathIndex(), "read": PathIndex()}
        self._revertible = PathIndex()
        """The changed files that git can restore: neither new nor committed."""
        self._contents: dict[str, str] = {}
        """The text of the files that the agent wrote whole, which it may go on to run or apply."""
        self._created: set[str] = set()
        """The files that were written whole before anything showed that they were there."""
        self._committed: set[str] = set()
        self._uncommitted: set[str] = set()
        self._removed: set[str] = set()
        self._files_of_check: dict[str, list[str]] = {}
        self._script_checks: set[str] = set()
        """The checks that run a script and no known tool."""
        self._readings: Counter[str] = Counter()
        self._rereading_left = _MOST_REREAD_CHARACTERS
        self._position = 0
        self._open_file = ""

    def follow(self, exchange: Exchange, result: Message) -> None:
        self._position = exchange.call_at
        arguments = parse_arguments(exchange.call.arguments) or {}
        for action in actions_of(exchange.call):
            self._follow_action(action, arguments, result)

    def anchors(self) -> list[Anchor]:
        changed = [each for each in self._newest("changed") if is_repository_file(each.target)]
        read = [
            each
            for each in self._newest("read")
            if each.target not in self._removed and is_repository_file(each.target)
        ]
        return [*changed, *self._runnable_checks(), *self._checks_of_removed_files(), *read]

    def _newest(self, kind: Kind) -> list[Anchor]:
        return list(reversed(self._found[kind].values()))

    def _names_removed_file(self, check: Anchor) -> bool:
        return not self._removed.isdisjoint(self._files_of_check[check.target])

    def _runnable_checks(self) -> list[Anchor]:
        """Return each check's latest form before its older ones, and tools before scripts."""
        checks = [each for each in self._newest("check") if not self._names_removed_file(each)]
        latest = {commands.without_filters(each.target): each for each in reversed(checks)}

        def rank(check: Anchor) -> tuple[bool, bool]:
            is_older_form = latest[commands.without_filters(check.target)] is not check
            return is_older_form, check.target in self._script_checks

        return sorted(checks, key=rank)

    def _checks_of_removed_files(self) -> list[Anchor]:
        """Return those that ran a tool, and the newest few scripts that are named like tests."""
        tools = []
        scripts = []
        for check in self._newest("check"):
            if not self._names_removed_file(check):
                continue
            marked = replace(check, detail=f"{check.detail}; {REMOVED}")
            if check.target not in self._script_checks:
                tools.append(marked)
            elif _TEST_BY_NAME.search(check.target):
                scripts.append(marked)
        return tools + scripts[:_MOST_REMOVED_SCRIPTS]

    def _follow_action(self, action: Action, arguments: dict[str, Any], result: Message) -> None:
        status, reason = outcome_of(action, result)
        if _may_not_have_run(status, reason, result):
            return
        is_done = status == "done"
        words = action.target.split(maxsplit=1)
        verb = words[0] if words else ""
        if verb in ("edit", "insert") and action.kind in ("command", "action") and self._open_file:
            # SWE-agent edits the file that it opened last.
            if is_done:
                self._write(self._open_file, None)
        elif verb == "create" and action.kind == "command" and is_done:
            self._write(posixpath.normpath(action.target.split()[-1]), "")
        elif action.kind == "command" and status in ("done", "failed", "unconfirmed"):
            self._follow_command(action, result, status)
        elif action.kind == "code" and status in ("done", "unconfirmed"):
            self._follow_code(action.target, "")
        elif action.kind == "write" and is_done:
            content = arguments.get("content") or arguments.get("file_text")
            path = posixpath.normpath(action.target)
            self._write(path, content if isinstance(content, str) else None)
        elif action.kind == "read" and is_done:
            self._add("read", posixpath.normpath(action.target), _lines_read(arguments))

    def _follow_command(self, action: Action, result: Message, status: Status) -> None:
        statements = statements_in(action.target, action.folder)
        programs = [program for statement in statements for program in statement.programs]
        # Words from programs that print nothing when they work are a complaint.
        if status == "unconfirmed" and all(program.is_silent for program in programs):
            return
        has_failed = status == "failed"
        endings = endings_of(statements, result, has_failed)
        # Only a lone statement is known to be the one that failed.
        statement_failed = has_failed and len(statements) == 1
        for statement, ending in zip(statements, endings, strict=True):
            for program in statement.programs:
                if not (statement_failed and commands.fails_without_effect(program)):
                    self._follow_program(program, statement, text_of(result))
            self._follow_check(statement, ending)
            if statement.programs and not statement_failed:
                for file, detail in commands.locations_read_by(statement.programs):
                    self._add("read", statement.path(file), detail)

    def _follow_program(self, program: Program, statement: Statement, output: str) -> None:
        printed = statement.heredoc or " ".join(program.arguments)
        for file in program.outputs:
            self._write(statement.path(file), printed)
        for file in commands.files_edited_by(program):
            content = statement.heredoc if program.name in ("touch", "tee") else None
            self._write(statement.path(file), content)

        paths = [statement.path(word) for word in commands.operands(program)]
        if program.name in ("rm", "git rm"):
            for path in paths:
                self._remove(path)
        elif program.name in ("mv", "git mv", "cp") and len(paths) > 1:
            self._follow_move_or_copy(program, paths)
        elif commands.reverts_operands(program):
            self._revert(paths)
        elif commands.reverts_everything(program):
            self._revert(["."])
        elif program.name == "git commit":
            self._commit()
        elif commands.applies_patch(program):
            self._follow_patch(statement)
        elif commands.diffs_working_tree(program):
            self._follow_diff(output)
        self._follow_code(commands.code_of(program, statement.heredoc), statement.folder)

    def _follow_diff(self, output: str) -> None:
        """It shows edits made in ways that no rule here follows. A diff of commits does not."""
        for file in commands.files_in_diff(self._within_allowance(output)):
            if self._paths["changed"].oldest_spelling(file) is None:
                self._write(file, None)

    def _within_allowance(self, text: str) -> str:
        """Return a script, patch or diff, or nothing once such texts have been read too often.

        One text can be run or shown any number of times, which would take quadratic time.
        """
        self._readings[text] += 1
        if self._readings[text] == 1:
            return text
        self._rereading_left -= len(text)
        return text if self._rereading_left >= 0 else ""

    def _follow_move_or_copy(self, program: Program, paths: list[str]) -> None:
        *sources, destination = paths
        is_folder = len(sources) > 1 or program.arguments[-1].endswith(("/", "."))
        for source in sources:
            target = destination
            if is_folder:
                target = posixpath.join(destination, posixpath.basename(source))
            self._write(posixpath.normpath(target), self._contents.get(source, ""))
            if program.name != "cp":
                self._remove(source)

    def _follow_patch(self, statement: Statement) -> None:
        """The patch is in a here-document, or in a file that the agent wrote earlier."""
        named = [self._contents.get(statement.path(word), "") for word in statement.text.split()]
        patch = "\n".join(self._within_allowance(text) for text in (statement.heredoc, *named))
        for file in commands.files_patched_by(patch):
            self._write(statement.path(file), None)

    def _follow_check(self, statement: Statement, ending: Ending) -> None:
        """Record a statement that runs a known tool, or a script that edits nothing, as a check."""
        if not statement.programs:
            return
        runs_tool = any(commands.is_checker(program) for program in statement.programs)
        script = commands.script_of(statement.programs[0], statement.text) or ""
        script_is_check = False
        if script:
            code = self._contents.get(statement.path(script), "")
            written = self._follow_code(code, statement.folder)
            script_is_check = not any(is_repository_file(file) for file in written)
        if statement.heredoc or not (runs_tool or script_is_check):
            return

        # As `API_TOKEN=$API_TOKEN`, a masked variable leaves the check fit to run.
        command = _MASKED_VARIABLE.sub(r"\1=$\1", self._mask(statement.context + statement.text))
        command = self._add("check", command, ending.text, ending.exit_code)
        # A test's id, such as `test_a.py::test_b`, names a file too.
        files = [word.partition("::")[0] for word in statement.text.split()]
        self._files_of_check[command] = [statement.path(file) for file in files]
        if not runs_tool and not _TEST_RUNNER.search(script):
            self._script_checks.add(command)

    def _follow_code(self, code: str, folder: str) -> list[str]:
        """Record the files that a script writes as changed, and return them."""
        written = []
        for file in commands.files_written_by(self._within_allowance(code)):
            path = posixpath.normpath(posixpath.join(folder, file))
            # A bare name that nobody has looked at is the script's own scratch file.
            if "/" in path or path in self._found["read"]:
                written.append(path)
        for path in written:
            self._write(path, None)
        return written

    def _write(self, path: str, content: str | None) -> None:
        """Record a changed file. `content` is None unless it was written whole."""
        self._removed.discard(path)
        if content is not None:
            self._contents[path] = content
            if path not in self._found["read"] and path not in self._found["changed"]:
                self._created.add(path)
        self._add("changed", path)

    def _revert(self, patterns: Sequence[str]) -> None:
        """Forget the changes that git undid. It leaves new files alone, and what was committed."""
        for pattern in patterns:
            for file in self._revertible.covered_by(pattern):
                self._forget("changed", file)

    def _commit(self) -> None:
        for file in self._uncommitted:
            self._committed.add(file)
            self._revertible.discard(file)
        self._uncommitted = set()

    def _remove(self, pattern: str) -> None:
        """Forget the changes to removed files, and record the deletion of one that was there."""
        covered = self._paths["changed"].covered_by(pattern)
        for path in covered:
            self._forget("changed", path)
        # A file that nothing has shown counts only in a folder, since a bare name is mostly some
        # program's litter.
        was_seen = pattern in self._found["read"]
        is_glob = "*" in pattern or "?" in pattern
        is_in_folder = "/" in pattern and not covered and not is_glob
        was_there = pattern not in self._created and pattern not in self._removed
        if (was_seen or is_in_folder) and was_there:
            self._add("changed", pattern, "deleted")
        self._removed.update([pattern, *covered])

    def _add(self, kind: Kind, target: str, detail: str = "", exit_code: int | None = None) -> str:
        """Record an anchor as the newest of its kind, and return the target that it is under."""
        found = self._found[kind]
        target = valid_unicode(self._mask(target))
        detail = self._mask(detail)
        if kind != "check" and target not in found:
            # Of two spellings of one path, the shorter is kept.
            other_spelling = self._paths[kind].oldest_spelling(target) or target
            self._forget(kind, other_spelling)
            target = min(other_spelling, target, key=len)
        if kind != "check" and detail != "deleted":
            self._open_file = target
        earlier = found.pop(target, None)
        if kind == "read" and earlier and not detail:
            detail = earlier.detail
        found[target] = Anchor(
            kind=kind, target=target, detail=detail, exit_code=exit_code, position=self._position
        )
        if kind != "check":
            self._paths[kind].add(target)
        if kind == "changed" and target not in self._committed:
            self._uncommitted.add(target)
            if target not in self._created:
                self._revertible.add(target)
        return target

    def _forget(self, kind: Kind, path: str) -> None:
        self._found[kind].pop(path, None)
        self._paths[kind].discard(path)
        if kind == "changed":
            self._uncommitted.discard(path)
            self._revertible.discard(path)


def _may_not_have_run(status: Status, reason: str, result: Message) -> bool:
    """Recognise a call that a harness turned down, so that none of its statements counts."""
    if status == "unconfirmed":
        return hints_at_setback(text_of(result))
    return status == "failed" and exit_code_of(result) is None and is_refusal(reason)


def _lines_read(arguments: dict[str, Any]) -> str:
    """Return the lines that a reading tool was asked for, such as `10-40`, or nothing."""
    span = arguments.get("view_range")
    if isinstance(span, list) and [type(each) for each in span] == [int, int]:
        first, last = span
        return f"{first}-{last}" if last > 0 else f"{first}-end"
    first = arguments.get("offset")
    count = arguments.get("limit")
    if type(first) is int and type(count) is int:
        return f"{first}-{first + count - 1}"
    return ""
