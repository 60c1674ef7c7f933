"""Following background jobs from their start to the poll, kill or notice that ends them."""

import re

from remory.history.exchanges import Exchange
from remory.history.messages import Message, text_of
from remory.history.secrets import Mask
from remory.history.shorten import one_line
from remory.ledger.actions import Action, actions_of
from remory.ledger.background import (
    Report,
    asks_for_background,
    handle_in_any_words,
    handles_in,
    notifications_in,
    report_in,
    started_job,
    stops_job,
)
from remory.ledger.outcomes import Outcome, outcome_of, result_text
from remory.ledger.wording import is_short

_REASON_CHARACTERS = 120
_FINISHED = "finished in the background"
_STOPPED = Outcome("interrupted", "stopped")
_JOB_IS_GONE = re.compile(
    r"\bno (?:such|\w+ found)|not found|unknown|not running|already|does not exist", re.IGNORECASE
)

Update = tuple[Exchange, Outcome]
"""The exchange that started a job, and how the job stands now."""


class Jobs:
    """The jobs that a history has started so far, by their handles."""

    def __init__(self, mask: Mask) -> None:
        self._mask = mask
        self._running: dict[str, Exchange] = {}
        self._reasons: dict[str, str] = {}
        """What each job's entry said when it started."""
        self._ended: set[str] = set()

    def read_start(self, exchange: Exchange, action: Action, own: Outcome) -> Outcome:
        """Remember the job if the call has started one, and return the call's outcome."""
        if exchange.result is None or own.status in ("failed", "interrupted"):
            return own
        if own.status != "running" and not asks_for_background(exchange.call):
            return own
        text = result_text(action, exchange.result)
        handle = started_job(action, text) or handle_in_any_words(text)
        if handle is None:
            return own
        running = Outcome("running", one_line(self._mask(handle.reason), _REASON_CHARACTERS))
        if handle.value:
            self._running[handle.value] = exchange
            self._reasons[handle.value] = running.reason
        return running

    def read_poll(self, exchange: Exchange, action: Action, own: Outcome) -> list[Update] | None:
        """Return what a call shows of the jobs that it names. `own` is that call's own outcome.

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
            if own.status == "failed" or action.kind == "command":
                return None
            words = result_text(action, exchange.result)
            is_news = own.status != "interrupted" and words and is_short(words)
            return [self._with_words(handle, words) for handle in running] if is_news else []
        if report.state == "running":
            return []
        return [self._end(handle, self._outcome(handle, report)) for handle in running]

    def read_notices(self, message: Message) -> list[Update]:
        """Return the jobs that a harness's notices show to have ended."""
        notices = notifications_in(text_of(message)) if self._running else ()
        return [
            self._end(handle, self._outcome(handle, report))
            for handle, report in notices
            if handle in self._running and report.state != "running"
        ]

    def _with_words(self, handle: str, words: str) -> Update:
        """Pass on a poll that no rule can read, since it may say that the job has ended."""
        quoted = one_line(self._mask(words), _REASON_CHARACTERS)
        reason = f"{self._reasons[handle]}; last poll: {quoted}"
        return self._running[handle], Outcome("running", reason)

    def _end(self, handle: str, outcome: Outcome) -> Update:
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
