"""How each statement of a shell command ended, as far as the command's one result shows."""

from collections.abc import Sequence
from typing import NamedTuple

from remory.handover.commands import is_checker
from remory.history.messages import Message, flags_from_text, text_of
from remory.ledger.results import fields_of, split_exit_code
from remory.ledger.shell import Statement


class Ending(NamedTuple):
    text: str
    """As a note words it, such as `exit 1`."""
    exit_code: int | None = None


def exit_code_of(result: Message) -> int | None:
    """Return the exit code that a result states, in its annotation or in its text."""
    stated = flags_from_text(result).get("exit_code")
    if type(stated) is int:
        return stated
    text = text_of(result).strip()
    return split_exit_code(text, fields_of(text))[0]


def endings_of(statements: Sequence[Statement], result: Message, has_failed: bool) -> list[Ending]:
    """Return an ending for each statement. None of them is given another's exit code.

    The command's exit code is that of its last statement. Success also vouches for the statements
    that `&&` joins to that one.
    """
    last = len(statements) - 1
    chain_start = last
    while chain_start > 0 and statements[chain_start - 1].ending == "&&":
        chain_start -= 1
    # When `ruff check && pytest` fails, pytest may never have run.
    last_follows_check = any(
        is_checker(program) for each in statements[chain_start:last] for program in each.programs
    )

    known = _ending_of_command(exit_code_of(result), has_failed)
    unknown = Ending("the command around it failed" if has_failed else "ran")
    endings = []
    for at in range(len(statements)):
        owns_result = at == last and not last_follows_check
        is_vouched_for = at >= chain_start and not has_failed
        endings.append(known if owns_result or is_vouched_for else unknown)
    return endings


def _ending_of_command(exit_code: int | None, has_failed: bool) -> Ending:
    if exit_code is None:
        return Ending("failed" if has_failed else "no error")
    if has_failed and exit_code == 0:
        return Ending("exit 0, but its output shows a failure", exit_code)
    return Ending(f"exit {exit_code}", exit_code)
