"""Summarising a history that is longer than the summariser's context, one window after another."""

from collections.abc import Callable, Sequence

from remory.summary.checks import UnusableSummaryError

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
