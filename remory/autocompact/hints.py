"""What a session's earlier calls have shown of how the model's server counts tokens.

Workers count with the actor's tokenizer, which need not be the model's. So a budget in the server's
tokens has to be converted before a worker gets it.
"""

import re
from dataclasses import dataclass

from remory.autocompact.sizes import Count, Size

# From a worker's `BudgetError`. Job records hold only its text.
_STATED_FIXED = re.compile(r"and framing take ([0-9]{1,9}) tokens")
_LEAST_DIFFERENCE = 0.1
"""A smaller share may be no more than the estimate's error."""


@dataclass
class Hints:
    count: Count | None = None
    context_tokens: int | None = None
    token_ratio: float = 1
    """The server's count of a context over the worker's, if the server's is the higher."""
    overcount: int = 0
    """The worker's count of a context less the server's, if the worker's is the higher. It is not a
    ratio, since often only the system prompt is in a script that the actor spells out in bytes."""
    has_costly_prefix: bool = False
    """Whether a budget has proved too small for the system prompt and the tools."""
    workers_fixed: int = 0
    """The worker's count of those, if it has stated one."""
    fixed_estimate: int = 0
    """The upper bound of their estimate."""
    fixed_overestimate: int = 0
    """By how much that bound is known to be too high."""

    def note_fixed(self, estimated: Size) -> None:
        """Forget what was learned of a system prompt and tools that have since changed much."""
        if abs(estimated.most - self.fixed_estimate) > self.fixed_estimate * _LEAST_DIFFERENCE:
            self.fixed_estimate = estimated.most
            self.workers_fixed = 0
            self.fixed_overestimate = 0
            self.overcount = 0

    def fixed_tokens(self, estimated: Size) -> int:
        """Return the server's likely count of the system prompt and the tools."""
        # The upper bound is about twice the truth, and a context would fill the difference.
        guess = estimated.most if self.has_costly_prefix else estimated.likely
        most = max(estimated.least, estimated.most - self.fixed_overestimate)
        return min(guess, most, self.workers_fixed or most)

    def workers_budget(self, budget: int, fixed: int, share: float) -> int:
        """Convert a budget in the server's tokens. Only `share` of what can shrink is given."""
        compactable = max(0, budget - fixed)
        kept = int(compactable * share / self.token_ratio)
        converted = budget - compactable + kept + int(self.overcount * share)
        return max(1, converted, self.workers_fixed + kept)

    def note_prompt(self, counted: int, fixed: Size, least_of_rest: int) -> None:
        """Learn from the server's count of any prompt, which bounds that of its fixed part."""
        overestimate = fixed.most - (counted - least_of_rest)
        self.fixed_overestimate = max(self.fixed_overestimate, overestimate)

    def note_context(self, counted: int, by_worker: int, added: Size) -> None:
        """Learn from the server's count of a worker's context and of what was added to it."""
        self.token_ratio = max(1, counted / (by_worker + added.most))
        # What was added is only estimated, so this is a range, and it may hold the last value.
        least = by_worker + added.least - counted
        most = by_worker + added.most - counted
        if least > max(self.overcount, by_worker * _LEAST_DIFFERENCE):
            self.overcount = least
        elif most < self.overcount:
            self.overcount = max(0, least)

    def note_budget_error(self, message: str) -> bool:
        """Learn from a budget that was too small. Return whether the next one will be larger."""
        found = _STATED_FIXED.search(message)
        stated = int(found[1]) if found else self.workers_fixed
        is_news = not self.has_costly_prefix or stated > self.workers_fixed
        self.has_costly_prefix = True
        self.workers_fixed = stated
        return is_news
