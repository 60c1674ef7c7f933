"""Errands: requests that the agent carried out with its tools, and then reported on."""

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from remory.context.notes.step import Step
from remory.history.messages import Message, calls_of, text_of
from remory.history.speech import Utterance

_LONGEST_BRIEF_REPORT = 240


class Errand(NamedTuple):
    request_at: int
    report_at: int
    """The report directly follows the errand's last result."""

    def is_worth_keeping(self, history: Sequence[Message], in_ledger: Collection[int]) -> bool:
        """A brief report on a step that the ledger lists says what follows from that step."""
        is_brief = len(text_of(history[self.report_at])) <= _LONGEST_BRIEF_REPORT
        return is_brief and self.report_at - 1 in in_ledger


def errands_in(
    history: Sequence[Message], said: Sequence[Utterance], steps: Sequence[Step]
) -> list[Errand]:
    """Return the errands after which the user spoke again."""
    results = {step.position for step in steps}
    errands = []
    for request, following in pairwise(said):
        at = following.position - 1
        reply = history[at]
        is_statement = reply["role"] == "assistant" and "?" not in text_of(reply)
        if is_statement and not calls_of(reply) and at - 1 in results:
            errands.append(Errand(request.position, at))
    return errands
