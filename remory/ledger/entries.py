"""The ledger's entries, and their text as the agent reads it in its context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from remory.history.exchanges import Exchange, all_exchanges
from remory.history.messages import Message, valid_unicode
from remory.history.shorten import largest_fitting, one_line
from remory.ledger.actions import Action, Kind, actions_of
from remory.ledger.effects import effects_of
from remory.ledger.outcomes import Outcome, outcome_of

_TARGET_CHARACTERS = 240
_DONE: dict[Kind, str] = {"write": "changed", "url": "visited"}
_CLEARED = "worked after failing"


@dataclass(frozen=True, kw_only=True)
class Entry:
    target: str
    status: str
    """`failed`, `interrupted`, `running` or `done`."""
    reason: str
    count: int
    position: int
    """Of the latest result, or of the call if it has none."""
    kind: Kind
    tool: str
    folder: str
    first_position: int
    """Of the first call that it counts."""

    @property
    def is_open(self) -> bool:
        return self.status in ("failed", "interrupted")

    @property
    def is_cleared_failure(self) -> bool:
        return self.status == "done" and self.reason == _CLEARED

    def as_dict(self) -> dict[str, Any]:
        keys = ("target", "status", "reason", "count", "position", "kind", "tool")
        return {key: getattr(self, key) for key in keys}

    def __str__(self) -> str:
        times = f" {self.count} times" if self.count > 1 else ""
        target = one_line(self.target.replace("\n", "\\n"), _TARGET_CHARACTERS)
        folder = f" (in {one_line(self.folder, _TARGET_CHARACTERS)})" if self.folder else ""
        if self.is_cleared_failure or (self.status == "done" and self.kind in _DONE):
            return f"{self.reason}{times}: {target}{folder} (#{self.position})"
        tool = f"{self.tool} " if self.kind in ("read", "write") else ""
        reason = f" -> {self.reason}" if self.reason and self.status != "interrupted" else ""
        return f"{self.status}{times}: {tool}{target}{folder}{reason} (#{self.position})"


def build_ledger(history: Sequence[Message]) -> list[Entry]:
    """Oldest first. It is made anew from the whole history each time, so no compaction can lose an entry."""
    entries: dict[tuple[str, Action], Entry] = {}

    def record(status: str, action: Action, reason: str, exchange: Exchange) -> None:
        earlier = entries.pop((status, action), None)
        entries[status, action] = Entry(
            target=valid_unicode(action.target),
            status=status,
            reason=reason,
            count=earlier.count + 1 if earlier else 1,
            position=_position(exchange),
            kind=action.kind,
            tool=one_line(exchange.call.name, _TARGET_CHARACTERS),
            folder=action.folder,
            first_position=earlier.first_position if earlier else exchange.call_at,
        )

    # A harness's demonstration shows calls that were never made.
    made = (each for each in all_exchanges(history) if history[each.call_at].get("origin") != "harness")
    for exchange in sorted(made, key=_position):
        actions = actions_of(exchange.call)
        status, reason = _outcome(exchange, actions[0])
        for action in actions:
            entries.pop(("running", action), None)
            if status in ("done", "failed"):
                entries.pop(("interrupted", action), None)
            if status != "done":
                record(status, action, reason, exchange)
                continue
            effects = dict.fromkeys(effects_of(action, exchange.result or {}))
            if entries.pop(("failed", action), None) and action not in effects:
                record("done", action, _CLEARED, exchange)
            for effect in effects:
                entries.pop(("failed", effect), None)
                if effect.kind == "write":
                    # The file that could not be read is no longer that file.
                    entries.pop(("failed", Action("read", effect.target)), None)
                record("done", effect, _DONE.get(effect.kind, reason), exchange)
    return list(entries.values())


def _outcome(exchange: Exchange, action: Action) -> Outcome:
    if exchange.result is None:
        return Outcome("running" if exchange.is_running else "interrupted", "no result")
    return outcome_of(action, exchange.result)


def _position(exchange: Exchange) -> int:
    return exchange.call_at if exchange.result_at is None else exchange.result_at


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

        count = (
            largest_fitting(num_open if open_only else len(entries), lambda count: fits(text(by_worth[:count]))) or 0
        )
        if count < num_open:
            by_worth = [_brief(entry) for entry in by_worth[:num_open]]
            count = largest_fitting(num_open, lambda count: fits(text(by_worth[:count]))) or 0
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
