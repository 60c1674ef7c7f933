"""The agent measure's tasks for an actor that is too small to act.

It is scored by how likely it finds the right next call, with soft tokens and with text alone.
"""

from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any

from remory.evaluation.agent.tasks import Task
from remory.evaluation.conditions import CONDITIONS
from remory.evaluation.intervals import mean_of
from remory.evaluation.run import Evaluation
from remory.training.conversations import Conversation

_NAMES = {"text_only": "text"}
"""Where the agent measure has another name for a condition."""


def score_next_calls(evaluation: Evaluation, tasks: Sequence[Task]) -> dict[str, Any]:
    """Return the right call's negative log-likelihood, in nats for the whole call."""
    cases = [(_with_right_call(task), len(task.compact_at)) for task in tasks]
    scores = evaluation.last_turns(cases)
    nll = {
        _NAMES.get(name, name): [score.sums[name]["nll"] for score in scores] for name in CONDITIONS
    }
    leads = {
        name: mean_of([theirs - ours for theirs, ours in zip(values, nll["memory"], strict=True)])
        for name, values in nll.items()
        if name != "memory"
    }
    means = {name: fmean(values) for name, values in nll.items()}
    return {"tasks": len(scores), "nll": means, "advantage": leads}


def _with_right_call(task: Task) -> Conversation:
    call = task.scenario.right_action.as_call("next00000")
    reply = {"role": "assistant", "content": "", "tool_calls": [call]}
    messages = [*task.history, reply]
    return Conversation(
        task=task.name, source="agent", file=Path(task.family), messages=messages, tools=task.tools
    )
