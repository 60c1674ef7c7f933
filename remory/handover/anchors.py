"""CoReMem's anchors, read from a history without a model: files changed, checks run, and locations read."""

import posixpath
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from typing import Literal

from remory.handover import commands
from remory.history.exchanges import Exchange, all_exchanges
from remory.history.messages import Message, flags_from_text, parse_arguments, text_of, valid_unicode
from remory.ledger.actions import Action, actions_of
from remory.ledger.outcomes import fields_of, outcome_of, split_exit_code
from remory.ledger.shell import Program, Statement, statements_in

ANCHORS_VERSION = 4
"""Raise it when the same messages come to give other anchors."""
REMOVED = "its file is gone"
_MOST_REMOVED_SCRIPTS = 3
_NOT_THE_REPOSITORYS = re.compile(r"^/(?:tmp|dev|var/tmp)/|[$`{]|^\.\.?$|\.(?:bak|orig|rej|pyc|log|tmp)$|__pycache__")
_TEST_BY_NAME = re.compile("test|repro|check|verif", re.IGNORECASE)
_DIFFED = re.compile(r"^diff --git a/\S+ b/(\S+)", re.MULTILINE)
_REVISION = re.compile(r"(?!HEAD$)[^./]*|.*\.\..*|origin/.*|v?[\d.]+")
_SECRET = re.compile(r"""\b(\w*(?:KEY|TOKEN|SECRET|PASSW(?:OR)?D)\w*)=(?:'[^']*'|"[^"]*"|\S+)""")

Kind = Literal["changed", "check", "read"]


@dataclass(frozen=True, kw_only=True)
class Anchor:
    kind: Kind
    target: str
    """A path, or a command."""
    detail: str = ""
    """`deleted`; how a check last ended; or the lines or symbol that were read."""
    exit_code: int | None = None
    position: int
    """Of the call that it comes from."""
    session: str = ""


def anchors_in(history: Sequence[Message]) -> list[Anchor]:
    """Files changed, then checks, then locations read, each newest first."""
    trail = _Trail()
    for exchange in all_exchanges(history):
        # A harness's demonstration shows calls that were never made.
        if exchange.result is not None and history[exchange.call_at].get("origin") != "harness":
            trail.follow(exchange, exchange.result)
    return trail.anchors()


def exit_code_of(result: Message) -> int | None:
    result, text = flags_from_text(result), text_of(result).strip()
    stated = result.get("exit_code")
    return stated if type(stated) is int else split_exit_code(text, fields_of(text))[0]


def same_path(one: str, other: str) -> bool:
    """Agents name a file both from the repository's root and from the file system's."""
    longer, shorter = (one, other) if len(one) > len(other) else (other, one)
    return one == other or (longer.endswith(f"/{shorter}") and longer[0] == "/" and "/" in shorter)


class _Trail:
    def __init__(self) -> None:
        self._found: dict[Kind, dict[str, Anchor]] = {"changed": {}, "check": {}, "read": {}}
        self._contents: dict[str, str] = {}
        """Of the files that the agent wrote whole, any of which it may go on to run or apply."""
        self._created: set[str] = set()
        """Written whole before anything showed that they were there."""
        self._committed: set[str] = set()
        self._gone: set[str] = set()
        self._files_of_check: dict[str, list[str]] = {}
        self._scripts: set[str] = set()
        """The checks that run a script and no known tool."""
        self._at, self._open_file = 0, ""

    def follow(self, exchange: Exchange, result: Message) -> None:
        self._at, arguments = exchange.call_at, parse_arguments(exchange.call.arguments) or {}
        for action in actions_of(exchange.call):
            status = outcome_of(action, result).status
            verb = next(iter(action.target.split(maxsplit=1)), "")
            if verb in ("edit", "insert") and action.kind in ("command", "action") and self._open_file:
                # SWE-agent edits the file that it opened last.
                if status == "done":
                    self._write(self._open_file, None)
            elif verb == "create" and action.kind == "command" and status == "done":
                self._write(posixpath.normpath(action.target.split()[-1]), "")
            elif action.kind == "command" and status in ("done", "failed"):
                self._follow_command(action, result, status == "failed")
            elif action.kind == "code" and status == "done":
                self._follow_code(action.target, "")
            elif action.kind == "write" and status == "done":
                content = arguments.get("content") or arguments.get("file_text")
                self._write(posixpath.normpath(action.target), content if isinstance(content, str) else None)
            elif action.kind == "read" and status == "done":
                self._add("read", posixpath.normpath(action.target), _lines_in(arguments))

    def anchors(self) -> list[Anchor]:
        changed, checks, read = (list(reversed(each.values())) for each in self._found.values())
        gone = [each for each in checks if self._gone.intersection(self._files_of_check[each.target])]
        kept = [each for each in checks if not self._gone.intersection(self._files_of_check[each.target])]
        newest = {_unfiltered(each.target): each for each in reversed(kept)}
        tools = [each for each in gone if each.target not in self._scripts]
        scripts = [each for each in gone if each.target in self._scripts and _TEST_BY_NAME.search(each.target)]
        return [
            *(each for each in changed if not _NOT_THE_REPOSITORYS.search(each.target)),
            *sorted(
                kept, key=lambda each: (newest[_unfiltered(each.target)] is not each, each.target in self._scripts)
            ),
            *(replace(each, detail=f"{each.detail}; {REMOVED}") for each in tools + scripts[:_MOST_REMOVED_SCRIPTS]),
            *(each for each in read if each.target not in self._gone and not _NOT_THE_REPOSITORYS.search(each.target)),
        ]

    def _follow_command(self, action: Action, result: Message, has_failed: bool) -> None:
        statements, code = statements_in(action.target, action.folder), exit_code_of(result)
        # From here on, `&&` joins all. An exit code is the last statement's, and 0 also vouches for those.
        joined_from = max((at + 1 for at, each in enumerate(statements[:-1]) if each.ending != "&&"), default=0)
        # When `ruff check && pytest` fails, pytest may never have run.
        follows_check = any(commands.is_checker(each) for one in statements[joined_from:-1] for each in one.programs)
        for at, statement in enumerate(statements):
            is_last = at == len(statements) - 1
            if (is_last and not follows_check) or (at >= joined_from and not has_failed):
                ending = _ending(code, has_failed), code
            else:
                ending = "the command around it failed" if has_failed else "ran", None
            is_refused = has_failed and len(statements) == 1
            for program in statement.programs:
                if not (is_refused and (program.name in ("sed", "mv", "cp", "patch") or " " in program.name)):
                    self._follow_program(program, statement, text_of(result))
            self._follow_check(statement, *ending)
            for file, detail in commands.locations_read_by(statement.programs) if statement.programs else ():
                if not is_refused:
                    self._add("read", statement.path(file), detail)

    def _follow_program(self, program: Program, statement: Statement, output: str) -> None:
        paths = [statement.path(word) for word in commands.operands(program)]
        for file in program.outputs:
            self._write(statement.path(file), statement.heredoc or " ".join(program.arguments))
        for file in commands.files_edited_by(program):
            self._write(statement.path(file), statement.heredoc if program.name in ("touch", "tee") else None)
        if program.name in ("rm", "git rm"):
            for path in paths:
                self._remove(path)
        elif program.name in ("mv", "git mv", "cp") and len(paths) > 1:
            for source in paths[:-1]:
                is_folder = len(paths) > 2 or program.arguments[-1].endswith(("/", "."))
                target = posixpath.join(paths[-1], posixpath.basename(source)) if is_folder else paths[-1]
                self._write(posixpath.normpath(target), self._contents.get(source, ""))
                if program.name != "cp":
                    self._remove(source)
        elif program.name in ("git checkout", "git restore") and not {"-b", "--staged"} & {*program.arguments}:
            self._revert(paths)
        elif program.name == "git reset" and program.arguments[1:] in (["--hard"], ["--hard", "HEAD"]):
            self._revert(["."])
        elif program.name == "git commit":
            self._committed.update(self._found["changed"])
        elif program.name in ("patch", "git apply", "apply_patch") and "--check" not in program.arguments:
            sources = (self._contents.get(statement.path(word), "") for word in statement.text.split())
            for file in commands.files_patched_by("\n".join([statement.heredoc, *sources])):
                self._write(statement.path(file), None)
        elif program.name == "git diff" and not any(map(_REVISION.fullmatch, commands.operands(program))):
            # It shows edits made in ways that no rule here follows. A diff of commits does not.
            for file in _DIFFED.findall(output):
                if not any(same_path(file, each) for each in self._found["changed"]):
                    self._write(file, None)
        self._follow_code(commands.code_of(program, statement.heredoc), statement.folder)

    def _follow_check(self, statement: Statement, ending: str, code: int | None) -> None:
        is_tool = any(map(commands.is_checker, statement.programs))
        script = commands.script_of(statement.programs[0], statement.text) if statement.programs else None
        edits = script and self._follow_code(self._contents.get(statement.path(script), ""), statement.folder)
        if statement.heredoc or not (is_tool or (script and not edits)):
            return
        command = _SECRET.sub(r"\1=$\1", statement.context + statement.text)
        command = self._add("check", command, ending, code)
        self._files_of_check[command] = [statement.path(word.partition("::")[0]) for word in statement.text.split()]
        if not is_tool and not re.search(r"(?:^|/)(?:doc)?test$", script or ""):
            self._scripts.add(command)

    def _follow_code(self, code: str, folder: str) -> bool:
        """Whether it edits the repository. A bare name that nobody has looked at is a script's own scratch file."""
        files = [posixpath.normpath(posixpath.join(folder, each)) for each in commands.files_written_by(code)]
        files = [each for each in files if "/" in each or each in self._found["read"]]
        for file in files:
            self._write(file, None)
        return any(not _NOT_THE_REPOSITORYS.search(file) for file in files)

    def _write(self, path: str, content: str | None) -> None:
        self._gone.discard(path)
        if content is not None:
            self._contents[path] = content
            if path not in self._found["read"] and path not in self._found["changed"]:
                self._created.add(path)
        self._add("changed", path)

    def _revert(self, patterns: Sequence[str]) -> None:
        """Git leaves new files alone, and what was committed."""
        for file in self._found["changed"].keys() - self._created - self._committed:
            if any(_covers(pattern, file) for pattern in patterns):
                del self._found["changed"][file]

    def _remove(self, pattern: str) -> None:
        changed = self._found["changed"]
        covered = [path for path in changed if _covers(pattern, path)]
        for path in covered:
            del changed[path]
        # One that nothing has shown counts only in a folder, since a bare name is mostly some program's litter.
        was_seen = pattern in self._found["read"]
        is_in_folder = "/" in pattern and not covered and not re.search(r"[*?]", pattern)
        if (was_seen or is_in_folder) and pattern not in self._created and pattern not in self._gone:
            self._add("changed", pattern, "deleted")
        self._gone.update([pattern, *covered])

    def _add(self, kind: Kind, target: str, detail: str = "", code: int | None = None) -> str:
        found, target = self._found[kind], valid_unicode(target)
        if kind != "check" and target not in found:
            twin = next((each for each in found if same_path(each, target)), target)
            found.pop(twin, None)
            target = min(twin, target, key=len)
        earlier = found.pop(target, None)
        self._open_file = self._open_file if kind == "check" or detail == "deleted" else target
        detail = detail or (earlier.detail if earlier and kind == "read" else "")
        found[target] = Anchor(kind=kind, target=target, detail=detail, exit_code=code, position=self._at)
        return target


def _ending(code: int | None, has_failed: bool) -> str:
    if code is None:
        return "failed" if has_failed else "no error"
    return "exit 0, but its output shows a failure" if has_failed and not code else f"exit {code}"


def _unfiltered(command: str) -> str:
    """Agents run one check many times, with another `tail` or `grep` after it."""
    return re.split(r" 2>| \| ", command, maxsplit=1)[0]


def _covers(pattern: str, path: str) -> bool:
    return pattern == "." or same_path(pattern, path) or path.startswith(f"{pattern}/") or fnmatchcase(path, pattern)


def _lines_in(arguments: dict[str, object]) -> str:
    span, start, count = arguments.get("view_range"), arguments.get("offset"), arguments.get("limit")
    if isinstance(span, list) and [type(each) for each in span] == [int, int]:
        return f"{span[0]}-{span[1] if span[1] > 0 else 'end'}"
    return f"{start}-{start + count - 1}" if type(start) is int and type(count) is int else ""
