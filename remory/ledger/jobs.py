"""Following background jobs from their start to the poll, kill or notice that ends them."""

import re
from collections.abc import Callable

from remory.history.exchanges import Exchange
from remory.history.messages import Message, text_of
from remory.ledger.actions import Action, actions_of
from remory.ledger.background import (
    Report,
    handles_in,
    notifications_in,
    report_in,
    started_job,
    stops_job,
)
from remory.ledger.outcomes import Outcome, outcome_of, result_text

_FINISHED = "finished in the background"
_STOPPED = Outcome("interrupted", "stopped")
_JOB_IS_GONE = re.compile(
    r"\bno (?:such|\w+ found)|not found|unknown|not running|already|does not exist", re.IGNORECASE
)

Ending = tuple[Exchange, Outcome]
"""The exchange that started a job, and how the job ended."""


class Jobs:
    """The jobs that a history has started so far, by their handles."""

    def __init__(self, mask: Callable[[str], str]) -> None:
        self._mask = mask
        self._running: dict[str, Exchange] = {}
        self._ended: set[str] = set()

    def start(self, exchange: Exchange, action: Action) -> None:
        if exchange.result is not None:
            handle = started_job(action, result_text(action, exchange.result))
            if handle and handle.value:
                self._running[handle.value] = exchange

    def read_poll(self, exchange: Exchange, action: Action, own: Outcome) -> list[Ending] | None:
        """Return the jobs that a call shows to have ended. `own` is that call's own outcome.

        Return None if the call is more than a poll or a kill, and so needs an entry of its own.
        """
        if exchange.result is None or not (self._running or self._ended):
            return None
        named = dict.fromkeys(handles_in(exchange.call, action))
        running = [handle for handle in named if handle in self._running]
        stops = stops_job(exchange.call, action) if named else False
        report = report_in(exchange.result) if named else None
        if not running:
            is_late_poll = not self._ended.isdisjoint(named) and action.kind != "command"
            return [] if is_late_poll and (report or stops) else None

        if own.status == "failed" and _JOB_IS_GONE.search(own.reason) and (stops or not report):
            return [self._end(handle, Outcome("unconfirmed", own.reason)) for handle in running]
        if stops:
            is_refused = own.status in ("failed", "interrupted")
            return None if is_refused else [self._end(handle, _STOPPED) for handle in running]
        if report is None:
            return [] if own.status == "interrupted" else None
        if report.state == "running":
            return []
        return [self._end(handle, self._outcome(handle, report)) for handle in running]

    def read_notices(self, message: Message) -> list[Ending]:
        """Return the jobs that a harness's notices show to have ended."""
        notices = notifications_in(text_of(message)) if self._running else ()
        return [
            self._end(handle, self._outcome(handle, report))
            for handle, report in notices
            if handle in self._running and report.state != "running"
        ]

    def _end(self, handle: str, outcome: Outcome) -> Ending:
        self._ended.add(handle)
        return self._running.pop(handle), outcome

    def _outcome(self, handle: str, report: Report) -> Outcome:
        """Judge the job's output as if its own call had returned it."""
        if report.state == "stopped":
            return _STOPPED
        result: Message = {"role": "tool", "content": report.output}
        if report.state == "succeeded":
            result["exit_code"] = 0
        elif report.state == "failed":
            result |= {"exit_code": report.exit_code} if report.exit_code else {"is_error": True}
        elif not report.output:
            return Outcome("unconfirmed", "ended with no exit code")
        action = actions_of(self._running[handle].call)[0]
        outcome = outcome_of(action, result, mask=self._mask)
        return Outcome("done", _FINISHED) if outcome.status == "done" else outcome
