"""Summaries that the frozen actor writes itself."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from remory.envelopes import PromptLayout
from remory.summary.checks import check_written_summary
from remory.summary.task import SummaryTask, summarise_in_windows


@dataclass(frozen=True, kw_only=True)
class ActorSummariser:
    """Asks the actor for a summary, in a turn that follows the history."""

    generate: Callable[[list[int], int], tuple[list[int], bool]]
    """Takes a prompt and a length limit. Returns the greedy reply, and whether the actor ended it
    itself."""
    layout: PromptLayout
    context_tokens: int
    max_tokens: int
    suffix_ids: Sequence[int] | None = None
    """The checkpoint's own request for a summary."""
    in_one_pass: Callable[[list[int], int], tuple[list[int], bool] | None] | None = None
    """Like `generate`, but takes only the request, for a caller that has the rest of the prompt.
    Returns None if that prompt is too long."""

    def __call__(self, task: SummaryTask) -> str:
        prefix = task.prefix
        renderer = prefix.renderer
        max_tokens = min(self.max_tokens, self.context_tokens // 4)
        request = self._request_ids(task)

        def opening(previous: str | None) -> list[int]:
            if not previous:
                return prefix.ids
            envelope, _ = self.layout.wrap(renderer.encode(previous), 0)
            return prefix.ids + envelope

        def room(previous: str | None) -> int:
            return self.context_tokens - len(opening(previous)) - len(request) - max_tokens

        def checked(reply_ids: list[int], finished: bool) -> str:
            reply = renderer.decode(reply_ids)
            # Where the prompt opens a thought, a reply that never closes it has only been thinking.
            if renderer.decode(request).rstrip().endswith("<think>"):
                reply = "<think>" + reply
            return check_written_summary(reply, finished=finished)

        def summarise(previous: str | None, window: Sequence[int]) -> str:
            reply_ids, finished = self.generate([*opening(previous), *window, *request], max_tokens)
            return checked(reply_ids, finished)

        if self.in_one_pass:
            generated = self.in_one_pass(request, max_tokens)
            if generated:
                return checked(*generated)
        return summarise_in_windows(prefix.ids_after(task.messages), task.previous, room, summarise)

    def _request_ids(self, task: SummaryTask) -> list[int]:
        if self.suffix_ids:
            return list(self.suffix_ids)
        turn = {"role": "user", "content": task.prompt}
        return task.prefix.without_thinking().ids_after([turn], for_reply=True)
