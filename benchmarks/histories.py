"""Real agent runs, cut to size."""

import gzip
import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from remory.context.render import Renderer
from remory.history.messages import Message
from remory.history.turns import prefix_length

CORPUS = Path(__file__).parents[2] / "shared" / "data" / "corpus"


@dataclass(frozen=True)
class Run:
    prefix_ids: list[int]
    history_ids: list[int]


def conversations(name: str) -> Iterator[list[Message]]:
    file = CORPUS / f"{name}.jsonl.gz"
    if not file.exists():
        raise SystemExit(f"The benchmark reads other people's agent runs from {file}, which is missing.")
    with gzip.open(file) as lines:
        yield from (json.loads(line)["messages"] for line in lines)


def first_run(renderer: Renderer, name: str, least_tokens: int) -> Run:
    for messages in conversations(name):
        start = prefix_length(messages)
        prefix = renderer.prefix(messages[:start], [])
        if len(history_ids := prefix.ids_after(messages[start:])) >= least_tokens:
            return Run(prefix.ids, history_ids)
    raise SystemExit(f"No run in {name} has {least_tokens} tokens.")


def beginnings(renderer: Renderer, name: str, count: int, tokens: int) -> list[tuple[list[Message], int]]:
    """Runs of different tasks, cut where about `tokens` follow the prefix, each with the prefix's length."""
    found: dict[tuple[int, ...], list[Message]] = {}
    for messages in conversations(name):
        start = prefix_length(messages)
        prefix = renderer.prefix(messages[:start], [])
        lengths = ((end, len(prefix.ids_after(messages[start:end]))) for end in range(start + 2, len(messages), 2))
        end, length = next(((end, length) for end, length in lengths if length >= tokens), (0, 0))
        if tokens <= length <= 1.25 * tokens:
            found[tuple(prefix.ids)] = messages[:end]
        if len(found) == count:
            return [(messages, len(ids)) for ids, messages in found.items()]
    raise SystemExit(f"{name} has fewer than {count} runs of {tokens} tokens.")
