"""How much of a run its handover note names.

The truth comes from outputs that the note is not written from.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from remory.evaluation.intervals import Tally, share_of
from remory.handover.anchors import anchors_in
from remory.handover.note import write_note
from remory.history.exchanges import all_exchanges
from remory.history.messages import Message, calls_of, text_of
from remory.ledger.actions import actions_of
from remory.training.conversations import Conversation

# A diff's header for one file. The group is the file's new path.
_DIFFED = re.compile(r"^diff --git a/\S+ b/(\S+)", re.MULTILINE)
# What pytest, unittest and SymPy's runner print. It tells a test command without reading it.
_RUNNER_OUTPUT = re.compile(
    r"^=+ test (?:session|process) starts =+"  # === test session starts ===
    r"|^Ran \d+ tests? in [\d.]+s"  # Ran 2 tests in 0.1s
    r"|^=* ?\d+ (?:passed|failed)\b.* in [\d.]+ ?s",  # === 3 passed, 1 skipped in 0.5s
    re.MULTILINE,
)
_STATEMENT_SEPARATOR = re.compile(r"&&|\|\||[;\n]")

_SHARES = (
    "size",
    "edited_files_named",
    "diffed_files_named",
    "named_files_edited",
    "test_commands_named",
)


def measure_notes(runs: Sequence[Conversation]) -> dict[str, Any]:
    """Write each run's handover note, and measure its size and the files and tests that it names.

    The true files are those of the diff that ends a run, so every diff is blanked before the note
    is written. That diff also has what was changed before the run began. So a file counts as edited
    only if some command has its name, and the share of the whole diff is given too.
    """
    tallies: dict[str, list[Tally]] = {name: [] for name in _SHARES}
    lengths = []
    for run in runs:
        if not run.messages:
            continue
        note = write_note(anchors_in(_without_diffs(run.messages)), repository=run.task)
        lengths.append(len(note.text))
        named_files = [anchor.target for anchor in note.anchors if anchor.kind == "changed"]
        named_checks = [anchor.target for anchor in note.anchors if anchor.kind == "check"]
        tallies["size"].append(Tally(run.task, len(note.text), _count_characters(run.messages)))
        tallies["test_commands_named"].append(_tally_tests(run, named_checks))
        for name, tally in _tally_files(run, named_files).items():
            tallies[name].append(tally)
    return {
        "runs": len(lengths),
        "mean_characters": sum(lengths) / max(len(lengths), 1),
        "most_characters": max(lengths, default=0),
        **{name: share_of(tallies[name]) for name in _SHARES},
    }


def _without_diffs(messages: Sequence[Message]) -> list[Message]:
    blank = {"content": "<returncode>0</returncode>"}
    return [message | blank if _is_diff(message) else message for message in messages]


def _is_diff(message: Message) -> bool:
    return message["role"] != "assistant" and bool(_DIFFED.search(text_of(message)))


def _count_characters(messages: Sequence[Message]) -> int:
    in_text = sum(len(text_of(message)) for message in messages)
    in_calls = sum(len(call.arguments) for message in messages for call in calls_of(message))
    return in_text + in_calls


def _tally_files(run: Conversation, named: Sequence[str]) -> dict[str, Tally]:
    """Compare the files that a note names with the run's last diff, if the run ends in one."""
    diffed = set(_DIFFED.findall(text_of(run.messages[-1])))
    if not diffed:
        return {}
    typed = "\n".join(actions_of(each.call)[0].target for each in all_exchanges(run.messages))
    edited = {path for path in diffed if path.rpartition("/")[2] in typed}
    found = {path for path in diffed if any(_is_same_file(name, path) for name in named)}
    right = [name for name in named if any(_is_same_file(name, path) for path in diffed)]
    return {
        "edited_files_named": Tally(run.task, len(found & edited), len(edited)),
        "diffed_files_named": Tally(run.task, len(found), len(diffed)),
        "named_files_edited": Tally(run.task, len(right), len(named)),
    }


def _is_same_file(named: str, diffed: str) -> bool:
    """A note may give the whole path, where a diff gives it from the repository's root."""
    return named == diffed or (named.startswith("/") and named.endswith(f"/{diffed}"))


def _tally_tests(run: Conversation, named_checks: Sequence[str]) -> Tally:
    """Count the run's test commands, and those that hold the last statement of a named check."""
    checks = [_delimit_statements(check.rpartition(" && ")[2]) for check in named_checks]
    commands = set(_test_commands(run.messages))
    named = [command for command in commands if any(check in command for check in checks)]
    return Tally(run.task, len(named), len(commands))


def _test_commands(history: Sequence[Message]) -> Iterator[str]:
    for exchange in all_exchanges(history):
        if exchange.result and _RUNNER_OUTPUT.search(text_of(exchange.result)):
            yield _delimit_statements(actions_of(exchange.call)[0].target)


def _delimit_statements(command: str) -> str:
    """Put a newline at each end of each statement, so that a mere part of one does not match it."""
    statements = _STATEMENT_SEPARATOR.split(command.replace("\\\n", " "))
    single_spaced = [" ".join(statement.split()) for statement in statements]
    return "\n" + "\n".join(single_spaced) + "\n"
