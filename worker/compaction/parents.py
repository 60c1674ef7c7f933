"""Finding the earlier versions that a compaction goes on from."""

from collections.abc import Iterable
from typing import NamedTuple

from remory.context.budget import Budget
from remory.history.messages import Message
from remory.store.flags import with_flags
from remory.store.records import Manifest
from remory.summary.extractive import written_part
from worker.compaction.stage_results import Input


class Parents(NamedTuple):
    """Both were made of a beginning of this history. They are usually one version."""

    of_rows: Manifest | None
    """The newest that the same model made, after the same prefix."""
    of_summary: Manifest | None
    """A newer one, if it has a written summary, and otherwise the same.

    Text outlasts a change of model or tools, and a caller's summary is in no raw history.
    """


def find_parents(
    given: Input, newest_first: Iterable[Manifest], fingerprint: str, budget: Budget
) -> Parents:
    of_summary = None
    for manifest in newest_first:
        if not _begins_history(manifest, given, budget):
            continue
        if manifest.fingerprint == fingerprint:
            return Parents(manifest, of_summary or manifest)
        if of_summary is None and _has_written_summary(manifest):
            of_summary = manifest
    return Parents(None, of_summary)


def _begins_history(manifest: Manifest, given: Input, budget: Budget) -> bool:
    covers = manifest.covers
    return (
        covers.count <= len(given.history)
        and given.chain[covers.count] == covers.chain
        and budget.can_cut_at(covers.count)
        and not _was_corrected(manifest, given.history)
    )


def _was_corrected(manifest: Manifest, history: list[Message]) -> bool:
    """Tell whether that version's summary and soft tokens were made from other flags."""
    flags = manifest.history.flags
    covered = history[: manifest.covers.count]
    return flags is not None and with_flags(covered, flags) != covered


def _has_written_summary(manifest: Manifest) -> bool:
    """Tell whether a caller or a model wrote any of it. What rules write is simply made again."""
    if manifest.fold is None or manifest.summary_source is None:
        return False
    return bool(written_part(manifest.fold.written_summary))
