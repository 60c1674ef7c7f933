"""Experimental: CoReMem's reward and provenance gate, as an advantage for each step of recorded rollouts."""

import posixpath
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any, NamedTuple

from remory.errors import InvalidInputError
from remory.handover.anchors import anchors_in, same_path
from remory.handover.commands import files_edited_by, locations_read_by
from remory.handover.note import targets_in, write_note
from remory.history.checks import check_messages
from remory.history.exchanges import all_exchanges
from remory.history.messages import Call, Message, text_of
from remory.ledger.actions import actions_of
from remory.ledger.shell import statements_in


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
    position: int
    advantage: float
    used_note: bool
    """Whether the gate was open: the step is the first to use an anchor that only the note had supplied."""


def handover_note(messages: Iterable[Any], *, repository: str | None = None, outcome: str | None = None) -> str:
    """Experimental. What `Client.handover` would write of a recorded run, without any service."""
    return write_note(anchors_in(check_messages(messages)), repository=repository, outcome=outcome).text


def reward(resolved: bool, steps: int, *, step_limit: int, step_cost: float = 0.5) -> float:
    """Experimental. Any resolved run outranks any unresolved one, and only a resolved run is charged for its steps."""
    check_steps(steps, step_limit)
    if not 0 < step_cost < 1:
        raise InvalidInputError(f"step_cost must be between 0 and 1, got {step_cost}")
    return 1 - step_cost * min(steps, step_limit) / step_limit if resolved else 0.0


def step_advantages(
    group: Sequence[Rollout], *, step_limit: int, step_cost: float = 0.5, memory_weight: float = 1
) -> list[list[StepAdvantage]]:
    """Experimental. For each rollout of one task: its lead over the group, plus the note's value on gated steps."""
    if not any(each.note is None for each in group):
        raise InvalidInputError("a group needs a rollout without a note, since a note is valued against those")
    if any(each.misplaced and each.note is None for each in group):
        raise InvalidInputError("a rollout is marked as misplaced, but has no note")
    gates = [_gates(check_messages(each.messages), str(each.note or "")) for each in group]
    rewards = [
        reward(each.resolved, len(steps), step_limit=step_limit, step_cost=step_cost)
        for each, steps in zip(group, gates, strict=True)
    ]
    without = [gained for each, gained in zip(group, rewards, strict=True) if each.note is None]
    own = [gained for each, gained in zip(group, rewards, strict=True) if each.note is not None and not each.misplaced]
    advantages = []
    for rollout, gained, steps in zip(group, rewards, gates, strict=True):
        value = 0 if rollout.note is None else (gained if rollout.misplaced else fmean(own)) - fmean(without)
        lead, bonus = gained - fmean(rewards), memory_weight * value
        advantages.append([StepAdvantage(at, lead + bonus * is_open, is_open) for at, is_open in steps.items()])
    return advantages


def check_steps(steps: int, step_limit: int) -> None:
    if step_limit < 1 or steps < 0:
        raise InvalidInputError(f"step_limit must be 1 or more and steps 0 or more, got {step_limit} and {steps}")


def _gates(history: Sequence[Message], note: str) -> dict[int, bool]:
    """By each step's position."""
    paths, commands = targets_in(note)
    unused, gates = {*paths, *map(_normalised, commands)}, {}
    calls: dict[int, list[Call]] = {}
    for exchange in all_exchanges(history):
        calls.setdefault(exchange.call_at, []).append(exchange.call)
    for at, message in enumerate(history):
        if message["role"] == "assistant":
            uses = [use for call in calls.get(at, ()) for use in _uses_of(call)]
            used = {
                each for each in unused if any(same_path(each, use) if each in paths else each == use for use in uses)
            }
            gates[at], unused = bool(used), unused - used
        else:
            # The prompt holds the note itself, which is no other source.
            seen = _normalised(text_of(message)).replace(_normalised(note), "")
            unused -= {each for each in unused if re.search(rf"(?<![\w.-]){re.escape(each)}(?![\w/-]|\.\w)", seen)}
    return gates


def _uses_of(call: Call) -> Iterator[str]:
    """The paths that it opens, and the commands that it runs. To echo or list a path is not to open it."""
    for action in actions_of(call):
        if action.kind in ("read", "write"):
            yield posixpath.normpath(action.target)
        for statement in statements_in(action.target, action.folder) if action.kind == "command" else ():
            yield from (_normalised(statement.text), _normalised(statement.context + statement.text))
            read = locations_read_by(statement.programs) if statement.programs else ()
            edited = (file for program in statement.programs for file in files_edited_by(program))
            yield from map(statement.path, (*(file for file, _ in read), *edited))


def _normalised(text: str) -> str:
    return " ".join(text.split())
