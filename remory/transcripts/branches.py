"""Logs that are trees: a rewind or a subagent starts another conversation in the same file."""

from dataclasses import dataclass
from typing import Any


@dataclass(slots=True, eq=False, repr=False)
class Node:
    record: Any
    parent: "Node | None"


def records_up_to(tip: Node) -> list[Any]:
    records = []
    node: Node | None = tip
    while node:
        records.append(node.record)
        node = node.parent
    return records[::-1]
