"""Summaries that the frozen actor writes itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from remory.envelopes import PromptLayout
from remory.summary.checks import check_written_summary
from remory.summary.task import SummaryTask, summarise_in_windows


@dataclass(frozen=True, kw_only=True)
class ActorSummariser:
    generate: Callable[[list[int], int], tuple[list[int], bool]]
    """From a prompt and a length limit to greedy text, and whether the actor ended it itself."""
    layout: PromptLayout
    context_tokens: int
    max_tokens: int
    suffix_ids: Sequence[int] | None = None
    """The checkpoint's own request for a summary."""
    in_one_pass: Callable[[list[int], int], tuple[list[int], bool] | None] | None = None
    """Like `generate`, from the request alone, for a caller that has the rest. None if that is too long."""

    def __call__(self, task: SummaryTask) -> str:
        prefix, renderer = task.prefix, task.prefix.renderer
        max_tokens = min(self.max_tokens, self.context_tokens // 4)
        request = [{"role": "user", "content": task.prompt}]
        suffix = list(self.suffix_ids or prefix.ids_after(request, for_reply=True, enable_thinking=False))

        def opening(previous: str | None) -> list[int]:
            return prefix.ids + (self.layout.wrap(renderer.encode(previous), 0)[0] if previous else [])

        def room(previous: str | None) -> int:
            return self.context_tokens - len(opening(previous)) - len(suffix) - max_tokens

        def text_of(written: list[int], finished: bool) -> str:
            # Where the prompt opens a thought, a reply that never closes it has only been thinking.
            opened = "<think>" if renderer.decode(suffix).rstrip().endswith("<think>") else ""
            return check_written_summary(opened + renderer.decode(written), finished=finished)

        def summarise(previous: str | None, window: Sequence[int]) -> str:
            return text_of(*self.generate([*opening(previous), *window, *suffix], max_tokens))

        if self.in_one_pass and (reply := self.in_one_pass(suffix, max_tokens)):
            return text_of(*reply)
        return summarise_in_windows(prefix.ids_after(task.messages), task.previous, room, summarise)
