"""From each example's scores to means and intervals."""

from collections.abc import Sequence
from typing import Any

from remory.evaluation.conditions import CONDITIONS, CONTROLS, MEASURES, OPENING_TOKENS, Score
from remory.evaluation.intervals import Tally, clustered_interval, share_of
from remory.evaluation.summhay import NUMBERS, Mark
from remory.evaluation.values import OUTCOMES, ValueMark


def summarise(scores: Sequence[Score]) -> dict[str, Any]:
    """Return each condition's means, and the memory's lead over each control.

    The measures are means over target tokens. Positions are a mean over examples.
    """
    tasks = [score.task for score in scores]
    counts = [score.num_targets for score in scores]
    means = {}
    for measure in MEASURES:
        totals = {name: sum(score.sums[name][measure] for score in scores) for name in CONDITIONS}
        means[measure] = {name: total / sum(counts) for name, total in totals.items()}
    positions = {
        name: sum(score.positions[name] for score in scores) / len(scores) for name in CONDITIONS
    }

    kl = means["kl"]
    advantage = {}
    for control in CONTROLS:
        leads = [score.sums[control]["kl"] - score.sums["memory"]["kl"] for score in scores]
        advantage[control] = {
            "mean": kl[control] - kl["memory"],
            "ci95": clustered_interval(tasks, leads, counts),
        }
    return {
        "examples": len(scores),
        "tasks": len(set(tasks)),
        "targets": sum(counts),
        **means,
        "positions": positions,
        "gap_closed": _gap_closed(kl),
        "advantage": advantage,
        "first_48": _in_openings(scores),
    }


def _gap_closed(kl: dict[str, float]) -> float | None:
    return 1 - kl["memory"] / kl["summary"] if kl["summary"] else None


def _in_openings(scores: Sequence[Score]) -> dict[str, Any]:
    """Tell how much of the memory's gain over `summary` lies in the replies' openings."""
    openings = {name: sum(score.opening_kl[name] for score in scores) for name in CONDITIONS}
    wholes = {name: sum(score.sums[name]["kl"] for score in scores) for name in CONDITIONS}
    later = {name: wholes[name] - openings[name] for name in CONDITIONS}
    gain = wholes["summary"] - wholes["memory"]
    num_in_openings = sum(min(score.num_targets, OPENING_TOKENS) for score in scores)
    return {
        "share_of_targets": num_in_openings / sum(score.num_targets for score in scores),
        "share_of_gain": (openings["summary"] - openings["memory"]) / gain if gain > 0 else None,
        "gap_closed": _gap_closed(openings),
        "gap_closed_later": _gap_closed(later),
    }


def summarise_values(scores: Sequence[Score]) -> dict[str, Any] | None:
    """Return the share of the values with each outcome, by condition, or None if there are none."""
    marks = [(score.task, mark) for score in scores for mark in score.values]
    if not marks:
        return None
    labels = sorted({label for _, mark in marks for label in mark.labels})
    parts = {
        label: _outcomes([each for each in marks if label in each[1].labels]) for label in labels
    }
    return _outcomes(marks) | {"parts": parts}


def _outcomes(marks: Sequence[tuple[str, ValueMark]]) -> dict[str, Any]:
    shares = {
        outcome: {
            name: sum(mark.outcomes[name] == outcome for _, mark in marks) / len(marks)
            for name in CONDITIONS
        }
        for outcome in OUTCOMES
    }
    advantage = {}
    for control in CONTROLS:
        lead = share_of(
            [
                Tally(task, mark.is_right("memory") - mark.is_right(control), 1)
                for task, mark in marks
            ]
        )
        advantage[control] = {"mean": lead["share"], "ci95": lead["ci95"]}
    return {
        "values": len(marks),
        "tasks": len({task for task, _ in marks}),
        **shares,
        "advantage": advantage,
    }


def with_breakdowns(scores: Sequence[Score]) -> dict[str, Any]:
    """Summarise all of the scores, then first and later compactions apart, then each file."""
    compactions: dict[str, list[Score]] = {}
    files: dict[str, list[Score]] = {}
    for score in scores:
        compactions.setdefault("later" if score.is_later else "first", []).append(score)
        files.setdefault(score.file, []).append(score)
    return summarise(scores) | {
        "by_compaction": {name: summarise(part) for name, part in compactions.items()},
        "by_file": {name: summarise(part) for name, part in sorted(files.items())},
    }


def summarise_marks(marks: Sequence[Mark]) -> dict[str, Any]:
    """Return each condition's mean loss and accuracy on the SummHay probe."""
    count = len(marks)
    tasks = [mark.task for mark in marks]
    nll = {}
    intervals = {}
    accuracy = {}
    for name in CONDITIONS:
        losses = [mark.nll[name] for mark in marks]
        nll[name] = sum(losses) / count
        intervals[name] = clustered_interval(tasks, losses, [1] * count)
        accuracy[name] = sum(mark.is_right[name] for mark in marks) / count
    return {
        "questions": count,
        "documents": len(NUMBERS),
        "nll": nll,
        "nll_ci95": intervals,
        "accuracy": accuracy,
    }
