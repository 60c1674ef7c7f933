"""Showing a target on one short line."""

from remory.history.shorten import one_line
from remory.ledger.shell import statements_in

TARGET_CHARACTERS = 240
_LEAST_STATEMENT_CHARACTERS = 60


def target_line(target: str) -> str:
    return one_line(target.replace("\n", "\\n"), TARGET_CHARACTERS)


def command_line(command: str) -> str:
    """Show a command's statements without their here-documents and comments."""
    statements = statements_in(command)
    if not statements or ("\n" not in command and len(command) <= TARGET_CHARACTERS):
        return target_line(command)
    share = max(_LEAST_STATEMENT_CHARACTERS, TARGET_CHARACTERS // len(statements))
    is_cut = sum(len(statement.text) for statement in statements) > TARGET_CHARACTERS
    line = ""
    for statement in statements:
        line += one_line(statement.text, share if is_cut else TARGET_CHARACTERS)
        line += " ..." if statement.heredoc else ""
        line += f" {statement.ending} " if statement.ending in ("&&", "||") else "; "
    line = line.removesuffix("; ").strip()
    if len(line) <= TARGET_CHARACTERS + _LEAST_STATEMENT_CHARACTERS:
        return line
    # The last statement is mostly the one that the others prepare for.
    half = TARGET_CHARACTERS // 2
    return f"{line[:half]} ... {line[-half:]}"
