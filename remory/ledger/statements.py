"""A shell command's statements as they were written, so that one of them can be run again on its own."""

import posixpath
import re
from collections.abc import Iterator
from typing import NamedTuple

from remory.ledger.shell import Program, programs_in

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
