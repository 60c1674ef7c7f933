"""How much of a run its handover note names. The truth comes from outputs that the note is not written from."""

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

_DIFFED = re.compile(r"^diff --git a/\S+ b/(\S+)", re.MULTILINE)
# What pytest, unittest and SymPy's runner print, which tells a test command without reading the command.
_RUNNER_OUTPUT = re.compile(
    r"^=+ test (?:session|process) starts =+|^Ran \d+ tests? in [\d.]+s|^=* ?\d+ (?:passed|failed)\b.* in [\d.]+ ?s",
    re.MULTILINE,
)


def measure_notes(runs: Sequence[Conversation]) -> dict[str, Any]:
    """Files are those of the diff that ends a run. Every diff is blanked before the note is written.

    That diff also has what was changed before the run began. So a file counts as edited only if some command has
    its name, and the share of the whole diff is given too.
    """
    sizes, diffed, files, tests, lengths, named = [], [], [], [], [], []
    for run in (each for each in runs if each.messages):
        blanked = [
            each | {"content": "<returncode>0</returncode>"} if _is_diff(each) else each for each in run.messages
        ]
        note = write_note(anchors_in(blanked), repository=run.task)
        size = sum(len(text_of(each)) + sum(len(call.arguments) for call in calls_of(each)) for each in run.messages)
        sizes.append(Tally(run.task, len(note.text), size))
        lengths.append(len(note.text))
        changed = [each.target for each in note.anchors if each.kind == "changed"]
        if edited := set(_DIFFED.findall(text_of(run.messages[-1]))):
            typed = "\n".join(actions_of(each.call)[0].target for each in all_exchanges(run.messages))
            is_named = {each: any(_is(path, each) for path in changed) for each in edited}
            own = [is_named[each] for each in edited if each.rpartition("/")[2] in typed]
            diffed.append(Tally(run.task, sum(is_named.values()), len(edited)))
            files.append(Tally(run.task, sum(own), len(own)))
            named.append(
                Tally(run.task, sum(any(_is(path, each) for each in edited) for path in changed), len(changed))
            )
        checks = [_spaced(each.target.rpartition(" && ")[2]) for each in note.anchors if each.kind == "check"]
        commands = set(_test_commands(run.messages))
        tests.append(Tally(run.task, sum(any(check in each for check in checks) for each in commands), len(commands)))
    return {
        "runs": len(sizes),
        "mean_characters": sum(lengths) / max(len(lengths), 1),
        "most_characters": max(lengths, default=0),
        "size": share_of(sizes),
        "edited_files_named": share_of(files),
        "diffed_files_named": share_of(diffed),
        "named_files_edited": share_of(named),
        "test_commands_named": share_of(tests),
    }


def _is_diff(message: Message) -> bool:
    return message["role"] != "assistant" and bool(_DIFFED.search(text_of(message)))


def _is(named: str, edited: str) -> bool:
    return named == edited or (named.startswith("/") and named.endswith(f"/{edited}"))


def _test_commands(history: Sequence[Message]) -> Iterator[str]:
    for exchange in all_exchanges(history):
        if exchange.result and _RUNNER_OUTPUT.search(text_of(exchange.result)):
            yield _spaced(actions_of(exchange.call)[0].target)


def _spaced(command: str) -> str:
    """With a separator at each end of each statement, so that a command is not named by a mere part of itself."""
    statements = re.split(r"&&|\|\||[;\n]", command.replace("\\\n", " "))
    return "".join(f"\n{' '.join(each.split())}" for each in statements) + "\n"
