"""What a summariser is given, and reading that in windows when it is too long to read at once."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from remory.context.render import Prefix
from remory.history.messages import Message
from remory.summary.checks import UnusableSummaryError

_PROMPT = (
    "Stop working for a moment. The conversation above is about to be replaced by your summary of "
    "it, and you will go on from that summary alone. Say what has been done, what failed and why, "
    "what was decided, and what is left. Keep names, paths, ids and numbers exact, and keep "
    "whatever still matters from an earlier checkpoint. Write at most {words} words, and nothing "
    "but the summary."
)
_MIN_WINDOW_TOKENS = 64


@dataclass(frozen=True, kw_only=True)
class SummaryTask:
    """A request to summarise the messages from `start` up to `end`, building on `previous`."""

    prefix: Prefix
    history: list[Message]
    """The raw history, as text only."""
    start: int
    end: int
    previous: str | None
    """The summary of what was folded before `start`."""
    target_tokens: int
    checkpoint_prompt: str | None = None

    @property
    def messages(self) -> list[Message]:
        return self.history[self.start : self.end]

    @property
    def prompt(self) -> str:
        """The request for a summary.

        It is the checkpoint's own where it has one, since its network was trained on the summaries
        that this gives.
        """
        return self.checkpoint_prompt or _PROMPT.format(words=max(10, self.target_tokens // 2))


def summarise_in_windows(
    ids: Sequence[int],
    previous: str | None,
    room: Callable[[str | None], int],
    summarise: Callable[[str | None, Sequence[int]], str],
) -> str:
    """Summarise `ids` a window at a time, each after the summary so far.

    `room` takes that summary, and returns how many tokens it leaves for the window.
    """
    summary = previous
    position = 0
    while True:
        size = room(summary)
        if size < min(_MIN_WINDOW_TOKENS, len(ids) - position):
            raise UnusableSummaryError(
                "the model's context has no room for the history beside a summary"
            )
        summary = summarise(summary, ids[position : position + size])
        position += size
        if position >= len(ids):
            return summary
