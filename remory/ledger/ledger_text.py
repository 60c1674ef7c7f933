"""The ledger as the agent reads it in its context."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from remory.history.messages import Message
from remory.history.shorten import largest, one_line
from remory.ledger.entries import Entry, build_ledger

_HEADING = "Already done (#n is a message of the raw history):"
_BRIEF_CHARACTERS = 80


class LedgerText:
    def __init__(self, history: Sequence[Message]) -> None:
        self._entries = build_ledger(history)

    def write(self, end: int, fits: Callable[[str], bool], *, open_only: bool = False) -> str | None:
        """What began before `end`, as it stands now. Under a cap, open failures are the last to go."""
        entries = [each for each in self._entries if each.first_position < end]
        by_worth = sorted(entries, key=lambda entry: (_rank(entry), -entry.position))
        num_open = sum(entry.is_open for entry in entries)

        def text(kept: list[Entry]) -> str:
            lines = [f"- {entry}" for entry in sorted(kept, key=lambda entry: entry.position)]
            left_out = len(entries) - len(kept)
            return "\n".join([_HEADING, *lines, *([f"[{left_out} more in the raw history]"] if left_out else [])])

        count = largest(num_open if open_only else len(entries), lambda count: fits(text(by_worth[:count]))) or 0
        if count < num_open:
            by_worth = [_brief(entry) for entry in by_worth[:num_open]]
            count = largest(num_open, lambda count: fits(text(by_worth[:count]))) or 0
        return text(by_worth[:count]) if count else None


def _rank(entry: Entry) -> int:
    if entry.is_open:
        return 0 if entry.status == "failed" else 1
    return 5 if entry.is_cleared_failure else {"write": 3, "url": 4}.get(entry.kind, 2)


def _brief(entry: Entry) -> Entry:
    target = entry.target
    if entry.kind not in ("url", "read", "write") and len(target) > _BRIEF_CHARACTERS:
        target = f"{target[:_BRIEF_CHARACTERS]}..."
    return replace(entry, target=target, reason=one_line(entry.reason, _BRIEF_CHARACTERS))
