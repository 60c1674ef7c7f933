"""The ledger's entries, and building them from a history."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from remory.history.exchanges import Exchange, all_exchanges
from remory.history.messages import RESULT_ROLES, Message, valid_unicode
from remory.history.secrets import Mask, secret_masker
from remory.history.shorten import one_line
from remory.ledger.actions import Action, Kind, actions_of
from remory.ledger.effects import effects_of, must_not_repeat
from remory.ledger.jobs import Jobs
from remory.ledger.lines import TARGET_CHARACTERS, command_line, target_line
from remory.ledger.mending import Mending
from remory.ledger.outcomes import Outcome, is_marked_failure, outcome_of, result_text
from remory.ledger.wording import hints_at_setback

_DONE_VERBS: dict[Kind, str] = {"write": "changed", "url": "visited"}
_CLEARED = "worked after failing"
_MENDED = "(since mended)"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One line of the ledger: an action, how it ended, and how many times."""

    target: str
    status: str
    """`failed`, `interrupted`, `running`, `done`, or `unconfirmed` if the result cannot be read."""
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
        target = command_line(self.target) if self.kind == "command" else target_line(self.target)
        folder = f" (in {target_line(self.folder)})" if self.folder else ""
        if self.is_cleared_failure:
            # Its count is of successes, and would read as one of failures.
            return f"{self.reason}: {target}{folder} (#{self.position})"
        if self.status == "done" and self.kind in _DONE_VERBS:
            return f"{self.reason}{times}: {target}{folder} (#{self.position})"
        tool = f"{self.tool} " if self.kind in ("read", "write") else ""
        reason = f" -> {self.reason}" if self.reason and self.status != "interrupted" else ""
        return f"{self.status}{times}: {tool}{target}{folder}{reason} (#{self.position})"


def build_ledger(history: Sequence[Message], mask: Mask | None = None) -> list[Entry]:
    """Return the history's ledger, oldest entry first, with credentials masked.

    It is made anew from the whole history each time, so no compaction can lose an entry.
    `mask` is for a caller that knows more credentials than this history names.
    """
    # A harness's demonstration shows calls that were never made.
    exchanges = [
        exchange
        for exchange in all_exchanges(history)
        if history[exchange.call_at].get("origin") != "harness"
    ]
    reporting_tools = {
        each.call.name for each in exchanges if each.result and is_marked_failure(each.result)
    }
    ending_at: dict[int, list[Exchange]] = defaultdict(list)
    for exchange in exchanges:
        ending_at[_position(exchange)].append(exchange)

    ledger = _Ledger(mask or secret_masker(history), reporting_tools)
    for at, message in enumerate(history):
        for exchange in ending_at.get(at, ()):
            ledger.add(exchange)
        if message["role"] not in ("assistant", *RESULT_ROLES):
            ledger.add_notices(message, at)
    return list(ledger.entries.values())


class _Ledger:
    """The entries so far, by status and action. The one that changed last comes last."""

    def __init__(self, mask: Mask, reporting_tools: set[str]) -> None:
        self.entries: dict[tuple[str, Action], Entry] = {}
        self._mask = mask
        self._reporting_tools = reporting_tools
        """The tools that mark their failures."""
        self._jobs = Jobs(mask)
        self._newest_start: dict[Action, int] = {}
        """The position of the call that last sent each action to the background."""
        self._mending = Mending()

    def add(self, exchange: Exchange) -> None:
        actions = actions_of(exchange.call)
        outcome = self._outcome(exchange, actions[0])
        poll = self._jobs.read_poll(exchange, actions[0], outcome)
        if poll is not None:
            for job, ending in poll:
                self._update_job(job, ending, _position(exchange))
            return
        outcome = self._jobs.read_start(exchange, actions[0], outcome)
        if outcome.status == "running":
            self._newest_start[actions[0]] = exchange.call_at
        for action in actions:
            self._add_outcome(action, outcome, exchange)

    def add_notices(self, message: Message, at: int) -> None:
        for job, ending in self._jobs.read_notices(message):
            self._update_job(job, ending, at)

    def _outcome(self, exchange: Exchange, action: Action) -> Outcome:
        if exchange.result is None:
            return Outcome("running" if exchange.is_running else "interrupted", "no result")
        reports_failures = exchange.call.name in self._reporting_tools
        outcome = outcome_of(
            action, exchange.result, mask=self._mask, tool_reports_failures=reports_failures
        )
        # A file or a search may hold any words, but a few doubtful ones do not clear a failure.
        is_retry = action.kind in ("read", "lookup") and ("failed", action) in self.entries
        is_cleared = is_retry and outcome.status == "done"
        if is_cleared and hints_at_setback(result_text(action, exchange.result)):
            return Outcome("unconfirmed", outcome.reason) if outcome.reason else outcome
        return outcome

    def _update_job(self, job: Exchange, outcome: Outcome, at: int) -> None:
        """Record how a job stands. Unlike other calls, it is listed even if it left nothing."""
        reported = replace(job, result_at=at)
        for action in actions_of(job.call):
            running = self.entries.get(("running", action))
            has_later_run = self._newest_start.get(action, 0) > job.call_at
            self._add_outcome(action, outcome, reported)
            entry = self.entries.get((outcome.status, action))
            if entry is None or entry.position != at:
                self._record(outcome.status, action, outcome.reason, reported)
            if running and has_later_run:
                self.entries["running", action] = running

    def _add_outcome(self, action: Action, outcome: Outcome, exchange: Exchange) -> None:
        status, reason = outcome
        self._remove("running", action)
        if status in ("done", "failed"):
            self._remove("interrupted", action)
        if status == "done":
            self._add_success(action, reason, exchange)
        elif status == "unconfirmed":
            self._add_unconfirmed(action, reason, exchange)
        else:
            self._record(status, action, reason, exchange)
            if status != "running":
                self._mending.add_failure(action)

    def _add_success(self, action: Action, reason: str, exchange: Exchange) -> None:
        """Record what the action left behind, and clear the failures that it has mended."""
        effects = dict.fromkeys(effects_of(action, exchange.result or {}))
        earlier_failure = self._remove("failed", action)
        self._remove("unconfirmed", action)
        if earlier_failure and action not in effects:
            self._record("done", action, _CLEARED, exchange)
        for effect in effects:
            self._remove("failed", effect)
            self._remove("unconfirmed", effect)
            if effect.kind == "write":
                # A failure to read the file says nothing of it now that it has been written.
                self._remove("failed", Action("read", effect.target))
            self._record("done", effect, _DONE_VERBS.get(effect.kind, reason), exchange)
        for failure in self._mending.mended_by(action, effects):
            self._mark_mended(failure)

    def _add_unconfirmed(self, action: Action, words: str, exchange: Exchange) -> None:
        """List the action if it may have left something behind, or is a failed one's retry."""
        effects = effects_of(action, exchange.result or {})
        may_leave_something = any(effect.kind != "url" for effect in effects)
        # An earlier failure of a mere check no longer says how that check stands.
        was_failing = not may_leave_something and self._remove("failed", action)
        if may_leave_something or was_failing or ("unconfirmed", action) in self.entries:
            self._record("unconfirmed", action, words, exchange)

    def _mark_mended(self, action: Action) -> None:
        for status in ("failed", "interrupted"):
            entry = self.entries.get((status, action))
            if entry and not entry.is_mended:
                reason = f"{entry.reason} {_MENDED}"
                self.entries[status, action] = replace(entry, is_mended=True, reason=reason)

    def _record(self, status: str, action: Action, reason: str, exchange: Exchange) -> None:
        earlier = self._remove(status, action)
        self.entries[status, action] = Entry(
            target=valid_unicode(self._mask(action.target)),
            status=status,
            reason=reason,
            count=earlier.count + 1 if earlier else 1,
            position=_position(exchange),
            kind=action.kind,
            tool=one_line(exchange.call.name, TARGET_CHARACTERS),
            folder=self._mask(action.folder),
            first_position=earlier.first_position if earlier else exchange.call_at,
            is_once_only=status in ("done", "unconfirmed") and must_not_repeat(action),
        )

    def _remove(self, status: str, action: Action) -> Entry | None:
        return self.entries.pop((status, action), None)


def _position(exchange: Exchange) -> int:
    return exchange.call_at if exchange.result_at is None else exchange.result_at
