"""Reading the kinds of an actor's tokens from its tokenizer."""

from torch import Tensor

from remory.context.render import Renderer
from remory.model.packing.kinds import kinds_table


def vocabulary_kinds(renderer: Renderer, vocabulary_size: int) -> Tensor:
    """Return the table that a new `packs` network is given."""
    # Some tokenizers drop a leading space, so each token is spelled after another.
    anchor = renderer.encode("a")
    num_skipped = len(renderer.decode(anchor))
    num_known = min(vocabulary_size, len(renderer.tokenizer))
    spellings = [renderer.decode([*anchor, token])[num_skipped:] for token in range(num_known)]
    # An actor's embedding table may be longer than its tokenizer's vocabulary.
    spellings += [""] * (vocabulary_size - num_known)
    added = renderer.tokenizer.added_tokens_decoder
    return kinds_table(spellings, {token for token, each in added.items() if each.special})
