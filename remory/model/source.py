"""What a compaction reads: new history, the session's earlier memory, and sub-agents' memories."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor

from remory.envelopes import PromptLayout
from remory.errors import InvalidInputError
from remory.model.actor import Actor
from remory.model.config import CheckpointConfig
from remory.model.tokens import Tokens

MAX_BRANCHES = 16


@dataclass(frozen=True)
class SoftMemory:
    """A summary with the soft tokens that go with it."""

    summary_ids: Sequence[int]
    rows: Tensor
    node_depths: Sequence[int]

    def in_envelopes(self, layout: PromptLayout) -> Tokens:
        """Return the summary and the soft tokens as the actor reads them in a prompt."""
        ids, start = layout.wrap(self.summary_ids, len(self.rows))
        return Tokens(ids, ((start, self.rows),))


@dataclass(frozen=True, kw_only=True)
class Source:
    """The input of one compaction."""

    tokens: Tokens
    """What is cut into blocks."""
    block_input_depths: tuple[int, ...]
    lead: Tokens
    """What the actor reads between the prefix and `tokens`, without it being compressed."""
    kept_nodes: Sequence[Tensor] = ()
    """The earlier memory's nodes, for a variant that keeps them as leaves."""
    kept_depths: Sequence[int] = ()


def build_source(
    config: CheckpointConfig,
    actor: Actor,
    history_ids: Sequence[int],
    previous: SoftMemory | None,
    branches: Sequence[SoftMemory],
) -> Source:
    """Check a compaction's inputs, and lay them out in the order that the actor reads them."""
    memories = [previous, *branches] if previous else branches
    check_inputs(config, actor, history_ids, memories, branches)
    history = Tokens(history_ids)
    if previous and config.keeps_frontier:
        return Source(
            tokens=history,
            block_input_depths=_input_depths(config, history, []),
            lead=Tokens([config.layout.placeholder] * len(previous.rows), ((0, previous.rows),)),
            kept_nodes=previous.rows.split(config.node_rows),
            kept_depths=previous.node_depths,
        )
    tokens = previous.in_envelopes(config.layout) + history if previous else history
    for branch in branches:
        tokens += branch.in_envelopes(config.layout)
    depths = _input_depths(config, tokens, memories)
    return Source(tokens=tokens, block_input_depths=depths, lead=Tokens([]))


def check_ids(what: str, ids: Sequence[int], actor: Actor) -> None:
    """Refuse an empty list, and ids outside the actor's vocabulary.

    On a GPU such an id is a device assertion, which breaks the process for every later request.
    """
    if not ids:
        raise InvalidInputError(f"{what} is empty")
    if min(ids) < 0 or max(ids) >= actor.vocabulary_size:
        raise InvalidInputError(f"{what} has a token id outside 0..{actor.vocabulary_size - 1}")


def check_rows(rows: Tensor, actor: Actor) -> None:
    """Refuse soft tokens that are not finite, or not as wide as the actor."""
    if rows.ndim != 2 or rows.shape[1] != actor.width:
        raise InvalidInputError(
            f"soft tokens must have the shape [n, {actor.width}], got {list(rows.shape)}"
        )
    if not rows.isfinite().all():
        raise InvalidInputError("the soft tokens hold NaN or infinite values")


def check_inputs(
    config: CheckpointConfig,
    actor: Actor,
    history_ids: Sequence[int],
    memories: Sequence[SoftMemory],
    branches: Sequence[SoftMemory],
) -> None:
    """Refuse a history or `memories`, of which `branches` are the sub-agents', that are unsound."""
    if history_ids or not memories:
        check_ids("the history", history_ids, actor)
    if branches and config.keeps_frontier:
        raise InvalidInputError("variant G cannot fold sub-agents' memories")
    if len(branches) > MAX_BRANCHES:
        raise InvalidInputError(
            f"at most {MAX_BRANCHES} sub-agents can be folded at once, got {len(branches)}"
        )
    for memory in memories:
        check_ids("an earlier memory's summary", memory.summary_ids, actor)
        check_rows(memory.rows, actor)
        expected_rows = len(memory.node_depths) * config.node_rows
        if min(memory.node_depths, default=0) < 1 or len(memory.rows) != expected_rows:
            raise InvalidInputError(
                f"an earlier memory needs one positive depth for each {config.node_rows} rows, "
                f"got {len(memory.node_depths)} depths for {len(memory.rows)} rows"
            )
    for one, other in combinations(branches, 2):
        if list(one.summary_ids) == list(other.summary_ids) and torch.equal(one.rows, other.rows):
            raise InvalidInputError("the same sub-agent's memory was given twice")


def _input_depths(
    config: CheckpointConfig, tokens: Tokens, memories: Sequence[SoftMemory]
) -> tuple[int, ...]:
    """Return the greatest depth among each block's soft rows, or 0 for a block of plain text."""
    depths = [0] * math.ceil(len(tokens) / config.block_tokens)
    for (start, _), memory in zip(tokens.soft, memories, strict=True):
        for node, depth in enumerate(memory.node_depths):
            first_row = start + node * config.node_rows
            last_row = first_row + config.node_rows - 1
            # A node is shorter than a block, so it touches two at most.
            for block in (first_row // config.block_tokens, last_row // config.block_tokens):
                depths[block] = max(depths[block], depth)
    return tuple(depths)
