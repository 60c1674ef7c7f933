"""What a new version adds to its session's counters."""

from collections import Counter
from collections.abc import Sequence

from remory.history.messages import Message
from remory.ledger.repeats import count_repeats
from remory.store.records import Manifest, Tally


def tally_of(
    history: Sequence[Message],
    chain: Sequence[str],
    newest: Manifest | None,
    parent: Manifest | None,
    *,
    is_folded: bool,
    summary_tokens: int,
    encoder_tokens: int,
) -> Tally:
    """`newest` is the session's last version, and `parent` the one that the new one builds on."""
    # Calls that an earlier version has counted are not counted again.
    start = parent.covers.count if parent else 0
    if newest and list(chain[newest.history.count :][:1]) == [newest.history.chain]:
        start = newest.history.count
    repeats = count_repeats(history, start)

    phase = "after" if parent and parent.fold else "before"
    added = {f"{phase}_{name}": count for name, count in repeats.model_dump().items()}
    added |= {
        "compactions": int(is_folded),
        "summary_tokens": summary_tokens,
        "encoder_tokens": encoder_tokens,
    }
    totals = Counter(newest.tally.totals if newest and newest.tally else {})
    totals.update(added)
    return Tally(added=added, totals=totals)
