"""From each example's scores to means and intervals."""

from collections.abc import Sequence
from typing import Any

from remory.evaluation.conditions import CONDITIONS, CONTROLS, MEASURES, Score
from remory.evaluation.intervals import clustered_interval
from remory.evaluation.summhay import NUMBERS, Mark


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
        "gap_closed": 1 - kl["memory"] / kl["summary"] if kl["summary"] else None,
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
