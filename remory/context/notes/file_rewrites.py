"""Changes to files whose new text the history does not show: by commands, linters or the user."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from remory.context.notes.file_paths import LatestChanges
from remory.context.notes.step import Step
from remory.history.messages import Message, text_of
from remory.ledger.actions import words_of
from remory.ledger.effects import with_folders
from remory.ledger.shell import Program, programs_in

_ANY_FILE = "."
_APPLIES_A_PATCH = ("patch", "git apply", "git am")
_REWRITERS = {
    *("git checkout", "git switch", "git restore", "git reset", "git stash", "git pull"),
    *("git merge", "git rebase", "git revert", "git cherry-pick", "git clean", "cargo fmt"),
    *("black", "isort", "rustfmt", *_APPLIES_A_PATCH),
}
_REWRITING_WORDS = {"--fix", "--write", "--in-place", "format", "fmt", "-pi"}
_HARMLESS_WORDS = {"--check", "--dry-run", "--diff", "--help", "--cached", "list", "show"}
_CHANGES_ITS_OPERANDS = {"rm", "git rm", "truncate", "unlink"}
_MOVERS = ("mv", "git mv")
_COPIERS = ("cp", "rsync")
_NEW_BRANCH_OPTIONS = {"-b", "-B", "-c", "-C"}
_MOVING_VERBS = {"move", "rename", "copy", "delete", "remove"}
_LONGEST_PATH = 4096
# `release/2.x` is a branch.
_FILE_NAME = re.compile(r"(?!.*\d\.x\Z)\S*[^\s.]\.[A-Za-z]\w*")
_CLAUDE_CODES_NOTICE = re.compile(
    r"Note: ([^\n]{1,400}?) was modified, either by the user or by a linter"
)


def unseen_changes(history: Sequence[Message], steps: Sequence[Step]) -> LatestChanges:
    changes = LatestChanges()
    for step in steps:
        for path in _paths_touched(step):
            changes.add(path, step.position)
    for at, message in enumerate(history):
        if message["role"] != "assistant":
            for path in _CLAUDE_CODES_NOTICE.findall(text_of(message)):
                changes.add(path, at)
    return changes


def _paths_touched(step: Step) -> Iterator[str]:
    if step.action.kind == "command":
        for program, folder in with_folders(programs_in(step.action.target), step.action.folder):
            for path in _paths_rewritten(_inner_program(program)):
                yield path if path == _ANY_FILE else posixpath.join(folder, path)
    elif step.has_ended_well and not step.only_reads:
        words = words_of(step.exchange.call.name)
        if "file" in words and _MOVING_VERBS.intersection(words):
            texts = (value for value in step.arguments.values() if isinstance(value, str))
            yield from (text for text in texts if 0 < len(text) <= _LONGEST_PATH)


def _inner_program(program: Program) -> Program:
    """Return `black` for `python -m black`, and `sed` for `find . -exec sed`."""
    words = program.arguments
    if program.name.startswith("python") and words[:1] == ["-m"] and len(words) > 1:
        return Program(words[1], words[2:], [])
    if program.name == "find" and "-exec" in words:
        inner = programs_in(" ".join(words[words.index("-exec") + 1 :]))
        return inner[0] if inner else program
    return program


def _paths_rewritten(program: Program) -> list[str]:
    """Return the files, folders and globs that a program may change."""
    operands = [word for word in program.arguments if word and not word.startswith("-")]
    if program.name.startswith("git "):
        subcommand = program.name.removeprefix("git ")
        operands = operands[operands.index(subcommand) + 1 :] if subcommand in operands else []
    if program.edits_in_place:
        files = operands[max(1, program.arguments.count("-e")) :]
        # With `xargs`, `find` or a loop, the files' names are not in the command.
        are_named = files and not any(each.startswith(("$", "{")) for each in files)
        return files if are_named else [_ANY_FILE]
    if _is_harmless(program, operands):
        return []
    if program.name in _CHANGES_ITS_OPERANDS:
        return operands
    if program.name in _MOVERS:
        return operands[:-1] + _destinations(operands)
    if program.name in _COPIERS:
        return _destinations(operands)
    if program.name not in _REWRITERS and _REWRITING_WORDS.isdisjoint(program.arguments):
        return []
    ends_with_a_file = operands and _FILE_NAME.fullmatch(operands[-1][-_LONGEST_PATH:])
    return operands if ends_with_a_file and program.name not in _APPLIES_A_PATCH else [_ANY_FILE]


def _is_harmless(program: Program, operands: list[str]) -> bool:
    words = set(program.arguments)
    if program.name in ("git checkout", "git switch") and words & _NEW_BRANCH_OPTIONS:
        # A second operand is the commit at which the branch starts.
        return len(operands) == 1
    if program.name == "git restore" and "--staged" in words:
        return "--worktree" not in words
    if program.name == "git clean" and "-n" in words:
        return True
    return program.only_reads or bool(words & _HARMLESS_WORDS)


def _destinations(operands: list[str]) -> list[str]:
    """Return where a move or a copy puts its files. Its last operand may be a folder."""
    if not operands:
        return []
    *sources, last = operands
    if _FILE_NAME.fullmatch(last[-_LONGEST_PATH:]):
        return [last]
    return [posixpath.join(last, posixpath.basename(source)) for source in sources]
