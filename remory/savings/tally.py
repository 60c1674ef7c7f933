"""What a new version adds to its session's counters."""

from collections import Counter
from collections.abc import Sequence

from remory.hashing import hash_json
from remory.history.messages import Message, text_of
from remory.ledger.repeats import count_repeats
from remory.store.records import Manifest, Tally


def tally_of(
    history: Sequence[Message],
    newest: Manifest | None,
    earlier: Tally | None,
    *,
    is_folded: bool,
    summary_tokens: int,
    encoder_tokens: int,
) -> Tally:
    """`earlier` is the last tally, which is `newest`'s unless an earlier release made that.

    No call counts twice, whatever changes in the prefix. So after a rewind, calls count again only
    once the history has regained its length.
    """
    first_turn = next((message for message in history if message["role"] == "user"), {})
    task = hash_json(text_of(first_turn))[:16]
    start = newest.history.count if newest else 0
    if earlier and earlier.task:
        start = earlier.counted_until if earlier.task == task else 0
    totals = Counter(earlier.totals if earlier else {})

    phase = "after" if totals["compactions"] or (newest and newest.fold) else "before"
    repeats = count_repeats(history, start)
    added = {f"{phase}_{name}": count for name, count in repeats.model_dump().items()}
    added |= {
        "compactions": int(is_folded),
        "summary_tokens": summary_tokens,
        "encoder_tokens": encoder_tokens,
    }
    totals.update(added)
    return Tally(added=added, totals=totals, task=task, counted_until=max(start, len(history)))
