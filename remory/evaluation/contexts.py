"""Measuring how much of what an agent needs next is in the context that it is handed."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from statistics import fmean
from typing import Any, NamedTuple

from remory.context.render import Renderer
from remory.errors import BudgetError, InvalidInputError
from remory.evaluation.cuts import FEWEST_ROOMS, MOST_ROOMS, Cut, Run, find_cuts
from remory.evaluation.intervals import Tally, share_of
from remory.evaluation.needs import readable_text
from remory.evaluation.peers import keep_newest, mask_oldest, peer_context
from remory.evaluation.planned import our_context
from remory.history.messages import Message
from remory.training.conversations import Conversation
from remory.training.reporting import Reporter

Condition = Callable[[Run, Sequence[int], int], list[Message]]
"""Given a run, the positions at which to compact it and a room, it returns the last context."""

LANGCHAIN = "langchain"
_SMALLEST_ROOM = 128


class Trial(NamedTuple):
    """One way to compact at a cut."""

    compaction: str
    """`first` or `fifth`."""
    room: int


@dataclass(frozen=True, kw_only=True)
class Score:
    """How one context did."""

    values: Tally
    lines: Tally
    room_used: float | None
    """A share of the room. It is None if the condition refused the budget and made no context."""


def installed_conditions() -> dict[str, Condition]:
    """Return ours and the peers. LangChain's is among them only if it is installed."""
    conditions: dict[str, Condition] = {
        "ours": our_context,
        "newest": partial(peer_context, keep_newest),
        "masked": partial(peer_context, mask_oldest),
    }
    if find_spec("langchain"):
        from remory.evaluation.langchain_peer import clear_tool_uses

        conditions[LANGCHAIN] = partial(peer_context, clear_tool_uses)
    return conditions


def measure_contexts(
    conversations: Iterable[Conversation],
    renderer: Renderer,
    conditions: Mapping[str, Condition],
    *,
    room: int,
    reporter: Reporter,
    limit: int | None = None,
    fifth: bool = True,
    other_rooms: Sequence[int] = (),
) -> dict[str, Any]:
    """Score each condition at each cut of the first `limit` runs that have one.

    `other_rooms` are tried at the same cuts, in first compactions, so that only the room differs.
    """
    reporter.say("Finding where to cut the runs.")
    cut_runs = _cut_runs(conversations, renderer, room, limit)
    cuts = [(run, cut) for run, its_cuts in cut_runs for cut in its_cuts]
    rooms = sorted({room, *other_rooms})
    trials = [Trial("first", each) for each in rooms]
    if fifth:
        trials.append(Trial("fifth", room))

    scores: dict[Trial, dict[str, list[Score]]] = {trial: defaultdict(list) for trial in trials}
    with reporter.step("Cuts", len(cuts)) as advance:
        for run, cut in cuts:
            for trial, positions in _possible_trials(trials, cut):
                for name, condition in conditions.items():
                    scores[trial][name].append(_score(condition, run, cut, positions, trial.room))
            advance("")

    tables = {trial: _table(by_condition) for trial, by_condition in scores.items()}
    return {
        "room": room,
        "tasks": len({run.task for run, _ in cut_runs}),
        "runs": len(cut_runs),
        "cuts": len(cuts),
        "first": tables[Trial("first", room)],
        "fifth": tables.get(Trial("fifth", room), {}),
        "by_room": {str(each): tables[Trial("first", each)] for each in rooms},
    }


def _cut_runs(
    conversations: Iterable[Conversation], renderer: Renderer, room: int, limit: int | None
) -> list[tuple[Run, list[Cut]]]:
    cut_runs = []
    uncut = []
    for conversation in conversations:
        run = Run(conversation, renderer)
        cuts = find_cuts(run, room)
        if cuts:
            cut_runs.append((run, cuts))
        else:
            uncut.append(run)
        if len(cut_runs) == limit:
            break
    if not cut_runs:
        raise InvalidInputError(_why_no_cuts(uncut, room))
    return cut_runs


def _why_no_cuts(runs: Sequence[Run], room: int) -> str:
    distances = [(tokens, run) for run in runs for tokens in run.turns().values()]
    if not distances:
        return "no run has a tool call or a command after its first turn, so nothing is needed"
    distances.sort(key=lambda distance: distance[0], reverse=True)
    problem = (
        f"no run has an action that needs something from its history at {FEWEST_ROOMS} to "
        f"{MOST_ROOMS} rooms ({FEWEST_ROOMS * room:,} to {MOST_ROOMS * room:,} tokens) past its "
        f"prefix; the furthest action is at {distances[0][0]:,} tokens"
    )
    for tokens, run in distances:
        other_room = tokens // FEWEST_ROOMS
        if other_room >= _SMALLEST_ROOM and find_cuts(run, other_room):
            return f"{problem}, and --room {other_room} would work"
    return f"{problem}, and no other room would work"


def _possible_trials(trials: Sequence[Trial], cut: Cut) -> Iterator[tuple[Trial, list[int]]]:
    """Yield each trial that the cut allows, with the positions at which it compacts."""
    for trial in trials:
        if trial.compaction == "first":
            yield trial, [cut.position]
        elif cut.earlier:
            yield trial, [*cut.earlier, cut.position]


def _score(condition: Condition, run: Run, cut: Cut, positions: list[int], room: int) -> Score:
    try:
        context = condition(run, positions, room)
    except BudgetError:
        # A refusal keeps nothing. To leave the cut out would flatter the condition.
        context = []
    text = readable_text(context)
    return Score(
        values=Tally(run.task, len(cut.needs.values_in(text)), len(cut.needs.values)),
        lines=Tally(run.task, len(cut.needs.lines_in(text)), len(cut.needs.lines)),
        room_used=run.room_used(context) / room if context else None,
    )


def _table(scores: Mapping[str, Sequence[Score]]) -> dict[str, dict[str, Any]]:
    return {name: _row(its_scores) for name, its_scores in scores.items()}


def _row(scores: Sequence[Score]) -> dict[str, Any]:
    used = [score.room_used for score in scores if score.room_used is not None]
    return {
        "contexts": len(scores),
        "values": share_of([score.values for score in scores]),
        "lines": share_of([score.lines for score in scores]),
        "values_per_cut": _mean_share([score.values for score in scores]),
        "lines_per_cut": _mean_share([score.lines for score in scores]),
        "room_used": {"mean": fmean(used), "least": min(used), "most": max(used)} if used else None,
        "over_budget": sum(share > 1 for share in used),
        "refused": len(scores) - len(used),
    }


def _mean_share(tallies: Sequence[Tally]) -> dict[str, Any]:
    """Count each cut once. In a share of all needs, one rewrite of a large file outweighs many."""
    needy = [each for each in tallies if each.whole]
    return share_of([Tally(each.cluster, each.part / each.whole, 1) for each in needy])
