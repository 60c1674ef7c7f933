"""One compaction: token ids and earlier memories in, soft tokens out.

The source is cut into blocks, and the network compresses each block into a node of soft tokens. If
the nodes exceed the budget, runs of them are compressed again into parents. The nodes that are left
are the frontier, and their rows are the memory.
"""

import copy
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch
from torch import Tensor

from remory.errors import InvalidInputError
from remory.model.actor import Actor, BeforeStep
from remory.model.checkpoint import Checkpoint
from remory.model.hierarchy import Hierarchy, plan_hierarchy
from remory.model.layers import KeysValues
from remory.model.loading import check_fit
from remory.model.network import MemoryNetwork
from remory.model.source import SoftMemory, Source, build_source, check_ids
from remory.model.state import ActorState
from remory.model.tokens import Tokens

ReadPrefix = Callable[[Sequence[int]], ActorState]
"""Returns the actor's state after a prefix, perhaps from a cache. The encoder never changes it."""


@dataclass(frozen=True, kw_only=True)
class Encoding:
    """A compaction's memory, and how it was made."""

    memory: SoftMemory
    source_tokens: int
    block_input_depths: tuple[int, ...] = ()
    # Each of the rest marks a departure from the published method, which would fail instead.
    num_windows: int = 1
    merged_short_runs: bool = False
    prefix_tokens_skipped: int = 0


@dataclass(frozen=True)
class WrittenSummary:
    ids: list[int]
    finished: bool
    """Whether the actor ended the summary itself."""
    blocks: list[Tensor]
    """The source as `encode` takes it, so that the actor need not read it again."""


class Encoder:
    """Runs the actor and the memory network together."""

    def __init__(self, actor: Actor, checkpoint: Checkpoint, *, blocks_per_batch: int = 8) -> None:
        check_fit(checkpoint.config, actor)
        assert isinstance(checkpoint.network, MemoryNetwork)
        self.actor = actor
        self.config = checkpoint.config
        self.network = checkpoint.network
        self.blocks_per_batch = blocks_per_batch

    def paced(self, before_step: BeforeStep, shrinkage: int = 1) -> "Encoder":
        """Return one caller's view of the models, with steps `shrinkage` times smaller."""
        encoder = copy.copy(self)
        encoder.actor = self.actor.paced(before_step, shrinkage)
        encoder.blocks_per_batch = max(1, self.blocks_per_batch // shrinkage)
        return encoder

    @torch.inference_mode()
    def summarise(
        self,
        prefix_ids: Sequence[int],
        history_ids: Sequence[int],
        request_ids: Sequence[int],
        *,
        max_new_tokens: int,
        stop_ids: Collection[int],
        previous: SoftMemory | None = None,
        read_prefix: ReadPrefix | None = None,
    ) -> WrittenSummary:
        """Have the actor answer a request that follows the source. All must fit its context."""
        check_ids("the prefix", prefix_ids, self.actor)
        check_ids("the request for a summary", request_ids, self.actor)
        source = build_source(self.config, self.actor, history_ids, previous, ())
        length = len(prefix_ids) + len(source.lead) + len(source.tokens) + len(request_ids)
        limit = self.actor.context_limit
        if length >= limit:
            raise InvalidInputError(f"{length} tokens leave no room in the actor's {limit}")

        read_prefix = read_prefix or self._read_prefix
        state = read_prefix(prefix_ids).fork()
        self.actor.read(source.lead, state)
        chunks = self.actor.read_taps_and_final(
            source.tokens, state, self.network.config.taps, self.config.tap_kind
        )
        blocks = list(self._cut_into_blocks(source.tokens, (taps for taps, _ in chunks)))
        ids, finished = self.actor.generate(Tokens(request_ids), max_new_tokens, stop_ids, state)
        return WrittenSummary(ids, finished, blocks)

    @torch.inference_mode()
    def encode(
        self,
        prefix_ids: Sequence[int],
        history_ids: Sequence[int],
        summary_ids: Sequence[int],
        *,
        previous: SoftMemory | None = None,
        branches: Sequence[SoftMemory] = (),
        max_soft_tokens: int | None = None,
        read_prefix: ReadPrefix | None = None,
        blocks: Iterable[Tensor] | None = None,
    ) -> Encoding:
        """Fold `history_ids`, the session's `previous` memory and finished sub-agents' `branches`.

        `blocks` are what `summarise` made of the same prefix and source.
        """
        check_ids("the prefix", prefix_ids, self.actor)
        check_ids("the summary", summary_ids, self.actor)
        source = build_source(self.config, self.actor, history_ids, previous, branches)
        new_depths = [depth + 1 for depth in source.block_input_depths]
        hierarchy = self._plan([*source.kept_depths, *new_depths], max_soft_tokens)

        fitted_prefix = self._fit_prefix(prefix_ids, summary_ids, source, hierarchy)
        read_prefix = read_prefix or self._read_prefix
        prefix = read_prefix(fitted_prefix)
        summary = []
        if self.network.config.reads_summary:
            summary = self.network.read_summary(self.summary_states(prefix.fork(), summary_ids))

        windows = self._windows(source, len(fitted_prefix))
        if blocks is None or len(fitted_prefix) < len(prefix_ids):
            blocks = self._read_blocks(prefix, source.lead, windows)
        new_leaves = self._compress(iter(blocks), source.block_input_depths, summary)
        rows = self._merge([*source.kept_nodes, *new_leaves], hierarchy, prefix, summary)
        return Encoding(
            memory=SoftMemory(summary_ids, rows, hierarchy.frontier_depths),
            source_tokens=len(source.tokens),
            block_input_depths=source.block_input_depths,
            num_windows=len(windows),
            merged_short_runs=hierarchy.merged_short_runs,
            prefix_tokens_skipped=len(prefix_ids) - len(fitted_prefix),
        )

    def encode_features(
        self, features: Tensor, summary_states: Tensor, prefix: ActorState, max_soft_tokens: int
    ) -> Tensor:
        """Make a first compaction's rows from the features of a history, as training does.

        Gradients reach each node of the frontier.
        """
        blocks = self.network.project(features).split(self.config.block_tokens)
        hierarchy = self._plan([1] * len(blocks), max_soft_tokens)
        summary = self.network.read_summary(summary_states)
        leaves = self._compress(iter(blocks), [0] * len(blocks), summary)
        return self._merge(leaves, hierarchy, prefix, summary)

    def summary_states(self, state: ActorState, summary_ids: Sequence[int]) -> Tensor:
        """Return the summary's final states. `state` advances past its opening envelope and it."""
        tokens = Tokens([*self.config.layout.summary_before, *summary_ids])
        final = torch.cat(list(self.actor.read_final(tokens, state)))
        return final[-len(summary_ids) :]

    def features_of(self, tokens: Tokens, taps: Tensor) -> Tensor:
        """Return the network's input: the taps, then the tokens' embeddings if it has a picker."""
        if not self.network.picker:
            return taps
        return torch.cat([taps, self.actor.embed(tokens).to(taps)], dim=-1)

    def _plan(self, leaf_depths: Sequence[int], max_soft_tokens: int | None) -> Hierarchy:
        budget = self.config.memory_budget
        if max_soft_tokens is not None:
            budget = min(budget, max_soft_tokens)
        return plan_hierarchy(
            leaf_depths,
            ratio=self.config.network.ratio,
            max_nodes=budget // self.config.node_rows,
            allow_short_runs=True,
        )

    def _fit_prefix(
        self,
        prefix_ids: Sequence[int],
        summary_ids: Sequence[int],
        source: Source,
        hierarchy: Hierarchy,
    ) -> list[int]:
        """Return the prefix, without its middle if the longest pass could not follow it."""
        config = self.config
        block_pass = len(source.lead) + min(len(source.tokens), config.block_tokens)
        parent_pass = max(map(len, hierarchy.parents), default=0) * config.node_rows
        summary_pass = 0
        if self.network.config.reads_summary:
            summary_pass = len(config.layout.summary_before) + len(summary_ids)
        longest = max(block_pass, parent_pass, summary_pass)
        room = self.actor.context_limit - longest
        if room < 1:
            raise InvalidInputError(
                f"{longest} tokens of summary or memory must be read at once, "
                f"but the actor's context has {self.actor.context_limit}"
            )
        if len(prefix_ids) <= room:
            return list(prefix_ids)
        head = room // 2
        tail = room - head
        return [*prefix_ids[:head], *prefix_ids[-tail:]]

    def _read_prefix(self, prefix_ids: Sequence[int]) -> ActorState:
        """Read the prefix once. Its state is forked for the summary, each window and parent."""
        state = self.actor.start()
        self.actor.read(Tokens(prefix_ids), state)
        return state

    def _windows(self, source: Source, prefix_length: int) -> list[Tokens]:
        """Cut the source into runs of whole blocks that each fit the context after the prefix."""
        room = self.actor.context_limit - prefix_length - len(source.lead)
        if len(source.tokens) <= room:
            return [source.tokens] if source.tokens else []
        return source.tokens.split(room - room % self.config.block_tokens)

    def _read_taps(self, tokens: Tokens, state: ActorState) -> Iterator[Tensor]:
        return self.actor.read_taps(tokens, state, self.network.config.taps, self.config.tap_kind)

    def _read_blocks(
        self, prefix: ActorState, lead: Tokens, windows: Iterable[Tokens]
    ) -> Iterator[Tensor]:
        """Yield the projected blocks of each window, which is read after the prefix and `lead`."""
        for window in windows:
            state = prefix.fork()
            for _ in self._read_taps(lead, state):
                pass
            yield from self._cut_into_blocks(window, self._read_taps(window, state))
            # Free this window's cache before the next one is made.
            del state

    def _cut_into_blocks(self, tokens: Tokens, chunk_taps: Iterable[Tensor]) -> Iterator[Tensor]:
        """Project each chunk as it comes, so that raw taps live for one chunk, and yield blocks."""
        size = self.config.block_tokens
        pending = self.network.mask_embedding.new_empty(0)
        for chunk, taps in zip(tokens.split(self.actor.chunk_tokens), chunk_taps, strict=True):
            pending = torch.cat([pending, self.network.project(self.features_of(chunk, taps))])
            while len(pending) >= size:
                yield pending[:size]
                pending = pending[size:]
        if len(pending):
            yield pending

    def _compress(
        self, blocks: Iterator[Tensor], input_depths: Sequence[int], summary: list[KeysValues]
    ) -> list[Tensor]:
        """Return a node for each block, made a batch at a time."""
        nodes: list[Tensor] = []
        if self.network.picker:
            blocks = _top_up_short_blocks(blocks, self.config.node_rows)
        while batch := list(islice(blocks, self.blocks_per_batch)):
            self.actor.before_step(len(batch) * self.config.node_rows, 0)
            depths = input_depths[len(nodes) : len(nodes) + len(batch)]
            nodes.extend(self.network(batch, self.config.block_tokens, summary, depths))
        return nodes

    def _merge(
        self,
        leaves: list[Tensor],
        hierarchy: Hierarchy,
        prefix: ActorState,
        summary: list[KeysValues],
    ) -> Tensor:
        """Make the parents, and return the frontier's rows.

        Parents are made in order. Those whose children are all ready are batched together.
        """
        nodes = list(leaves)
        waiting = hierarchy.parents
        while waiting:
            ready = _ready_parents(waiting, len(nodes))
            waiting = waiting[len(ready) :]
            inputs = (self._as_tokens([nodes[child] for child in children]) for children in ready)
            blocks = self._read_blocks(prefix, Tokens([]), inputs)
            depths = hierarchy.depths[len(nodes) : len(nodes) + len(ready)]
            nodes += self._compress(blocks, [depth - 1 for depth in depths], summary)
        frontier = [nodes[node].to(self.network.mask_embedding) for node in hierarchy.frontier]
        return torch.cat(frontier)

    def _as_tokens(self, nodes: list[Tensor]) -> Tokens:
        size = self.config.node_rows
        soft = tuple((index * size, node.detach()) for index, node in enumerate(nodes))
        return Tokens([self.config.layout.placeholder] * size * len(nodes), soft)


def _ready_parents(parents: Sequence[tuple[int, ...]], num_nodes: int) -> list[tuple[int, ...]]:
    """Return the parents up to the first one that has a child yet to be made."""
    ready = []
    for children in parents:
        if max(children) >= num_nodes:
            break
        ready.append(children)
    return ready


def _top_up_short_blocks(blocks: Iterable[Tensor], num_rows: int) -> Iterator[Tensor]:
    """Lend a block with too few rows the end of the one before, so no slot starts from filler."""
    previous = None
    for block in blocks:
        missing = num_rows - len(block)
        if previous is not None and missing > 0:
            yield torch.cat([previous[-missing:], block])
        else:
            yield block
        previous = block
