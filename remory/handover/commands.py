"""What a program means for the next task: which files it changes or reads, and whether it is a check."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from remory.ledger.shell import Program

_INTERPRETER = re.compile(r"python[\d.]*|node|ruby|perl|php|bash|sh|deno|tsx|ts-node|Rscript")
_LAUNCHER = re.compile(r"(?:(?:uv|poetry|pipenv|hatch|pdm|coverage|conda) run|npx|bunx|(?:bundle|pnpm|npm) exec) ")
_OPTION = re.compile(r"-[WX] \S+ |-\S+ ")
_CHECKER = re.compile(
    r"(?:py\.?test[\d.-]*|unittest|doctest|nose2?|nosetests|trial|tox|nox|runtests?(?:\.py|\.sh)?|ruff|mypy|pyright|flake8"
    r"|pylint|pyflakes|black|isort|pre-commit|py_compile|compileall|build|sphinx-build|make|cmake|ctest|ninja|just|jest"
    r"|vitest|mocha|playwright|tsc|tsgo|eslint|prettier|biome|rspec|rubocop|rake|phpunit|phpstan|mvnw?|gradlew?|sbt"
    r"|shellcheck|golangci-lint|gcc|g\+\+|clang|javac|rustc"
    r"|(?:cargo|go|mix|dotnet|swift|bazel|deno|flutter|rails|helm|docker|setup\.py|manage\.py|django|django-admin)"
    r" (?:test|nextest|build\w*|check|clippy|vet|lint|compile|credo|dialyzer|format|fmt|precommit)"
    r"|(?:npm|pnpm|yarn|bun)(?: run)? (?:t|(?:test|lint|build|check|typecheck|type-check|e2e|ci)[\w:-]*))(?: |\Z)"
)
_SCRIPT = re.compile(r"[^-].*\.(?:py|[cm]?js|ts|rb|pl|php|sh|R)|(?:.*/)?(?:test|doctest)", re.DOTALL)
_FILE = re.compile(r"(?!-)[^\s*?$|{}\[\]()^\\=,;]*(?:\.[A-Za-z]\w{0,9}|[Mm]akefile|Dockerfile|README)")
_PAGERS = ("cat", "nl", "head", "tail", "less", "more", "bat", "sed", "awk", "open")
_LINES = re.compile(r"(\d+),(\d+|\$)p")
_SYMBOL = re.compile(r"(?:(?:def|class|function|fn|func) )?(\w{3,60})\(?")
_PATCHED = re.compile(r"^(?:\+\+\+ (?:b/)?|\*\*\* (?:Add|Update|Delete) File: )(?!/dev/null)(\S+)", re.MULTILINE)
_WRITTEN_BY_CODE = re.compile(
    r"""\bopen\(\s*([^,()\n]{1,300}),\s*(?:mode\s*=\s*)?['"](?:[wa]|r\+)|\bPath\(([^()\n]{1,300})\)\.write_"""
    r"""|\b(\w{1,80})\.write_(?:text|bytes)\(|(?:writeFileSync|FileInput|fileinput\.input)\(\s*([^,()\n]{1,300}),"""
)
_LITERAL = re.compile(r"""r?(['"])([^'"\n{}]+)\1""")
_ASSIGNED = re.compile(
    r"""\b(\w{1,80})\s*=\s*(?:[\w.]{1,40}\(\s*)?r?(['"])([^'"\n{}]{1,300})\2\s*\)?\s*(?:$|[;#])""", re.M
)


def is_checker(program: Program) -> bool:
    """A test runner, linter or build, however it is launched."""
    words = " ".join([program.name.partition(" ")[0], *program.arguments])
    if {"--version", "--help"}.intersection(program.arguments):
        return False
    while launcher := _LAUNCHER.match(words) or _OPTION.match(words) or re.match(r"python[\d.]* ", words):
        words = words[launcher.end() :]
    first, space, rest = words.partition(" ")
    return bool(_CHECKER.match(posixpath.basename(first) + space + rest))


def script_of(program: Program, written: str) -> str | None:
    """The file that it runs. `written` is its statement, where a script that runs itself still has its folder."""
    if _INTERPRETER.fullmatch(program.name):
        is_inline = {"-c", "-e", "-m", "-"}.intersection(program.arguments[:2]) or _edits_in_place(program)
        return None if is_inline else next(filter(_SCRIPT.fullmatch, program.arguments), None)
    path = next((word for word in written.split() if word.endswith(f"/{program.name}")), "")
    return path if _SCRIPT.fullmatch(path) else None


def code_of(program: Program, heredoc: str) -> str:
    return "\n".join([heredoc, *program.arguments]) if _INTERPRETER.fullmatch(program.name) else ""


def files_written_by(code: str) -> Iterator[str]:
    """Those that it names outright, or by a variable that holds a plain string."""
    values: dict[str, list[str]] = {}
    for name, _, value in _ASSIGNED.findall(code):
        values.setdefault(name, []).append(value)
    for found in _WRITTEN_BY_CODE.finditer(code):
        target = found[found.lastindex or 0].strip()
        yield from [literal[2]] if (literal := _LITERAL.fullmatch(target)) else values.get(target, ())


def files_patched_by(patch: str) -> list[str]:
    return _PATCHED.findall(patch)


def files_edited_by(program: Program) -> list[str]:
    """In place. Its redirected output is not among them."""
    named = operands(program)
    if _edits_in_place(program):
        return [word for word in named[1:] if _FILE.fullmatch(word) or re.fullmatch(r"[\w.-]+(?:/[\w.-]+)+", word)]
    return named if program.name in ("touch", "tee") else []


def locations_read_by(programs: Sequence[Program]) -> Iterator[tuple[str, str]]:
    """Each file that a pipeline shows, with the lines or the symbol if it says."""
    first = programs[0]
    if first.outputs or _edits_in_place(first) or not (first.name in _PAGERS or first.searches):
        return
    lines = (_LINES.fullmatch(word) for each in programs if each.name == "sed" for word in each.arguments)
    patterns = [next((word for word in operands(each) if not word.isdigit()), "") for each in programs if each.searches]
    detail = next((f"{each[1]}-{each[2]}".replace("$", "end") for each in lines if each), "")
    detail = detail or next((symbol[1] for each in patterns if (symbol := _SYMBOL.fullmatch(each))), "")
    yield from ((word, detail) for word in operands(first) if _FILE.fullmatch(word) and word not in patterns)


def operands(program: Program) -> list[str]:
    words = [word for word in program.arguments if word and word[0] != "-"]
    return words[1:] if " " in program.name else words


def _edits_in_place(program: Program) -> bool:
    return program.name in ("sed", "perl") and any(
        re.match(r"-[Enpr0]*i|--in-place", word) for word in program.arguments
    )
