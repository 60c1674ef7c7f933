"""Reading training and evaluation data, and splitting it by task."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from pathlib import Path
from typing import Any, Literal

from remory.errors import InvalidInputError
from remory.hashing import hash_json
from remory.history.checks import check_messages, check_tools
from remory.history.messages import Message, Tool
from remory.history.turns import prefix_length
from remory.summary.checks import check_given_summary
from remory.transcripts.files import read_json_values

Split = Literal["train", "validation", "test"]

_VALIDATION_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Conversation:
    """One record of the data: an agent's run at a task, or a document."""

    task: str
    source: str
    file: Path
    messages: list[Message] = field(default_factory=list)
    tools: list[Tool] = field(default_factory=list)
    summary: str | None = None
    """If given, it stands for all but the last message, and only that message is scored."""
    text: str | None = None
    """A document in place of messages, for Stage I."""
    split: Split | None = None

    @property
    def task_hash(self) -> str:
        """What a checkpoint keeps in place of the task's name, which may be a customer's."""
        return hash_json(self.task)[:16]

    @cached_property
    def content_hash(self) -> str:
        """A hash that recognises the same run under another task's name."""
        return hash_json([self.messages, self.text])[:16]


def read_conversations(files: Sequence[Path]) -> list[Conversation]:
    """Read the files' conversations, without duplicates.

    Their order is fixed, and any beginning of it is a fair sample: the files take turns, and so do
    the tasks within a file.
    """
    seen: set[str] = set()
    ranked = []
    for file in files:
        runs_of_task: Counter[str] = Counter()
        runs = []
        for conversation in _read_file(file):
            if conversation.content_hash in seen:
                continue
            seen.add(conversation.content_hash)
            runs_of_task[conversation.task] += 1
            # Another hash than the split's, so that the order says nothing about the side.
            rank_in_file = (runs_of_task[conversation.task], hash_json(conversation.task_hash))
            runs.append((rank_in_file, conversation))
        runs.sort(key=itemgetter(0))
        for turn, (rank_in_file, conversation) in enumerate(runs):
            ranked.append(((turn, rank_in_file), conversation))
    ranked.sort(key=itemgetter(0))
    return [conversation for _, conversation in ranked]


def split_by_task(
    conversations: Sequence[Conversation], holdout: float
) -> dict[Split, list[Conversation]]:
    """Divide conversations into training, validation and test, keeping each task on one side.

    A task's side follows from its name, so it stays there as data is added. A record's own `split`
    wins over that.
    """
    stated: dict[str, Split] = {}
    for conversation in conversations:
        if conversation.split:
            first_stated = stated.setdefault(conversation.task, conversation.split)
            if first_stated != conversation.split:
                raise InvalidInputError(
                    f"the task {conversation.task!r} is in both "
                    f"{first_stated} and {conversation.split}"
                )
    sides: dict[Split, list[Conversation]] = {"train": [], "validation": [], "test": []}
    for conversation in conversations:
        side = stated.get(conversation.task) or _side_by_hash(conversation.task_hash, holdout)
        sides[side].append(conversation)
    return sides


def _side_by_hash(task_hash: str, holdout: float) -> Split:
    fraction = int(task_hash, 16) / 16 ** len(task_hash)
    if fraction < holdout:
        return "test"
    if fraction < holdout + _VALIDATION_SHARE:
        return "validation"
    return "train"


def _read_file(file: Path) -> Iterator[Conversation]:
    """Read records one to a line or in one list, or the bare messages of one conversation."""
    values = read_json_values(file)
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    if not values:
        raise InvalidInputError(f"{file} holds no conversations")
    if all(isinstance(value, dict) and "role" in value for value in values):
        values = [{"messages": values}]
    for number, record in enumerate(values, 1):
        try:
            yield _parse(record, file)
        except InvalidInputError as error:
            raise InvalidInputError(f"{file}, record {number}: {error}") from error


def _parse(record: Any, file: Path) -> Conversation:
    has_content = isinstance(record, dict) and (
        "messages" in record or isinstance(record.get("text"), str)
    )
    if not has_content:
        raise InvalidInputError('expected an object with "messages", or with "text"')
    if record.get("split") not in (None, "train", "validation", "test"):
        raise InvalidInputError(
            f"its split is {record['split']!r:.40}, not train, validation or test"
        )
    messages = check_messages(record["messages"]) if "messages" in record else []
    text = None if messages else record["text"]
    summary = record.get("summary")
    if isinstance(summary, dict):
        summary = json.dumps(summary, ensure_ascii=False)
    if summary is not None and messages and messages[-1]["role"] != "assistant":
        raise InvalidInputError(
            "it has a summary, so its last message must be the assistant's reply"
        )
    task = record.get("task")
    if task in (None, ""):
        # The record's id would not do: two runs of one task would land on different sides.
        task = hash_json(text or messages[: prefix_length(messages)])
    return Conversation(
        task=str(task),
        source=str(record.get("source") or ""),
        file=file,
        messages=messages,
        tools=check_tools(record.get("tools")),
        summary=None if summary is None else check_given_summary(summary),
        text=text,
        split=record.get("split"),
    )
