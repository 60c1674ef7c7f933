"""Where a summary and its soft tokens sit in the actor's prompt."""

from collections.abc import Sequence
from dataclasses import dataclass

SUMMARY_HEADING = "Context checkpoint:\n"
MEMORY_HEADING = "Residual context memory:\n"


@dataclass(frozen=True, kw_only=True)
class PromptLayout:
    """A checkpoint's envelopes: the token ids that go around a summary and its soft tokens."""

    summary_before: tuple[int, ...]
    summary_after: tuple[int, ...]
    memory_before: tuple[int, ...]
    memory_after: tuple[int, ...]
    placeholder: int
    """Holds a soft token's place among the ids. Its embedding is replaced."""

    def wrap(self, summary_ids: Sequence[int], num_soft_tokens: int) -> tuple[list[int], int]:
        """Return the ids of a summary and its memory, and the index of the first soft token."""
        summary = [*self.summary_before, *summary_ids, *self.summary_after]
        if not num_soft_tokens:
            return summary, len(summary)
        memory = [*self.memory_before, *[self.placeholder] * num_soft_tokens, *self.memory_after]
        return summary + memory, len(summary) + len(self.memory_before)

    @property
    def memory_overhead(self) -> int:
        return len(self.memory_before) + len(self.memory_after)
