"""The summary when no model writes one. It only says what was folded: the notes have the rest."""

import re

from remory.context.budget import Budget
from remory.context.fold import Fold, Marker
from remory.summary.task import SummaryTask

_FOLDED = "The notes below quote the raw history before message #{end}."
_OWN_SENTENCE = re.compile(re.escape(_FOLDED).replace(r"\{end\}", r"\d+"))
# Stored versions may hold a list of steps under this heading, which the notes would repeat.
_LIST_HEADING = "Excerpts from earlier steps, oldest first:"
_LISTED_STEP = re.compile(r"^- (?:Said: .*|.* -> .*)\n?", re.MULTILINE)


def summarise_extractively(task: SummaryTask) -> str:
    """Return the summary. An earlier one by a model or the caller is carried on above it."""
    earlier = written_part(task.previous or "")
    sentence = _FOLDED.format(end=task.end)
    return f"{earlier}\n\n{sentence}" if earlier else sentence


def written_part(summary: str) -> str:
    """Return what a model or the caller wrote of a summary, without what rules added."""
    if summary.startswith(_LIST_HEADING):
        summary = _LISTED_STEP.sub("", summary.removeprefix(_LIST_HEADING))
    return _OWN_SENTENCE.sub("", summary).strip()


def fold_by_rules(budget: Budget, marker: Marker, folded_until: int = 0) -> Fold:
    """Plan a whole context with no model: no soft tokens, and this summary."""
    draft = budget.draft(folded_until=folded_until, node_rows=0, summary="")
    fold = budget.add_summary(draft, _FOLDED.format(end=draft.fold.end), marker)
    return budget.fill(draft, fold, marker, 0)
