"""Reading the runs in a data set, or in agents' own logs."""

from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from remory.errors import InvalidInputError
from remory.hashing import hash_json
from remory.history.turns import prefix_length
from remory.training.conversations import Conversation, read_conversations
from remory.transcripts.files import Transcript, read_json_values, read_transcript


def read_runs(files: Sequence[Path], warn: Callable[[str], None]) -> list[Conversation]:
    """Read each run once. The files take turns, so that any beginning is a fair sample."""
    by_file = [_read_file(file, warn) for file in files]
    in_turns = [run for turn in zip_longest(*by_file) for run in turn if run and run.messages]
    return list({run.content_hash: run for run in in_turns}.values())


def _read_file(file: Path, warn: Callable[[str], None]) -> list[Conversation]:
    if _names_its_tasks(file):
        return read_conversations([file])
    runs = []
    for transcript in _transcripts(file):
        for warning in transcript.warnings:
            warn(f"{file}: {warning}")
        messages = transcript.messages
        task = hash_json(messages[: prefix_length(messages)])
        run = Conversation(
            task=task, source="", file=file, messages=messages, tools=transcript.tools
        )
        runs.append(run)
    return runs


def _names_its_tasks(file: Path) -> bool:
    """Return whether the file is a data set, each of whose records has a task and messages."""
    if not file.is_file():
        return False
    try:
        records = read_json_values(file)
    except InvalidInputError:
        # A log may be cut off. Its own reader allows that, and names any other fault.
        return False
    if len(records) == 1 and isinstance(records[0], list):
        records = records[0]
    return all(isinstance(each, dict) and {"task", "messages"} <= each.keys() for each in records)


def _transcripts(file: Path) -> Iterator[Transcript]:
    first = read_transcript(file, 1)
    yield first
    for number in range(2, first.conversations + 1):
        yield read_transcript(file, number)
