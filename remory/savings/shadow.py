"""For shadow mode: which values did the agent use that its context would not have had?"""

from remory.evaluation.needs import find_needs, readable_text
from remory.history.exchanges import all_exchanges
from remory.history.messages import Message
from remory.history.secrets import secret_masker
from remory.history.shorten import one_line
from remory.savings.calls import Lacked
from remory.store.version import StoredVersion

_LONGEST_VALUE = 200


def lacked_values(history: list[Message], memory: StoredVersion) -> tuple[int, list[Lacked]]:
    """Return how many values the latest reply's calls took from the history, and those lacked.

    Values are those of `remory eval --measure context`. A reply that was written before the memory
    was made is not judged by it.
    """
    manifest = memory.manifest
    replies = (at for at in reversed(range(len(history))) if history[at]["role"] == "assistant")
    at = next(replies, 0)
    if manifest.fold is None or at < manifest.history.count:
        return 0, []
    actions = [each.call for each in all_exchanges(history[at:])]
    start = manifest.fold.start
    needs = find_needs(actions, readable_text(history[:start]), readable_text(history[start:at]))
    if not needs.values:
        return 0, []
    kept = needs.values_in(readable_text(memory.context_of(history[:at])))
    missing = [value for value in needs.values if value not in kept]
    if not missing:
        return len(needs.values), []
    mask = secret_masker(history)
    return len(needs.values), [
        Lacked(value=one_line(mask(value), _LONGEST_VALUE), position=at, version=memory.version)
        for value in missing
    ]
