"""What a shell command runs, statement by statement. Unlike `shlex`, this takes heredocs and unclosed quotes."""

import posixpath
import re
from collections.abc import Iterator
from itertools import dropwhile, pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

_HEREDOC = re.compile(r"(?<!<)<<-? *(['\"]?)(\w+)\1([^\n]*+)(?s:.*?)(?:\n[ \t]*\2(?=\s|\Z)|\Z)")
_TOKEN = re.compile(
    r"""(?P<comment>\#[^\n]*)|(?P<redirect>\d?>&[\d-]|[\d&]?>>?|<+)|(?P<separator>[;&|\n()]+)"""
    r"""|(?:[^\s;&|()<>'"\\]++|\\.|'[^']*+'?|"(?:[^"\\]++|\\.)*+"?)++""",
    re.DOTALL,
)
_QUOTED = re.compile(r"""(['"])(.*?)\1""", re.DOTALL)
_WRAPPER = re.compile(r"\w+=.*|sudo|env|time|timeout|nohup|xargs|do|then|else|if|[!{]|-.*|\d+[sm]?", re.DOTALL)
_SEARCHERS = {"grep", "egrep", "fgrep", "zgrep", "rg", "ag", "ack", "pgrep", "git grep"}
_COMPARERS = {"diff", "cmp", "git diff"}
_READERS = {
    *_SEARCHERS,
    *_COMPARERS,
    *("cat", "zcat", "head", "tail", "nl", "less", "more", "sed", "awk", "cut", "sort", "uniq", "wc", "jq", "tr"),
    *("ls", "find", "cd", "pwd", "echo", "printf", "true", "done", "fi", "for", "curl", "journalctl", "dmesg"),
    *("which", "type", "file", "stat", "date", "sleep", "docker compose logs", "docker-compose logs"),
    *("git log", "git show", "git blame", "git status", "docker logs", "kubectl logs", "gh issue", "gh run"),
    *("open", "goto", "scroll_up", "scroll_down", "search_file", "search_dir", "find_file", "edit"),  # SWE-agent's
}
_HAS_SUBCOMMANDS = {"git", "gh", "docker", "docker-compose", "kubectl", "helm", "terraform", "npm", "cargo", "twine"}


class Program(NamedTuple):
    name: str
    """With its subcommand, as in `git push`."""
    arguments: list[str]
    outputs: list[str]
    """Files that its output is redirected to."""

    @property
    def only_reads(self) -> bool:
        return self.name in _READERS

    @property
    def searches(self) -> bool:
        return self.name in _SEARCHERS

    @property
    def compares(self) -> bool:
        return self.name in _COMPARERS


def programs_in(command: str) -> list[Program]:
    programs: list[Program] = []
    words: list[str] = []
    outputs: list[str] = []
    redirect = ""
    for token in _TOKEN.finditer(_HEREDOC.sub(r"\3", command).replace("\\\n", " ")):
        if token["separator"]:
            programs += _program(words, outputs)
            words, outputs, redirect = [], [], ""
        elif token["redirect"]:
            redirect = "" if ">&" in token[0] else token[0]
        elif not token["comment"]:
            if not redirect.startswith("<"):
                (outputs if redirect else words).append(_QUOTED.sub(r"\2", token[0]))
            redirect = ""
    return programs + _program(words, outputs)


def _program(words: list[str], outputs: list[str]) -> list[Program]:
    if not (words := list(dropwhile(_WRAPPER.fullmatch, words))):
        return []
    name, arguments = PurePosixPath(words[0]).name, words[1:]
    if name == "ssh" and len(arguments) > 1 and arguments[0][:1] != "-":
        name, *arguments = words = " ".join(arguments[1:]).split() or [name]
    if name in _HAS_SUBCOMMANDS:
        plain = (word for before, word in pairwise(words) if word[:1] != "-" and before not in ("-C", "-c", "-n"))
        name = f"{name} {next(plain, '')}"
        name += f" {next(plain, '')}" if name in ("docker compose", "npm run") else ""
    return [Program(name, arguments, [file for file in outputs if not file.startswith("/dev/")])]


_LONGEST_CONTEXT = 1000
_PART = re.compile(
    r"""(?P<comment>(?<!\S)\#[^\n]*)|(?P<end>&&|\|\||;|\n)|(?<!<)<<-?[ ]*['"]?(?P<heredoc>\w+)['"]?"""
    r"""|(?P<continued>[ ]*\\\n\s*)|\\.|'[^']*+'?|"(?:[^"\\]++|\\.)*+"?|[\w/.-]++|[ ]++|.""",
    re.DOTALL,
)
_SETS_THE_SCENE = re.compile(r"(?:cd|export|source|\.|conda activate) ")


class Statement(NamedTuple):
    text: str
    """A pipeline, without its here-document."""
    context: str
    """What must run first for it to mean the same, as in `cd tests && `."""
    folder: str
    programs: list[Program]
    heredoc: str
    ending: str
    """`&&`, `||`, `;` or a line break."""

    def path(self, file: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, file))


def statements_in(command: str, folder: str = "") -> list[Statement]:
    statements, context = [], f"cd {folder} && " if folder else ""
    for text, heredoc, ending in _split(command):
        programs = programs_in(text)
        statements.append(Statement(text, context, folder, programs, heredoc, ending))
        if _SETS_THE_SCENE.match(text) and len(context) < _LONGEST_CONTEXT:
            context += f"{text} && "
            if programs and programs[0].name == "cd" and programs[0].arguments:
                folder = posixpath.join(folder, programs[0].arguments[0])
    return statements


def _split(command: str) -> Iterator[list[str]]:
    at, text = 0, ""
    line: list[list[str]] = []
    awaited: list[tuple[int, str]] = []
    command += "\n"
    while part := _PART.match(command, at):
        at = part.end()
        if part["heredoc"]:
            awaited.append((len(line), part["heredoc"]))
        if not part["end"]:
            text += " " if part["continued"] else "" if part["comment"] else part[0]
            continue
        if text.strip():
            line.append([text.strip(), "", part["end"]])
        text = ""
        if part["end"] == "\n":
            # A here-document begins on the next line, whatever else follows its marker on this one.
            for index, marker in awaited:
                closing = re.compile(rf"^[ \t]*{marker}[ \t]*$|\Z", re.MULTILINE).search(command, at)
                line[index][1], at = (
                    command[at : closing.start() if closing else None],
                    closing.end() if closing else at,
                )
            yield from line
            line, awaited = [], []
    yield from line
