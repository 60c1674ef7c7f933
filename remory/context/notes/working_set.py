"""The latest state of what the agent has read: which results are outdated, and by what."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from remory.context.notes.file_views import follow_files
from remory.context.notes.step import Step, step_of
from remory.context.notes.tickets import (
    State,
    Ticket,
    says_closed,
    states_set,
    tickets_shown,
)
from remory.history.exchanges import all_exchanges
from remory.history.messages import Message
from remory.ledger.actions import Action
from remory.ledger.effects import effects_of

# Each poll of a running job gives only what is new.
_POLL = re.compile("output|poll|wait|stdin|next|scroll", re.IGNORECASE)
_IS_UNCHANGED = re.compile(r"[^\n]{0,200}(?:unchanged|not changed|already (?:been )?read)", re.I)


class _TicketUse(NamedTuple):
    """The tickets that a step shows, and the states that it sets."""

    step: Step
    shown: list[Ticket]
    states: dict[Ticket, State]


def steps_in(history: Sequence[Message], start: int) -> list[Step]:
    """Return the steps from message `start` on, each with what later ones have made of it."""
    steps = [step_of(each) for each in all_exchanges(history) if each.call_at >= start]
    follow_files(history, steps)
    _mark_repeated_calls(steps)
    uses = [_tickets_in(step) for step in steps]
    _mark_closed_tickets(uses)
    _mark_current_tickets(uses)
    return steps


def _mark_repeated_calls(steps: Sequence[Step]) -> None:
    """Mark each result of which the same call has since given a newer version."""
    latest: dict[tuple[Action, str], Step] = {}
    for step in steps:
        if step.status in ("interrupted", "running") or not _replaces_earlier_result(step):
            continue
        key = step.action, _part_read(step)
        if key in latest:
            latest[key].is_replaced = True
        latest[key] = step


def _replaces_earlier_result(step: Step) -> bool:
    """Two orders give two receipts, and a read that fails gives no newer version of anything."""
    if _POLL.search(step.exchange.call.name) or _IS_UNCHANGED.match(step.output):
        return False
    if step.only_reads:
        return step.status != "failed"
    return step.action.kind in ("command", "code") and not any(effects_of(step.action, {}))


def _part_read(step: Step) -> str:
    """Tell apart calls that have one target but read different parts of it."""
    if step.action.kind not in ("read", "url"):
        return ""
    return repr(sorted((key, repr(value)) for key, value in step.arguments.items()))


def _tickets_in(step: Step) -> _TicketUse:
    tool = step.exchange.call.name
    shown = tickets_shown(tool, step.action, step.arguments) if step.shows_a_ticket else []
    return _TicketUse(step, shown, states_set(tool, step.action, step.arguments))


def _mark_closed_tickets(uses: Sequence[_TicketUse]) -> None:
    """A ticket's text says that it is open, long after the agent has closed it."""
    closed_at: dict[Ticket, int] = {}
    for step, shown, states in uses:
        if shown and not says_closed(step.output):
            # The close did not take, or somebody has reopened the ticket.
            for ticket in shown:
                closed_at.pop(ticket, None)
        for ticket, state in states.items():
            if state == "open":
                closed_at.pop(ticket, None)
            elif step.shows_no_trouble:
                closed_at[ticket] = step.position

    for step, tickets, _ in uses:
        step.closed_at = {each.id: closed_at[each] for each in tickets if each in closed_at}
        step.is_closed = bool(tickets) and all(each in closed_at for each in tickets)


def _mark_current_tickets(uses: Sequence[_TicketUse]) -> None:
    """Mark the open ticket that the agent last took up, and the last that it has read since.

    An agent often reads several tickets, and then sets the first of them to "in progress".
    """
    latest_view: dict[Ticket, Step] = {}
    taken_up: Ticket | None = None
    read_since: Step | None = None
    for step, shown, states in uses:
        if step.shows_a_ticket and not step.is_closed:
            read_since = step
            latest_view |= dict.fromkeys(shown, step)
        for ticket, state in states.items():
            view = latest_view.get(ticket)
            if state == "open" and step.has_ended_well and view and ticket.id not in view.closed_at:
                taken_up = ticket
                read_since = None

    if taken_up:
        latest_view[taken_up].is_current_ticket = True
    if read_since:
        read_since.is_current_ticket = True
