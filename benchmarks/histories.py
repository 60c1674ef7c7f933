"""Real agent runs, cut to size."""

import gzip
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from remory.context.render import Renderer
from remory.history.messages import Message
from remory.history.turns import prefix_length

CORPUS = Path(__file__).parents[2] / "shared" / "data" / "corpus"


@dataclass(frozen=True)
class Run:
    """The tokens of a whole run: its prefix, and all that follows."""

    prefix_ids: list[int]
    history_ids: list[int]


class Beginning(NamedTuple):
    """The first messages of a run, and the length of the prefix among them."""

    messages: list[Message]
    prefix_tokens: int


def first_run(renderer: Renderer, name: str, least_tokens: int) -> Run:
    """Return the first run of a corpus file that has at least `least_tokens` after its prefix."""
    for messages in _conversations(name):
        start = prefix_length(messages)
        prefix = renderer.prefix(messages[:start], [])
        history_ids = prefix.ids_after(messages[start:])
        if len(history_ids) >= least_tokens:
            return Run(prefix.ids, history_ids)
    raise SystemExit(f"No run in {name} has {least_tokens} tokens.")


def beginnings(renderer: Renderer, name: str, count: int, tokens: int) -> list[Beginning]:
    """Return `count` runs of different tasks, each cut where about `tokens` follow its prefix."""
    by_prefix: dict[tuple[int, ...], Beginning] = {}
    for messages in _conversations(name):
        start = prefix_length(messages)
        prefix = renderer.prefix(messages[:start], [])
        for end in range(start + 2, len(messages), 2):
            length = len(prefix.ids_after(messages[start:end]))
            if length < tokens:
                continue
            if length <= 1.25 * tokens:
                by_prefix[tuple(prefix.ids)] = Beginning(messages[:end], len(prefix.ids))
            break
        if len(by_prefix) == count:
            return list(by_prefix.values())
    raise SystemExit(f"{name} has fewer than {count} runs of {tokens} tokens.")


def long_history(name: str, num_bytes: int) -> list[Message]:
    """Join the turns of a file's runs, under the first one's prefix, until they have that size."""
    joined = (
        message
        for number, messages in enumerate(_conversations(name))
        for message in messages[prefix_length(messages) if number else 0 :]
    )
    return first_bytes(joined, num_bytes)


def first_bytes(messages: Iterable[Message], num_bytes: int) -> list[Message]:
    """Return the messages before the first reply that comes after so many bytes."""
    history: list[Message] = []
    size = 0
    for message in messages:
        if size >= num_bytes and message["role"] == "assistant":
            return history
        history.append(message)
        size += len(json.dumps(message))
    raise SystemExit(f"{num_bytes} bytes of history are needed, and there are only {size}.")


def _conversations(name: str) -> Iterator[list[Message]]:
    file = CORPUS / f"{name}.jsonl.gz"
    if not file.exists():
        raise SystemExit(
            f"The benchmark reads other people's agent runs from {file}, which is missing."
        )
    with gzip.open(file) as lines:
        for line in lines:
            yield json.loads(line)["messages"]
