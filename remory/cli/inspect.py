"""`remory inspect`: what a log holds, read with no model and no services."""

from collections import Counter
from collections.abc import Mapping

from remory.cli.options import (
    ConversationOption,
    JsonFlag,
    LogArgument,
    clear_errors,
    print_json,
    report,
    say,
)
from remory.history.messages import calls_of, text_of
from remory.history.turns import origin_of
from remory.ledger.entries import build_ledger
from remory.transcripts.files import Transcript, read_transcript


def inspect(
    file: LogArgument,
    conversation: ConversationOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a log's format, its messages and its ledger. Needs no model and no services."""
    with clear_errors(as_json):
        transcript = read_transcript(file, conversation)
        ledger = build_ledger(transcript.messages)
    for warning in transcript.warnings:
        report(f"Note: {warning}")
    if as_json:
        print_json(vars(transcript) | {"ledger": [entry.as_dict() for entry in ledger]})
        return
    for label, value in _overview(transcript).items():
        say(f"{label:<12}{value}")
    say("\nLedger" if ledger else "\nThe ledger is empty.")
    for entry in ledger:
        say(f"  {entry}")


def _overview(transcript: Transcript) -> dict[str, str]:
    messages = transcript.messages
    speakers: Counter[str] = Counter()
    for position, message in enumerate(messages):
        role = message["role"]
        speakers[origin_of(messages, position) if role == "user" else role] += 1
    calls = [call for message in messages for call in calls_of(message)]
    num_characters = sum(len(text_of(message)) for message in messages)
    num_characters += sum(len(call.arguments) for call in calls)
    rows = {
        "Format": transcript.format,
        "Messages": _counted(speakers),
        "Characters": f"{num_characters:,}",
        "Calls": _counted(Counter(call.name for call in calls)),
        "Tools": f"{len(transcript.tools)} defined" if transcript.tools else "",
        "Skipped": _counted(transcript.skipped),
        "Unknown": _counted(transcript.unknown),
    }
    return {label: value for label, value in rows.items() if value}


def _counted(counts: Mapping[str, int]) -> str:
    each = ", ".join(f"{name} {count:,}" for name, count in Counter(counts).most_common())
    return f"{sum(counts.values()):,} ({each})" if counts else ""
