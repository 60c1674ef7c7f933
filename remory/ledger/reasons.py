"""Finding the line of a failed call's output that says what went wrong."""

import re

_JUDGED_CHARACTERS = 400

CLEAR_ERROR_WORDS = re.compile(
    r"\b(?:error|fatal|fehler|erreur|schwerwiegend|ошибка)\b[:\] ]|错误|エラー|(?<!\*)\*\*\* "
    r"|denied|not found|no such|refused|timed? ?out|segmentation fault|out of memory",
    re.IGNORECASE,
)
_VAGUE_ERROR_WORDS = re.compile(
    r"\b(?:fail(?:s|ed|ure|ures)?|errors?|cannot|could not|invalid)\b|(?-i:[a-z]Error\b)",
    re.IGNORECASE,
)
_EXCEPTION = re.compile(r"^(?:E +|- E\d+ |\*\* \()?[\w.]*(?:Error|Exception)\b(?![(,.]| =)")
_DIAGNOSTIC = re.compile(
    r"^(?:[\u00d7\u2716\u2718] (?=\S)|(?:fatal|error|panic)(?:\[\w+\])?: |! \[[\w ]*rejected\])"
    r"|^(?=\S+?[:(]\d)\S++ (?:- )?(?:fatal )?error\b"  # As in "a.c:3:1: error"
    r"|^\[ERROR\] (?!COMPILATION)\S|^CONFLICT \(|^thread .{1,80} panicked at "
    r"|undefined reference to "
    r"|^Execution failed for task "  # Gradle
)
# A finding with no word for an error, as in "./a.go:3:2: undefined: x".
_LOCATED = re.compile(r"^[\w./\\-]+\.\w+:\d+:\d+:(?! ?(?:warning|note)\b) ?\S")
_FAILED_TEST = re.compile(
    r"^(?:FAILED|FAIL:?|--- FAIL:|\d+\) test) +[^\s(](?!.*\[build failed)|\[FAIL\]$"
)
# A numbered line of source, a comment, a stack frame or a warning, whatever its words are.
_QUOTATION = re.compile(
    r"[>\s]*+(?:\d++ ++)?\d*+ *+[│|]|\d+[:→\t]\s|//|/\*|\* |# "
    r"|at \S.*[\d)]$|File \"|(?:raise|throw) "
    r"|print\(|Traceback \(|(?i:warning\b|hint:|note:)"
    r"|(?:\[ERROR\] )?(?:For more information|To see the full|Re-run |Run with |Use `|-> \[Help)"
)
# It says that there were errors, or who passed them on, and not what they were.
_TALLY = re.compile(
    r"(?:\b\d+|\b[Ss]ome|previous) (?:errors?|problems?)\b|^npm (?:ERR!|error) (?:[Cc]ommand|A comp"
    r"|Lifecycle|path|workspace|location|code \d)|^make(?:\[\d+\])?: \*\*\* \[|Command failed"
    r"|failed to push some refs|ELIFECYCLE|^Total errors|^collect2: "
)
_ERROR_TAG = re.compile(r"</?(?:\w*error|stdout|stderr)>")
_BOXED_ERROR = re.compile("^│ (?=Error: )", re.MULTILINE)  # Terraform
_PYTEST_MARGIN = re.compile(r"^E +")


def reason_in(output: str) -> str:
    """Return the most telling line of an output, or else its last line."""
    output = _BOXED_ERROR.sub("", _ERROR_TAG.sub("", output))
    stripped = (line.strip() for line in output.splitlines())
    lines = [line[:_JUDGED_CHARACTERS] for line in stripped if line]
    own = [line for line in lines if not _QUOTATION.match(line)]
    specific = [line for line in own if _EXCEPTION.match(line) or not _TALLY.search(line)]
    exceptions = [line for line in specific if not _is_heading(line)]
    # The last exception is the one that ended a program. A compiler's first error causes the rest.
    searches = (
        (_EXCEPTION, exceptions[::-1]),
        (_DIAGNOSTIC, specific),
        (_FAILED_TEST, specific),
        (_LOCATED, specific),
        (CLEAR_ERROR_WORDS, specific[::-1]),
        (CLEAR_ERROR_WORDS, own[::-1]),
        (_VAGUE_ERROR_WORDS, own[::-1]),
    )
    for pattern, candidates in searches:
        for line in candidates:
            if pattern.search(line):
                return _with_its_detail(line, lines)
    last_lines = (own or lines or [""])[-2:]
    has_heading = last_lines[0].endswith(":") and " " in last_lines[0]
    return " ".join(last_lines) if has_heading else last_lines[-1]


def _is_heading(line: str) -> bool:
    """Recognise a line such as "Error: Build failed with 1 error:"."""
    return line.startswith("Error") and bool(_TALLY.search(line))


def _with_its_detail(line: str, lines: list[str]) -> str:
    """Add the next line to one that ends in a colon."""
    following = lines.index(line) + 1
    if line.endswith(":") and following < len(lines):
        line = f"{line} {lines[following]}"
    return _PYTEST_MARGIN.sub("", line)
