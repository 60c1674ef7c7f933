"""The context that our planner makes with no services: text only, with the summary by rules."""

from collections.abc import Sequence

from remory.context.budget import Budget
from remory.context.fold import Fold, Marker
from remory.evaluation.cuts import Run
from remory.history.messages import Message
from remory.summary.extractive import fold_by_rules

_MARKER = Marker.of("evaluation", "context", 1, "")


def our_context(run: Run, positions: Sequence[int], room: int) -> list[Message]:
    """Compact at each position in turn, building on the one before, and return the last context."""
    fold = None
    for position in positions:
        fold = plan_fold(run, run.messages[:position], run.prefix_tokens + room, fold)
    history = run.messages[: positions[-1]]
    return fold.context(history, _MARKER) if fold else history


def plan_fold(run: Run, history: list[Message], tokens: int, parent: Fold | None) -> Fold | None:
    """Plan one compaction as a worker does. Return None if the history fits as it is."""
    budget = Budget(tokens, history, run.tools, run.renderer, run.renderer.derive_layout())
    if budget.history_fits:
        return None
    return fold_by_rules(budget, _MARKER, parent.end if parent else 0)
