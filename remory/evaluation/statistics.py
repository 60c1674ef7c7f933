"""From each example's scores to means and intervals."""

from collections.abc import Sequence
from typing import Any

from remory.evaluation.conditions import CONDITIONS, CONTROLS, MEASURES, Score
from remory.evaluation.intervals import clustered_interval
from remory.evaluation.summhay import NUMBERS, Mark


def summarise(scores: Sequence[Score]) -> dict[str, Any]:
    """Measures are means over target tokens; positions, over examples."""
    tasks, counts = [each.task for each in scores], [each.num_targets for each in scores]
    means = {
        measure: {name: sum(each.sums[name][measure] for each in scores) / sum(counts) for name in CONDITIONS}
        for measure in MEASURES
    }
    kl = means["kl"]
    return {
        "examples": len(scores),
        "tasks": len(set(tasks)),
        "targets": sum(counts),
        **means,
        "positions": {name: sum(each.positions[name] for each in scores) / len(scores) for name in CONDITIONS},
        "gap_closed": 1 - kl["memory"] / kl["summary"] if kl["summary"] else None,
        "advantage": {
            control: {
                "mean": kl[control] - kl["memory"],
                "ci95": clustered_interval(
                    tasks, [each.sums[control]["kl"] - each.sums["memory"]["kl"] for each in scores], counts
                ),
            }
            for control in CONTROLS
        },
    }


def with_breakdowns(scores: Sequence[Score]) -> dict[str, Any]:
    compactions: dict[str, list[Score]] = {}
    files: dict[str, list[Score]] = {}
    for each in scores:
        compactions.setdefault("later" if each.is_later else "first", []).append(each)
        files.setdefault(each.file, []).append(each)
    return summarise(scores) | {
        "by_compaction": {name: summarise(part) for name, part in compactions.items()},
        "by_file": {name: summarise(part) for name, part in sorted(files.items())},
    }


def summarise_marks(marks: Sequence[Mark]) -> dict[str, Any]:
    tasks, count = [each.task for each in marks], len(marks)
    losses = {name: [each.nll[name] for each in marks] for name in CONDITIONS}
    return {
        "questions": count,
        "documents": len(NUMBERS),
        "nll": {name: sum(each) / count for name, each in losses.items()},
        "nll_ci95": {name: clustered_interval(tasks, each, [1] * count) for name, each in losses.items()},
        "accuracy": {name: sum(each.is_right[name] for each in marks) / count for name in CONDITIONS},
    }
