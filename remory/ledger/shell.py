"""Parsing a shell command into its statements, and into the programs that they run.

Unlike `shlex`, this accepts here-documents and unclosed quotes.
"""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise, takewhile
from typing import NamedTuple

from remory.ledger.wrappers import program_name, runs_its_input, without_wrappers

# An escaped character, or a string in either kind of quotes, which need not be closed.
_ESCAPED_OR_QUOTED = r"""\\.|'[^']*+'?|"(?:[^"\\]++|\\.)*+"?"""
_HEREDOC = re.compile(
    r"(?<!<)<<-? *(['\"]?)(\w+)\1"  # The marker, as in <<'EOF'.
    r"([^\n]*+)"  # The rest of that line, which is still part of the command.
    r"((?s:.*?))(?:\n[ \t]*+\2(?=\s|\Z)|\Z)"  # The body, up to the marker or the end.
)
# The tokens by which a command is split into programs. A token in no named group is a word.
_TOKEN = re.compile(
    r"(?P<comment>\#[^\n]*)"
    r"|(?P<redirect>\d?>&[\d-]|[\d&]?>>?|<+)"
    r"|(?P<separator>[;&|\n()`]+)"
    rf"""|(?:[^\s;&|()`<>'"\\]++|{_ESCAPED_OR_QUOTED})++""",
    re.DOTALL,
)
# The pieces by which a command is split into statements. They cover every character.
_PIECE = re.compile(
    r"(?P<comment>(?<!\S)\#[^\n]*)"
    r"|(?P<end>&&|\|\||;|\n)"
    r"""|(?<!<)<<-?[ ]*['"]?(?P<heredoc>\w+)['"]?"""
    r"|(?P<continued>[ ]*\\\n\s*)"
    rf"|{_ESCAPED_OR_QUOTED}|[\w/.-]++|[ ]++|.",
    re.DOTALL,
)
_QUOTED = re.compile(r"""(['"])(.*?)\1""", re.DOTALL)
_CHANGES_CONTEXT = re.compile(r"(?:cd|export|source|\.|conda activate) ")
# `-i` may follow other switches, as in `sed -Ei` or `perl -0777pi`.
_IN_PLACE_OPTION = re.compile(r"-[Ealnprsuwz\d]*+i|--in-place")
_LONGEST_CONTEXT = 1000
_MOST_NESTED_SCRIPTS = 4
_LONGEST_SHELL_CALL = 200

_SEARCHERS = {"grep", "egrep", "fgrep", "zgrep", "rg", "ag", "ack", "pgrep", "git grep"}
_COMPARERS = {"diff", "cmp", "git diff"}
_READERS = {
    *_SEARCHERS,
    *_COMPARERS,
    *("cat", "zcat", "head", "tail", "nl", "less", "more", "sed", "awk", "cut", "sort", "uniq"),
    *("wc", "jq", "tr", "ls", "find", "cd", "pwd", "echo", "printf", "true", "done", "fi", "for"),
    *("curl", "journalctl", "dmesg", "which", "type", "file", "stat", "date", "sleep"),
    *("docker compose logs", "docker-compose logs", "docker logs", "kubectl logs"),
    *("git log", "git show", "git blame", "git status", "gh issue", "gh run"),
    # SWE-agent's own commands.
    *("open", "goto", "scroll_up", "scroll_down", "search_file", "search_dir", "find_file", "edit"),
}
_SILENT = {"cd", "rm", "mv", "cp", "touch", "mkdir", "chmod", "ln", "export", "git add"}
_HAS_SUBCOMMANDS = {
    "git",
    "gh",
    "docker",
    "docker-compose",
    "kubectl",
    "helm",
    "terraform",
    "npm",
    "cargo",
    "twine",
}
_OPTIONS_WITH_VALUES = ("-C", "-c", "-n", "--namespace", "--context", "--git-dir", "--work-tree")


class Program(NamedTuple):
    """One program that a command runs."""

    name: str
    """The name with its subcommand, as in `git push`."""
    arguments: list[str]
    outputs: list[str]
    """The files that its output is redirected to."""
    ending: str = ""
    """What joins it to the next program: `&&`, `||`, `|`, `&` or `;`."""
    host: str = ""
    """The machine or container that it runs in, if that is not the shell's own."""

    @property
    def only_reads(self) -> bool:
        """Whether it shows existing text, so that an error in its output may be a quotation."""
        return self.name in _READERS

    @property
    def edits_in_place(self) -> bool:
        if self.name == "perl":
            # What follows a script's name is for the script.
            options = takewhile(lambda word: not word.endswith(".pl"), self.arguments)
            return any(map(_IN_PLACE_OPTION.match, options))
        return self.name == "sed" and any(map(_IN_PLACE_OPTION.match, self.arguments))

    @property
    def operands_after_scripts(self) -> list[str]:
        """The files of a `sed` or `perl`, whose first operands are its scripts of edits."""
        operands = [word for word in self.arguments if word and not word.startswith("-")]
        num_scripts = max(1, self.arguments.count("-e"))
        return operands[num_scripts:]

    @property
    def is_silent(self) -> bool:
        """Whether it prints nothing when it works."""
        prints_to_file = self.only_reads and self.name != "curl" and bool(self.outputs)
        return self.name in _SILENT or self.edits_in_place or prints_to_file

    @property
    def searches(self) -> bool:
        return self.name in _SEARCHERS

    @property
    def compares(self) -> bool:
        return self.name in _COMPARERS


class Statement(NamedTuple):
    """One pipeline of a command, with what is needed to run it alone."""

    text: str
    """The pipeline, without its here-document."""
    context: str
    """What must run first for it to mean the same, as in `cd tests && `."""
    folder: str
    programs: list[Program]
    heredoc: str
    ending: str
    """`&&`, `||`, `;` or a line break."""

    def path(self, file: str) -> str:
        """Return the path of a file that the statement names, with the statement's folder."""
        return posixpath.normpath(posixpath.join(self.folder, file))


def programs_in(command: str, depth: int = 0) -> list[Program]:
    """Return the programs that a command runs, in order, without those that only wrap another."""
    command = _without_heredocs(command).replace("\\\n", " ")
    programs: list[Program] = []
    for words, outputs, ending in _simple_commands(command):
        wrapped = without_wrappers(words)
        found = [_program(wrapped.words)] if wrapped.words else []
        if wrapped.script and depth < _MOST_NESTED_SCRIPTS:
            found = programs_in(wrapped.script, depth + 1)
        programs += [each._replace(host=each.host or wrapped.host) for each in found]
        if found:
            programs[-1].outputs.extend(_files(outputs))
        # After a closing bracket, a separator follows no words of its own.
        if programs and (found or (ending and not programs[-1].ending)):
            programs[-1] = programs[-1]._replace(ending=ending)
    return programs


def statements_in(command: str, folder: str = "") -> list[Statement]:
    """Split a command that starts in `folder` at each `&&`, `||`, `;` and line break."""
    statements = []
    context = f"cd {folder} && " if folder else ""
    for raw in _split_statements(command):
        programs = programs_in(raw.text)
        statements.append(Statement(raw.text, context, folder, programs, raw.heredoc, raw.ending))
        if _CHANGES_CONTEXT.match(raw.text) and len(context) < _LONGEST_CONTEXT:
            context += f"{raw.text} && "
            if programs and programs[0].name == "cd" and programs[0].arguments:
                folder = posixpath.join(folder, programs[0].arguments[0])
    return statements


def _without_heredocs(command: str, depth: int = 0) -> str:
    """Drop each here-document's body, unless a shell runs it."""

    def replacement(heredoc: re.Match[str]) -> str:
        before = command[max(0, heredoc.start() - _LONGEST_SHELL_CALL) : heredoc.start()]
        *_, (words, _, _) = _simple_commands(before.rpartition("\n")[2])
        if runs_its_input(words) and depth < _MOST_NESTED_SCRIPTS:
            return heredoc[3] + _without_heredocs(heredoc[4], depth + 1)
        return heredoc[3]

    return _HEREDOC.sub(replacement, command)


def _simple_commands(command: str) -> Iterator[tuple[list[str], list[str], str]]:
    """Yield each program's words, the files that its output goes to, and its `ending`."""
    words: list[str] = []
    outputs: list[str] = []
    redirect = ""
    for token in _TOKEN.finditer(command):
        if token["separator"]:
            yield words, outputs, _ending(token[0])
            words = []
            outputs = []
            redirect = ""
        elif token["redirect"]:
            # No file's name follows a redirect such as 2>&1.
            redirect = "" if ">&" in token[0] else token[0]
        elif not token["comment"]:
            word = _QUOTED.sub(r"\2", token[0])
            if not redirect:
                words.append(word)
            elif not redirect.startswith("<"):
                outputs.append(word)
            redirect = ""
    yield words, outputs, ""


def _ending(separator: str) -> str:
    signs = ("&&", "||", "|", "&", ";")
    return next((sign for sign in signs if sign in separator.replace("\n", ";")), "")


def _program(words: list[str]) -> Program:
    name = program_name(words[0])
    if name in _HAS_SUBCOMMANDS:
        operands = (
            word
            for before, word in pairwise(words)
            if not word.startswith("-") and before not in _OPTIONS_WITH_VALUES
        )
        name += " " + next(operands, "")
        if name in ("docker compose", "npm run"):
            name += " " + next(operands, "")
    return Program(name, words[1:], [])


def _files(outputs: list[str]) -> list[str]:
    return [file for file in outputs if not file.startswith("/dev/")]


@dataclass
class _RawStatement:
    text: str
    ending: str
    heredoc: str = ""


def _split_statements(command: str) -> Iterator[_RawStatement]:
    command += "\n"
    at = 0
    text = ""
    on_this_line: list[_RawStatement] = []
    markers: list[tuple[int, str]] = []  # Each with the index of its statement on this line.
    while piece := _PIECE.match(command, at):
        at = piece.end()
        if piece["heredoc"]:
            markers.append((len(on_this_line), piece["heredoc"]))
        if piece["end"]:
            if text.strip():
                on_this_line.append(_RawStatement(text.strip(), piece["end"]))
            text = ""
        elif piece["continued"]:
            text += " "
        elif not piece["comment"]:
            text += piece[0]

        if piece["end"] == "\n":
            # A here-document begins on the next line, whatever follows its marker on this one.
            for index, marker in markers:
                on_this_line[index].heredoc, at = _read_heredoc(command, at, marker)
            yield from on_this_line
            on_this_line = []
            markers = []
    yield from on_this_line


def _read_heredoc(command: str, start: int, marker: str) -> tuple[str, int]:
    """Return a here-document's body, and the position after its closing marker, if it has one."""
    closing = re.compile(rf"^[ \t]*{marker}[ \t]*$", re.MULTILINE).search(command, start)
    if closing is None:
        return command[start:], len(command)
    return command[start : closing.start()], closing.end()
