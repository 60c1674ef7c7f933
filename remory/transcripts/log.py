"""What a format's reader is given: a log's records, and the tree that they may form.

A rewind or a subagent starts another conversation in the same file. Each conversation is then
the path from a root to one of the tree's tips.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from remory.history.formats.fields import Record

_SAMPLE_SIZE = 5_000


class Log(NamedTuple):
    """The records of one run of an agent."""

    records: list[Any]
    envelope: Record
    """The object that held the records, or an empty one."""

    def objects(self) -> Iterator[Record]:
        """Yield the first records that are JSON objects: enough to tell the format by."""
        return (record for record in self.records[:_SAMPLE_SIZE] if isinstance(record, dict))


@dataclass(slots=True, eq=False, repr=False)
class Node:
    """A record, linked to the one before it in its conversation."""

    record: Any
    parent: "Node | None"


def records_up_to(tip: Node) -> list[Any]:
    """Return the records of the conversation that ends at `tip`, oldest first."""
    records = []
    node: Node | None = tip
    while node:
        records.append(node.record)
        node = node.parent
    return records[::-1]
