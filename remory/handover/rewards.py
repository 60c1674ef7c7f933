"""Experimental: an advantage for each step of recorded rollouts, as in the CoReMem method.

A rollout is rewarded for resolving its task in few steps. The value of its handover note goes only
to the steps that pass the provenance gate: those that use something which only the note supplied.
"""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from remory.errors import InvalidInputError
from remory.handover.anchors import anchors_in
from remory.handover.commands import files_edited_by, locations_read_by
from remory.handover.note import targets_in, write_note
from remory.handover.paths import same_path
from remory.history.checks import check_messages
from remory.history.exchanges import all_exchanges
from remory.history.messages import Call, Message, text_of
from remory.ledger.actions import actions_of
from remory.ledger.shell import Statement, statements_in


@dataclass(frozen=True, kw_only=True)
class Rollout:
    """Experimental. One recorded run of a task. Each assistant message is a step."""

    messages: Sequence[Any]
    resolved: bool
    note: str | None = None
    """The text of the handover note that it was given, if any."""
    misplaced: bool = False
    """Whether that note was another repository's."""


class StepAdvantage(NamedTuple):
    """The advantage of the assistant message at `position`."""

    position: int
    advantage: float
    used_note: bool
    """Whether the gate was open: the step is the first to use an anchor that only the note had
    supplied."""


def handover_note(
    messages: Iterable[Any], *, repository: str | None = None, outcome: str | None = None
) -> str:
    """Experimental. Return what `Client.handover` would write of a run, without any service."""
    anchors = anchors_in(check_messages(messages))
    return write_note(anchors, repository=repository, outcome=outcome).text


def reward(resolved: bool, steps: int, *, step_limit: int, step_cost: float = 0.5) -> float:
    """Experimental. Return a run's reward, from 0 to 1.

    Any resolved run outranks any unresolved one, and only a resolved run is charged for its steps.
    """
    check_steps(steps, step_limit)
    if not 0 < step_cost < 1:
        raise InvalidInputError(f"step_cost must be between 0 and 1, got {step_cost}")
    if not resolved:
        return 0.0
    return 1 - step_cost * min(steps, step_limit) / step_limit


def step_advantages(
    group: Sequence[Rollout], *, step_limit: int, step_cost: float = 0.5, memory_weight: float = 1
) -> list[list[StepAdvantage]]:
    """Experimental. Return an advantage for each step of each rollout of one task.

    Every step gets its rollout's lead over the group's mean reward. A step whose gate is open also
    gets the note's value, times `memory_weight`.
    """
    if not any(rollout.note is None for rollout in group):
        raise InvalidInputError(
            "a group needs a rollout without a note, since a note is valued against those"
        )
    if any(rollout.misplaced and rollout.note is None for rollout in group):
        raise InvalidInputError("a rollout is marked as misplaced, but has no note")

    all_gates = [_gates(check_messages(each.messages), str(each.note or "")) for each in group]
    rewards = [
        reward(rollout.resolved, len(gates), step_limit=step_limit, step_cost=step_cost)
        for rollout, gates in zip(group, all_gates, strict=True)
    ]
    note_values = _note_values(group, rewards)
    mean_reward = fmean(rewards)

    advantages = []
    for gates, gained, note_value in zip(all_gates, rewards, note_values, strict=True):
        lead = gained - mean_reward
        bonus = memory_weight * note_value
        steps = [
            StepAdvantage(at, lead + bonus * is_open, is_open) for at, is_open in gates.items()
        ]
        advantages.append(steps)
    return advantages


def check_steps(steps: int, step_limit: int) -> None:
    if step_limit < 1 or steps < 0:
        raise InvalidInputError(
            f"step_limit must be 1 or more and steps 0 or more, got {step_limit} and {steps}"
        )


def _note_values(group: Sequence[Rollout], rewards: Sequence[float]) -> list[float]:
    """Return how much reward each rollout's note added, against the rollouts without a note.

    The repository's own note is valued by the mean of its rollouts, and a misplaced one by its own.
    """
    without_note = []
    with_own_note = []
    for rollout, gained in zip(group, rewards, strict=True):
        if rollout.note is None:
            without_note.append(gained)
        elif not rollout.misplaced:
            with_own_note.append(gained)
    baseline = fmean(without_note)

    values = []
    for rollout, gained in zip(group, rewards, strict=True):
        if rollout.note is None:
            values.append(0.0)
        elif rollout.misplaced:
            values.append(gained - baseline)
        else:
            values.append(fmean(with_own_note) - baseline)
    return values


def _gates(history: Sequence[Message], note: str) -> dict[int, bool]:
    """Return whether each step's gate is open, by the step's position."""
    paths, commands = targets_in(note)
    calls_by_step: dict[int, list[Call]] = {}
    for exchange in all_exchanges(history):
        calls_by_step.setdefault(exchange.call_at, []).append(exchange.call)

    def is_among(target: str, uses: list[str]) -> bool:
        if target in paths:
            return any(same_path(target, use) for use in uses)
        return target in uses

    # A target leaves this set once a step uses it, or once the run learns of it elsewhere.
    only_in_note = paths | {_normalised(command) for command in commands}
    gates = {}
    for at, message in enumerate(history):
        if message["role"] == "assistant":
            uses = [use for call in calls_by_step.get(at, ()) for use in _uses_of(call)]
            used = {target for target in only_in_note if is_among(target, uses)}
            gates[at] = bool(used)
            only_in_note -= used
        else:
            # The prompt holds the note itself, which is no other source.
            seen = _normalised(text_of(message)).replace(_normalised(note), "")
            only_in_note -= {target for target in only_in_note if _mentions(seen, target)}
    return gates


def _mentions(text: str, target: str) -> bool:
    """Return whether the text holds the target, and not just a longer name such as `a.py.orig`."""
    return bool(re.search(rf"(?<![\w.-]){re.escape(target)}(?![\w/-]|\.\w)", text))


def _uses_of(call: Call) -> Iterator[str]:
    """Yield the paths that a call opens, and the commands that it runs."""
    for action in actions_of(call):
        if action.kind in ("read", "write"):
            yield posixpath.normpath(action.target)
        elif action.kind == "command":
            for statement in statements_in(action.target, action.folder):
                yield _normalised(statement.text)
                yield _normalised(statement.context + statement.text)
                yield from _paths_opened_by(statement)


def _paths_opened_by(statement: Statement) -> Iterator[str]:
    """Yield the paths that it reads or edits. To echo or list a path is not to open it."""
    if not statement.programs:
        return
    for file, _ in locations_read_by(statement.programs):
        yield statement.path(file)
    for program in statement.programs:
        for file in files_edited_by(program):
            yield statement.path(file)


def _normalised(text: str) -> str:
    return " ".join(text.split())
