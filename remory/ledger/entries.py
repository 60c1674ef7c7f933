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

_HEADING = "Already done (#n is a message of the raw history):"
_TARGET_CHARACTERS = 240
_BRIEF_CHARACTERS = 80
_DONE_VERBS: dict[Kind, str] = {"write": "changed", "url": "visited"}
_CLEARED = "worked after failing"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One line of the ledger: an action, how it ended, and how many times."""

    target: str
    status: str
    """`failed`, `interrupted`, `running` or `done`."""
    reason: str
    count: int
    position: int
    """The position of the latest result, or of the call if it has none."""
    kind: Kind
    tool: str
    folder: str
    first_position: int
    """The position of the first call that the entry counts."""
    is_once_only: bool = False
    """Whether it is an action that was or may have been done, and must not be repeated."""
    is_mended: bool = False
    """Whether it is a failure that later work has superseded, though this call never worked."""

    @property
    def is_open(self) -> bool:
        """Whether the action failed or was interrupted, and has not worked since."""
        return self.status in ("failed", "interrupted") and not self.is_mended

    @property
    def is_cleared_failure(self) -> bool:
        """Whether the action is listed only because it worked after it had failed."""
        return self.status == "done" and self.reason == _CLEARED

    def as_dict(self) -> dict[str, Any]:
        """Return the fields that users are shown as JSON."""
        keys = ("target", "status", "reason", "count", "position", "kind", "tool")
        return {key: getattr(self, key) for key in keys}

    def __str__(self) -> str:
        times = f" {self.count} times" if self.count > 1 else ""
        target = one_line(self.target.replace("\n", "\\n"), _TARGET_CHARACTERS)
        folder = f" (in {one_line(self.folder, _TARGET_CHARACTERS)})" if self.folder else ""
        if self.is_cleared_failure or (self.status == "done" and self.kind in _DONE_VERBS):
            return f"{self.reason}{times}: {target}{folder} (#{self.position})"
        tool = f"{self.tool} " if self.kind in ("read", "write") else ""
        reason = f" -> {self.reason}" if self.reason and self.status != "interrupted" else ""
        return f"{self.status}{times}: {tool}{target}{folder}{reason} (#{self.position})"


def build_ledger(history: Sequence[Message]) -> list[Entry]:
    """Return the history's ledger, oldest entry first.

    It is made anew from the whole history each time, so no compaction can lose an entry.
    """
    # A harness's demonstration shows calls that were never made.
    exchanges = [
        exchange
        for exchange in all_exchanges(history)
        if history[exchange.call_at].get("origin") != "harness"
    ]
    ledger = _Ledger()
    for exchange in sorted(exchanges, key=_position):
        ledger.add(exchange)
    return list(ledger.entries.values())


class LedgerText:
    """Writes a history's ledger as text, in as much room as there is."""

    def __init__(self, history: Sequence[Message]) -> None:
        self._entries = build_ledger(history)

    def write(
        self, end: int, fits: Callable[[str], bool], *, open_only: bool = False
    ) -> str | None:
        """List the entries that began before message `end`, each as it stands now.

        If they do not all fit, open failures are the last to be left out, and are abridged first.
        `open_only` lists nothing else. Return None if there is no entry, or no room for one.
        """
        entries = [entry for entry in self._entries if entry.first_position < end]
        num_open = sum(entry.is_open for entry in entries)
        ranked = sorted(entries, key=lambda entry: (_rank(entry), -entry.position))
        candidates = ranked[:num_open] if open_only else ranked

        def longest_fitting(listed: list[Entry]) -> list[Entry]:
            count = largest_fitting(len(listed), lambda n: fits(_as_text(listed[:n], len(entries))))
            return listed[: count or 0]

        kept = longest_fitting(candidates)
        if len(kept) < num_open:
            kept = longest_fitting([_abridged(entry) for entry in ranked[:num_open]])
        return _as_text(kept, len(entries)) if kept else None


class _Ledger:
    """The entries so far, by status and action. The one that changed last comes last."""

    def __init__(self) -> None:
        self.entries: dict[tuple[str, Action], Entry] = {}

    def add(self, exchange: Exchange) -> None:
        actions = actions_of(exchange.call)
        status, reason = _outcome(exchange, actions[0])
        for action in actions:
            self._remove("running", action)
            if status in ("done", "failed"):
                self._remove("interrupted", action)
            if status == "done":
                self._add_success(action, reason, exchange)
            else:
                self._record(status, action, reason, exchange)

    def _add_success(self, action: Action, reason: str, exchange: Exchange) -> None:
        """Record what the action left behind, and clear the failures that it has mended."""
        effects = dict.fromkeys(effects_of(action, exchange.result or {}))
        earlier_failure = self._remove("failed", action)
        if earlier_failure and action not in effects:
            self._record("done", action, _CLEARED, exchange)
        for effect in effects:
            self._remove("failed", effect)
            if effect.kind == "write":
                # A failure to read the file says nothing of it now that it has been written.
                self._remove("failed", Action("read", effect.target))
            self._record("done", effect, _DONE_VERBS.get(effect.kind, reason), exchange)

    def _record(self, status: str, action: Action, reason: str, exchange: Exchange) -> None:
        earlier = self._remove(status, action)
        self.entries[status, action] = Entry(
            target=valid_unicode(action.target),
            status=status,
            reason=reason,
            count=earlier.count + 1 if earlier else 1,
            position=_position(exchange),
            kind=action.kind,
            tool=one_line(exchange.call.name, _TARGET_CHARACTERS),
            folder=action.folder,
            first_position=earlier.first_position if earlier else exchange.call_at,
            is_once_only=status == "done" and reason != _CLEARED and action.kind not in _DONE_VERBS,
        )

    def _remove(self, status: str, action: Action) -> Entry | None:
        return self.entries.pop((status, action), None)


def _outcome(exchange: Exchange, action: Action) -> Outcome:
    if exchange.result is None:
        return Outcome("running" if exchange.is_running else "interrupted", "no result")
    return outcome_of(action, exchange.result)


def _position(exchange: Exchange) -> int:
    return exchange.call_at if exchange.result_at is None else exchange.result_at


def _rank(entry: Entry) -> int:
    """Rank an entry by how much the agent needs it. The highest numbers are left out first."""
    if entry.status == "failed":
        return 0
    if entry.status == "interrupted":
        return 1
    if entry.is_cleared_failure:
        return 5
    return {"write": 3, "url": 4}.get(entry.kind, 2)


def _abridged(entry: Entry) -> Entry:
    """Shorten an entry's reason and target. A path or a URL stays whole."""
    target = entry.target
    if entry.kind not in ("url", "read", "write") and len(target) > _BRIEF_CHARACTERS:
        target = f"{target[:_BRIEF_CHARACTERS]}..."
    return replace(entry, target=target, reason=one_line(entry.reason, _BRIEF_CHARACTERS))


def _as_text(kept: list[Entry], num_entries: int) -> str:
    lines = [_HEADING]
    lines += [f"- {entry}" for entry in sorted(kept, key=lambda entry: entry.position)]
    if len(kept) < num_entries:
        lines.append(f"[{num_entries - len(kept)} more in the raw history]")
    return "\n".join(lines)
