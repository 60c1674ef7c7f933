"""What a program means for the next task: the files it changes or reads, and if it is a check."""

import posixpath
import re
from collections.abc import Iterator, Sequence

from remory.ledger.shell import Program

_INTERPRETER = re.compile(r"python[\d.]*|node|ruby|perl|php|bash|sh|deno|tsx|ts-node|Rscript")
_PAGERS = ("cat", "nl", "head", "tail", "less", "more", "bat", "sed", "awk", "open")

# What may stand before a checker's name, as in `uv run python -W error -m pytest`.
_LAUNCHER = re.compile(
    r"(?:(?:uv|poetry|pipenv|hatch|pdm|coverage|conda) run|npx|bunx|(?:bundle|pnpm|npm) exec) "
    r"|-[WX] \S+ "  # One of Python's options that take a value
    r"|-\S+ "
    r"|python[\d.]* "
)
# Programs that check whatever their arguments are.
_CHECKING_TOOL = (
    r"py\.?test[\d.-]*|unittest|doctest|nose2?|nosetests|trial|tox|nox|runtests?(?:\.py|\.sh)?"
    r"|ruff|mypy|pyright|flake8|pylint|pyflakes|black|isort|pre-commit|py_compile|compileall"
    r"|build|sphinx-build|make|cmake|ctest|ninja|just"
    r"|jest|vitest|mocha|playwright|tsc|tsgo|eslint|prettier|biome"
    r"|rspec|rubocop|rake|phpunit|phpstan|mvnw?|gradlew?|sbt"
    r"|shellcheck|golangci-lint|gcc|g\+\+|clang|javac|rustc"
)
# Such as `cargo test`.
_CHECKING_SUBCOMMAND = (
    r"(?:cargo|go|mix|dotnet|swift|bazel|deno|flutter|rails|helm|docker"
    r"|setup\.py|manage\.py|django|django-admin)"
    r" (?:test|nextest|build\w*|check|clippy|vet|lint|compile|credo|dialyzer|format|fmt|precommit)"
)
# Such as `npm run test:unit`.
_CHECKING_PACKAGE_SCRIPT = (
    r"(?:npm|pnpm|yarn|bun)(?: run)?"
    r" (?:t|(?:test|lint|build|check|typecheck|type-check|e2e|ci)[\w:-]*)"
)
_CHECKER = re.compile(
    rf"(?:{_CHECKING_TOOL}|{_CHECKING_SUBCOMMAND}|{_CHECKING_PACKAGE_SCRIPT})(?: |\Z)"
)

# A file with a script's extension, or a runner such as `bin/test`.
_SCRIPT = re.compile(
    r"[^-].*\.(?:py|[cm]?js|ts|rb|pl|php|sh|R)|(?:.*/)?(?:test|doctest)", re.DOTALL
)
# A word that is no option and no pattern, and that ends in an extension or a well-known name.
_FILE = re.compile(
    r"(?!-)[^\s*?$|{}\[\]()^\\=,;]*(?:\.[A-Za-z]\w{0,9}|[Mm]akefile|Dockerfile|README)"
)
_PATH_WITH_FOLDER = re.compile(r"[\w.-]+(?:/[\w.-]+)+")
# How sed prints a range of lines: `10,40p` or `10,$p`.
_SED_RANGE = re.compile(r"(?P<first>\d+),(?P<last>\d+|\$)p")
# A search for one name, such as `berth` or `def berth(`.
_SYMBOL = re.compile(r"(?:(?:def|class|function|fn|func) )?(?P<name>\w{3,60})\(?")

# An operand of git that is no path.
_REVISION = re.compile(
    r"(?!HEAD$)[^./]*"  # A branch or a hash. A diff against HEAD is still of the working tree.
    r"|.*\.\..*"  # A range
    r"|origin/.*"
    r"|v?[\d.]+"  # A version's tag
)
_DIFFED = re.compile(r"^diff --git a/\S+ b/(\S+)", re.MULTILINE)
# A file's heading in a unified diff, or in the format of `apply_patch`.
_PATCHED = re.compile(
    r"^(?:\+\+\+ (?:b/)?|\*\*\* (?:Add|Update|Delete) File: )(?!/dev/null)(\S+)", re.MULTILINE
)

# The ways in which a script writes a file. Each has one group, for the file.
_WRITTEN_BY_CODE = re.compile(
    r"""\bopen\(\s*([^,()\n]{1,300}),\s*(?:mode\s*=\s*)?['"](?:[wa]|r\+)"""  # open(file, "w")
    r"|\bPath\(([^()\n]{1,300})\)\.write_"
    r"|\b(\w{1,80})\.write_(?:text|bytes)\("
    r"|(?:writeFileSync|FileInput|fileinput\.input)\(\s*([^,()\n]{1,300}),"
)
_STRING_LITERAL = re.compile(r"""r?(['"])(?P<value>[^'"\n{}]+)\1""")
# A statement such as `name = "a.py"` or `name = Path("a.py")`.
_STRING_ASSIGNMENT = re.compile(
    r"\b(?P<name>\w{1,80})\s*=\s*"
    r"(?:[\w.]{1,40}\(\s*)?"
    r"""r?(?P<quote>['"])(?P<value>[^'"\n{}]{1,300})(?P=quote)"""
    r"(?:\s*+\))?\s*(?:$|[;#])",
    re.MULTILINE,
)


def is_checker(program: Program) -> bool:
    """Return whether the program is a test runner, a linter or a build, however it is launched."""
    if "--version" in program.arguments or "--help" in program.arguments:
        return False
    # A subcommand is in the program's name, and among its arguments too.
    name, _, _ = program.name.partition(" ")
    command = " ".join([name, *program.arguments])
    start = 0
    while launcher := _LAUNCHER.match(command, start):
        start = launcher.end()
    first, space, rest = command[start:].partition(" ")
    return bool(_CHECKER.match(posixpath.basename(first) + space + rest))


def script_of(program: Program, written: str) -> str | None:
    """Return the script file that the program runs, if any.

    `written` is the text of its statement, where a script that runs itself still has its folder.
    """
    if _INTERPRETER.fullmatch(program.name):
        is_inline = any(word in ("-c", "-e", "-m", "-") for word in program.arguments[:2])
        if is_inline or program.edits_in_place:
            return None
        return next((word for word in program.arguments if _SCRIPT.fullmatch(word)), None)
    path = next((word for word in written.split() if word.endswith(f"/{program.name}")), "")
    return path if _SCRIPT.fullmatch(path) else None


def code_of(program: Program, heredoc: str) -> str:
    """Return the code that an interpreter may have been given inline. Other programs have none."""
    if not _INTERPRETER.fullmatch(program.name):
        return ""
    return "\n".join([heredoc, *program.arguments])


def without_filters(command: str) -> str:
    """Cut off a check's pipes. Agents run one check many times, with another `tail` or `grep`."""
    return re.split(r" 2>| \| ", command, maxsplit=1)[0]


def operands(program: Program) -> list[str]:
    """Return the arguments that are neither options nor the subcommand."""
    words = [word for word in program.arguments if word and not word.startswith("-")]
    return words[1:] if _has_subcommand(program) else words


def fails_without_effect(program: Program) -> bool:
    """Return whether the program is taken to have changed nothing when it fails."""
    return program.name in ("sed", "mv", "cp", "patch") or _has_subcommand(program)


def reverts_operands(program: Program) -> bool:
    if "-b" in program.arguments or "--staged" in program.arguments:
        return False
    return program.name in ("git checkout", "git restore")


def reverts_everything(program: Program) -> bool:
    return program.name == "git reset" and program.arguments[1:] in (["--hard"], ["--hard", "HEAD"])


def applies_patch(program: Program) -> bool:
    if "--check" in program.arguments:
        return False
    return program.name in ("patch", "git apply", "apply_patch")


def diffs_working_tree(program: Program) -> bool:
    if program.name != "git diff":
        return False
    return not any(_REVISION.fullmatch(word) for word in operands(program))


def files_in_diff(output: str) -> list[str]:
    return _DIFFED.findall(output)


def files_patched_by(patch: str) -> list[str]:
    return _PATCHED.findall(patch)


def files_written_by(code: str) -> Iterator[str]:
    """Yield the files that code writes, if it names them outright or by a plain string variable."""
    values: dict[str, list[str]] = {}
    for assignment in _STRING_ASSIGNMENT.finditer(code):
        values.setdefault(assignment["name"], []).append(assignment["value"])
    expressions = [found[found.lastindex or 0].strip() for found in _WRITTEN_BY_CODE.finditer(code)]
    # Each counts once, at its last use, or many uses of a name with many values would multiply.
    last_first = dict.fromkeys(reversed(expressions))
    for expression in reversed(last_first):
        literal = _STRING_LITERAL.fullmatch(expression)
        if literal:
            yield literal["value"]
        else:
            yield from values.get(expression, ())


def files_edited_by(program: Program) -> list[str]:
    """Return the files that the program edits in place. Its redirected output is not among them."""
    if program.edits_in_place:
        # The first operand is the script of edits.
        words = operands(program)[1:]
        return [
            word for word in words if _FILE.fullmatch(word) or _PATH_WITH_FOLDER.fullmatch(word)
        ]
    if program.name in ("touch", "tee"):
        return operands(program)
    return []


def locations_read_by(programs: Sequence[Program]) -> Iterator[tuple[str, str]]:
    """Yield each file that a pipeline shows, with the lines or the symbol if it names them."""
    first = programs[0]
    shows_files = first.name in _PAGERS or first.searches
    if not shows_files or first.outputs or first.edits_in_place:
        return
    patterns = [_search_pattern(program) for program in programs if program.searches]
    detail = _lines_printed(programs) or _symbol_searched(patterns)
    no_files = set(patterns)
    for word in operands(first):
        if _FILE.fullmatch(word) and word not in no_files:
            yield word, detail


def _search_pattern(program: Program) -> str:
    # A number is the value of an option, as in `grep -A 3`.
    return next((word for word in operands(program) if not word.isdigit()), "")


def _lines_printed(programs: Sequence[Program]) -> str:
    """Return the first range of lines that a sed prints, such as `10-40`, or nothing."""
    for program in programs:
        if program.name != "sed":
            continue
        for word in program.arguments:
            lines = _SED_RANGE.fullmatch(word)
            if lines:
                last = "end" if lines["last"] == "$" else lines["last"]
                return f"{lines['first']}-{last}"
    return ""


def _symbol_searched(patterns: Sequence[str]) -> str:
    for pattern in patterns:
        symbol = _SYMBOL.fullmatch(pattern)
        if symbol:
            return symbol["name"]
    return ""


def _has_subcommand(program: Program) -> bool:
    return " " in program.name
