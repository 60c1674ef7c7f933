"""Changes to files whose new text the history does not show: by commands, linters or the user."""

import posixpath
import re
from collections.abc import Iterator, Sequence
from itertools import pairwise

from remory.context.notes.file_paths import LatestChanges
from remory.context.notes.step import Step
from remory.history.messages import Message, text_of
from remory.ledger.actions import Action, words_of
from remory.ledger.effects import with_folders
from remory.ledger.shell import Program, programs_in

_ANY_FILE = "."
_APPLIES_A_PATCH = ("patch", "git apply", "git am")
_REWRITERS = {
    *("git checkout", "git switch", "git restore", "git reset", "git stash", "git pull"),
    *("git merge", "git rebase", "git revert", "git cherry-pick", "git clean", "cargo fmt"),
    *("black", "isort", "rustfmt", "pre-commit", *_APPLIES_A_PATCH),
}
_REWRITING_WORDS = {"--fix", "--write", "--in-place", "format", "fmt"}
# Most programs mean something else by these options.
_REWRITES_WITH_OPTION = {
    **dict.fromkeys(("gofmt", "gofumpt", "goimports", "shfmt", "prettier"), "w"),
    **dict.fromkeys(("clang-format", "autopep8", "autoflake", "yapf", "perl", "ruby"), "i"),
}
_SHORT_OPTIONS = re.compile(r"-([a-z0-9]{1,4})(?:\.\w*)?")
_CD_IN_A_SUBSHELL = re.compile(r"\(\s*+cd ")
_HARMLESS_WORDS = {"--check", "--dry-run", "--diff", "--help", "--cached", "list", "show"}
_CHANGES_ITS_OPERANDS = {"rm", "git rm", "truncate", "unlink"}
_MOVERS = ("mv", "git mv")
_COPIERS = ("cp", "rsync")
_NEW_BRANCH_OPTIONS = {"-b", "-B", "-c", "-C"}
_MOVING_VERBS = {"move", "rename", "copy", "delete", "remove"}
_SOURCE_WORDS = {"source", "src", "from"}
_LONGEST_PATH = 4096
_PLACEHOLDER = re.compile(r"\$[\w{}]*+\Z|\{\}")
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
        yield from _paths_of_command(step.action)
    elif step.has_ended_well and not step.only_reads:
        yield from _paths_moved(step)


def _paths_of_command(command: Action) -> Iterator[str]:
    # A subshell's `cd` ends with it, and the programs do not tell where that is.
    may_go_back = _CD_IN_A_SUBSHELL.search(command.target)
    for program, folder in with_folders(programs_in(command.target), command.folder):
        gits_folder = _value_of("-C", program) if program.name.startswith("git ") else ""
        for path in _paths_rewritten(_inner_program(program)):
            yield path if path == _ANY_FILE else posixpath.join(folder, gits_folder, path)
            if may_go_back:
                yield posixpath.join(command.folder, path)


def _paths_moved(step: Step) -> Iterator[str]:
    words = words_of(step.exchange.call.name)
    if "file" not in words or _MOVING_VERBS.isdisjoint(words):
        return
    for key, value in step.arguments.items():
        is_only_copied = "copy" in words and _SOURCE_WORDS.intersection(words_of(key))
        if isinstance(value, str) and 0 < len(value) <= _LONGEST_PATH and not is_only_copied:
            yield value


def _value_of(option: str, program: Program) -> str:
    return next((value for word, value in pairwise(program.arguments) if word == option), "")


def _short_options(program: Program) -> set[str]:
    """Return `f` and `d` for `-fd`, and `i` for `-i.bak`."""
    groups = filter(None, map(_SHORT_OPTIONS.fullmatch, program.arguments))
    return {letter for group in groups for letter in group[1]}


def _inner_program(program: Program) -> Program:
    """Return `black` for `python -m black`, and `sed` for `find . -exec sed`."""
    words = program.arguments
    subcommand = program.name.removeprefix("git ")
    if program.name.startswith("git ") and subcommand in words:
        # Git's own options, such as `-C`, mean something else after the subcommand.
        return Program(program.name, words[words.index(subcommand) + 1 :], [])
    if program.name.startswith("python") and words[:1] == ["-m"] and len(words) > 1:
        return Program(words[1], words[2:], [])
    if program.name == "npx" and words and not words[0].startswith("-"):
        return Program(words[0], words[1:], [])
    if program.name == "find" and "-delete" in words:
        return Program("rm", [_value_of("-name", program) or words[0]], [])
    if program.name == "find" and "-exec" in words:
        inner = programs_in(" ".join(words[words.index("-exec") + 1 :]))
        return inner[0] if inner else program
    return program


def _paths_rewritten(program: Program) -> list[str]:
    """Return the files, folders and globs that a program may change."""
    operands = [word for word in program.arguments if word and not word.startswith("-")]
    if program.edits_in_place:
        files = program.operands_after_scripts
        # With `xargs`, `find` or a loop, the files' names are not in the command.
        are_named = files and not any(_PLACEHOLDER.search(each) for each in files)
        return files if are_named else [_ANY_FILE]
    if _is_harmless(program, operands):
        return []
    if program.name in _CHANGES_ITS_OPERANDS:
        return operands
    if program.name in _MOVERS:
        return operands[:-1] + _destinations(operands)
    if program.name in _COPIERS:
        return _destinations(operands)
    if not _rewrites(program):
        return []
    ends_with_a_file = operands and _FILE_NAME.fullmatch(operands[-1][-_LONGEST_PATH:])
    return operands if ends_with_a_file and program.name not in _APPLIES_A_PATCH else [_ANY_FILE]


def _rewrites(program: Program) -> bool:
    if program.name in _REWRITES_WITH_OPTION:
        has_option = _REWRITES_WITH_OPTION[program.name] in _short_options(program)
        return has_option or not {"--write", "--in-place"}.isdisjoint(program.arguments)
    return program.name in _REWRITERS or not _REWRITING_WORDS.isdisjoint(program.arguments)


def _is_harmless(program: Program, operands: list[str]) -> bool:
    words = set(program.arguments)
    if program.name in ("git checkout", "git switch") and words & _NEW_BRANCH_OPTIONS:
        # A second operand is the commit at which the branch starts.
        return operands[1:] in ([], ["HEAD"])
    if program.name == "git restore" and "--staged" in words:
        return words.isdisjoint(("--worktree", "-W"))
    if program.name == "git clean" and "n" in _short_options(program):
        return True
    if program.name == "pre-commit":
        return "run" not in words
    return program.only_reads or bool(words & _HARMLESS_WORDS)


def _destinations(operands: list[str]) -> list[str]:
    """Return where a move or a copy puts its files. Its last operand may be a folder."""
    if not operands:
        return []
    *sources, last = operands
    if _FILE_NAME.fullmatch(last[-_LONGEST_PATH:]):
        return [last]
    return [posixpath.join(last, posixpath.basename(source)) for source in sources]
