"""What a summariser is given, and reading it in windows if it is longer than the summariser's context."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from remory.context.render import Prefix
from remory.history.messages import Message
from remory.summary.checks import UnusableSummaryError

_PROMPT = (
    "Stop working for a moment. The conversation above is about to be replaced by your summary of it, and you "
    "will go on from that summary alone. Say what has been done, what failed and why, what was decided, and what "
    "is left. Keep names, paths, ids and numbers exact, and keep whatever still matters from an earlier "
    "checkpoint. Write at most {words} words, and nothing but the summary."
)


@dataclass(frozen=True, kw_only=True)
class SummaryTask:
    prefix: Prefix
    history: list[Message]
    """The raw history, as text only."""
    start: int
    end: int
    """The messages from `start` up to `end` are new since `previous`."""
    previous: str | None
    target_tokens: int
    checkpoint_prompt: str | None = None

    @property
    def messages(self) -> list[Message]:
        return self.history[self.start : self.end]

    @property
    def prompt(self) -> str:
        """The checkpoint's own where it has one, since its network was trained on those summaries."""
        return self.checkpoint_prompt or _PROMPT.format(words=max(10, self.target_tokens // 2))


_MIN_WINDOW_TOKENS = 64


def summarise_in_windows(
    ids: Sequence[int],
    previous: str | None,
    room: Callable[[str | None], int],
    summarise: Callable[[str | None, Sequence[int]], str],
) -> str:
    """Each window is read after the summary so far, and `room` says how many tokens that leaves it."""
    position, summary = 0, previous
    while True:
        size = room(summary)
        if size < min(_MIN_WINDOW_TOKENS, len(ids) - position):
            raise UnusableSummaryError("the model's context has no room for the history beside a summary")
        summary = summarise(summary, ids[position : position + size])
        position += size
        if position >= len(ids):
            return summary
