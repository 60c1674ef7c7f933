"""Telling when later work has superseded a failure, although the same call never worked.

An agent seldom repeats a command exactly. It changes a pipe, a flag or a script's body, so calls
are compared by their steps: the programs that matter, each with what it was run on.
"""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from remory.ledger.actions import Action
from remory.ledger.effects import changed_files, is_once_only
from remory.ledger.shell import Program, Statement, statements_in

_MOST_WAITING = 50
"""How many failures wait for one step. Older ones stay open, which keeps the work linear."""
_PREPARATIONS = {"export", "source", ".", "set", "mkdir", "chmod", "git add", "conda", "cd"}
# Flags that make a program do less, so that its success says little of a run without them.
_NARROWING = re.compile(
    r"--(?:help|version|dry-run|collect-only|co|list|lf|last-failed|failed|no-run|exit-zero)"
    r"|--(?:filter|only|exclude|ignore|deselect|skip|grep|test)[\w-]*(?:=.*)?|-[hn]",
    re.DOTALL,
)
_TEST_RUNNER = re.compile(r"pytest|jest|vitest|rspec|(?:\w+ )*test|runtests\.py")


class _Step(NamedTuple):
    words: tuple[str, ...]
    folder: str
    host: str = ""


class Mending:
    """Follows failures and successes in order, and tells which failures a success has mended."""

    def __init__(self) -> None:
        self._steps_left: dict[Action, set[_Step]] = {}
        self._waiting: dict[tuple[str, ...], list[tuple[Action, _Step]]] = defaultdict(list)

    def add_failure(self, action: Action) -> None:
        steps = set(_steps_of(action))
        self._steps_left[action] = steps
        for step in steps:
            for words in _at_least_as_broad(step.words):
                self._waiting[words].append((action, step))
                del self._waiting[words][:-_MOST_WAITING]

    def mended_by(self, action: Action, effects: Iterable[Action]) -> Iterator[Action]:
        """Yield the failures whose every step has now worked, given an action that worked."""
        if not self._steps_left:
            return
        writes = [_write_step(each.target) for each in effects if each.kind == "write"]
        for passed in (*_passed_steps(action), *writes):
            for failure, step in self._waiting.get(passed.words, ()):
                steps_left = self._steps_left.get(failure, set())
                if step in steps_left and _is_same_place(step, passed):
                    steps_left.remove(step)
                    if not steps_left:
                        del self._steps_left[failure]
                        yield failure


def _steps_of(action: Action) -> list[_Step]:
    if action.kind == "write":
        return [_write_step(action.target)]
    if action.kind != "command":
        return []
    statements = statements_in(action.target, action.folder)
    # Writing a script and showing a file count only in a command that does nothing else.
    return _runs(statements) or _writes(statements) or _reads(statements)


def _passed_steps(action: Action) -> list[_Step]:
    """Return the steps that a success vouches for. Before a `;`, anything may have failed."""
    if action.kind != "command":
        return []
    statements = statements_in(action.target, action.folder)
    start = len(statements) - 1
    while start > 0 and statements[start - 1].ending == "&&":
        start -= 1
    if start > 0 and statements[start - 1].ending == "||":
        return []
    passed = statements[start:]
    return _runs(passed) + _reads(passed) + _bare_pushes(passed)


def _bare_pushes(statements: list[Statement]) -> list[_Step]:
    """A push that sets the upstream does what a bare `git push` had failed to do."""
    return [
        _Step(("git push",), statement.folder, program.host)
        for statement in statements
        for program in statement.programs
        if program.name == "git push" and {"-u", "--set-upstream"}.intersection(program.arguments)
    ]


def _runs(statements: list[Statement]) -> list[_Step]:
    return [
        _Step(_words_of(program), statement.folder, program.host)
        for statement in statements
        for program in statement.programs
        if _does_work(program)
    ]


def _does_work(program: Program) -> bool:
    if is_once_only(program):
        return True
    only_changes_files = program.is_silent or program.name == "tee"
    return not (program.only_reads or only_changes_files or program.name in _PREPARATIONS)


def _writes(statements: list[Statement]) -> list[_Step]:
    return [
        _write_step(statement.path(file))
        for statement in statements
        for program in statement.programs
        for file in changed_files(program)
    ]


def _reads(statements: list[Statement]) -> list[_Step]:
    return [
        _Step(_words_of(statement.programs[0]), statement.folder)
        for statement in statements
        if statement.programs and statement.programs[0].name not in ("cd", "echo")
    ]


def _write_step(path: str) -> _Step:
    folder, name = posixpath.split(posixpath.normpath(path))
    return _Step(("", name), folder)


def _words_of(program: Program) -> tuple[str, ...]:
    """Return a program's name and the arguments that say what it works on."""
    name = re.sub(r"^python[\d.]*$", "python", program.name)
    if name == "git commit" and is_once_only(program):
        return (name,)  # A refused commit is mostly tried again under another message.
    if is_once_only(program) and name != "git push":
        return (name, *program.arguments)
    operands = [
        word.removeprefix("./")
        for word in program.arguments
        if _NARROWING.fullmatch(word) or not word.startswith("-")
    ]
    if name == "python" and program.arguments[:1] == ["-m"] and operands:
        return tuple(operands)
    return (name, *operands[name.count(" ") :])


def _at_least_as_broad(words: tuple[str, ...]) -> set[tuple[str, ...]]:
    """Return the runs whose success covers this one: a test's whole file, or the whole suite."""
    if not _TEST_RUNNER.fullmatch(words[0]):
        return {words}
    return {words, tuple(word.partition("::")[0] for word in words), words[:1]}


def _is_same_place(failed: _Step, passed: _Step) -> bool:
    """A path may be spelled from two roots, and a shell may remember its folder."""
    if failed.host != passed.host:
        return False
    shorter, longer = sorted((failed.folder.rstrip("/"), passed.folder.rstrip("/")), key=len)
    if shorter == longer or (shorter and longer.endswith(f"/{shorter}")):
        return True
    is_write = not failed.words[0]
    # Unlike `cd /repo`, `cd api` leads away from where a command without it runs.
    return not is_write and not shorter and longer.startswith(("/", "~"))
