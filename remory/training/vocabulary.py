"""Reading the kinds of an actor's tokens from its tokenizer, and from the training text."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice

from torch import Tensor

from remory.context.render import Renderer
from remory.model.packing.kinds import kinds_table

_COMMON_TOKENS = 128
_TEXTS_COUNTED = 200
_TOKENS_COUNTED_IN_TEXT = 4096
"""So that a few very long runs do not decide what is common."""


def vocabulary_kinds(
    renderer: Renderer, vocabulary_size: int, texts: Iterable[Sequence[int]]
) -> Tensor:
    """Return the table that a new `packs` network is given. `texts` are what it will learn from."""
    # Some tokenizers drop a leading space, so each token is spelled after another.
    anchor = renderer.encode("a")
    num_skipped = len(renderer.decode(anchor))
    num_known = min(vocabulary_size, len(renderer.tokenizer))
    spellings = [renderer.decode([*anchor, token])[num_skipped:] for token in range(num_known)]
    # An actor's embedding table may be longer than its tokenizer's vocabulary.
    spellings += [""] * (vocabulary_size - num_known)
    added = renderer.tokenizer.added_tokens_decoder
    control_ids = {token for token, each in added.items() if each.special}
    return kinds_table(spellings, control_ids, _common_ids(texts))


def _common_ids(texts: Iterable[Sequence[int]]) -> set[int]:
    counts: Counter[int] = Counter()
    for text in islice(texts, _TEXTS_COUNTED):
        counts.update(text[:_TOKENS_COUNTED_IN_TEXT])
    return {token for token, _ in counts.most_common(_COMMON_TOKENS)}
