"""Reading training and evaluation data, and splitting it by task."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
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
        """What a checkpoint keeps of a task, whose name may be a customer's."""
        return hash_json(self.task)[:16]

    @cached_property
    def content_hash(self) -> str:
        """Recognises the same run under another task's name."""
        return hash_json([self.messages, self.text])[:16]


def read_conversations(files: Sequence[Path]) -> list[Conversation]:
    """In a fixed order whose every beginning is a fair sample: files take turns, and so do a file's tasks."""
    ranked, seen = [], set()
    for file in files:
        runs_of_task: Counter[str] = Counter()
        runs = []
        for conversation in _read_file(file):
            if conversation.content_hash not in seen:
                seen.add(conversation.content_hash)
                runs_of_task[conversation.task] += 1
                # Another hash than the split's, so that the order says nothing about the side.
                runs.append(((runs_of_task[conversation.task], hash_json(conversation.task_hash)), conversation))
        runs.sort(key=lambda run: run[0])
        ranked += [((turn, key), conversation) for turn, (key, conversation) in enumerate(runs)]
    return [conversation for _, conversation in sorted(ranked, key=lambda run: run[0])]


def split_by_task(conversations: Sequence[Conversation], holdout: float) -> dict[Split, list[Conversation]]:
    """A task's side follows from its name, so it stays there as data is added. A record's own `split` wins."""
    stated: dict[str, Split] = {}
    for each in conversations:
        if each.split and stated.setdefault(each.task, each.split) != each.split:
            raise InvalidInputError(f"the task {each.task!r} is in both {stated[each.task]} and {each.split}")
    sides: dict[Split, list[Conversation]] = {"train": [], "validation": [], "test": []}
    for each in conversations:
        place = int(each.task_hash, 16) / 16 ** len(each.task_hash)
        side: Split = "test" if place < holdout else "validation" if place < holdout + _VALIDATION_SHARE else "train"
        sides[stated.get(each.task, side)].append(each)
    return sides


def _read_file(file: Path) -> Iterator[Conversation]:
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
    if not isinstance(record, dict) or not ("messages" in record or isinstance(record.get("text"), str)):
        raise InvalidInputError('expected an object with "messages", or with "text"')
    if record.get("split") not in (None, "train", "validation", "test"):
        raise InvalidInputError(f"its split is {record['split']!r:.40}, not train, validation or test")
    messages = check_messages(record["messages"]) if "messages" in record else []
    text, summary = None if messages else record["text"], record.get("summary")
    if isinstance(summary, dict):
        summary = json.dumps(summary, ensure_ascii=False)
    if summary is not None and messages and messages[-1]["role"] != "assistant":
        raise InvalidInputError("it has a summary, so its last message must be the assistant's reply")
    # Not the id: two runs of one task have different ids, and would land on different sides.
    task = record.get("task")
    return Conversation(
        task=hash_json(text or messages[: prefix_length(messages)]) if task in (None, "") else str(task),
        source=str(record.get("source") or ""),
        file=file,
        messages=messages,
        tools=check_tools(record.get("tools")),
        summary=None if summary is None else check_given_summary(summary),
        text=text,
        split=record.get("split"),
    )
