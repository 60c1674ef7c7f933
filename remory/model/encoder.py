"""One compaction: token ids and earlier memories in, soft tokens out."""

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
from remory.model.source import SoftMemory, Source, build_source, check_ids
from remory.model.state import ActorState
from remory.model.tokens import Tokens

ReadPrefix = Callable[[Sequence[int]], ActorState]
"""Gives the actor after a prefix, perhaps from a cache. That state is left as it is."""


@dataclass(frozen=True, kw_only=True)
class Encoding:
    memory: SoftMemory
    source_tokens: int
    block_input_depths: tuple[int, ...]
    # Each of the rest marks a departure from the published method, which fails in its place.
    num_windows: int
    merged_short_runs: bool
    prefix_tokens_skipped: int


@dataclass(frozen=True)
class WrittenSummary:
    ids: list[int]
    finished: bool
    blocks: list[Tensor]
    """The source as `encode` takes it, so that the actor need not read it again."""


class Encoder:
    def __init__(self, actor: Actor, checkpoint: Checkpoint, *, blocks_per_batch: int = 8) -> None:
        check_fit(checkpoint.config, actor)
        self.actor = actor
        self.config = checkpoint.config
        self.network = checkpoint.network
        self.blocks_per_batch = blocks_per_batch

    def paced(self, before_step: BeforeStep, shrinkage: int = 1) -> "Encoder":
        """The same models for one caller, with chunks and batches that many times smaller."""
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
        """The actor's reply to a request that follows the source of a compaction. All must fit its context."""
        check_ids("the prefix", prefix_ids, self.actor)
        check_ids("the request for a summary", request_ids, self.actor)
        source = build_source(self.config, self.actor, history_ids, previous, ())
        length = len(prefix_ids) + len(source.lead) + len(source.tokens) + len(request_ids)
        if length >= self.actor.context_limit:
            raise InvalidInputError(f"{length} tokens leave no room in the actor's {self.actor.context_limit}")
        state = (read_prefix or self._read_prefix)(prefix_ids).fork()
        self.actor.read(source.lead, state)
        chunks = self.actor.read_taps_and_final(source.tokens, state, self.config.network.taps, self.config.tap_kind)
        blocks = list(self._cut_into_blocks(source.tokens, (taps for taps, _ in chunks)))
        return WrittenSummary(*self.actor.generate(Tokens(request_ids), max_new_tokens, stop_ids, state), blocks)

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
        leaf_depths = [*source.kept_depths, *(depth + 1 for depth in source.block_input_depths)]
        hierarchy = self._plan(leaf_depths, max_soft_tokens)

        fitted_prefix = self._fit_prefix(prefix_ids, summary_ids, source, hierarchy)
        prefix = (read_prefix or self._read_prefix)(fitted_prefix)
        summary = []
        if self.config.network.reads_summary:
            summary = self.network.read_summary(self.summary_states(prefix.fork(), summary_ids))
        windows = self._windows(source, len(fitted_prefix))
        if blocks is None or len(fitted_prefix) < len(prefix_ids):
            blocks = (block for window in windows for block in self._blocks(prefix, source.lead, window))
        leaves = [*source.kept_nodes, *self._compress(iter(blocks), source.block_input_depths, summary)]
        rows = self._merge(leaves, hierarchy, prefix, summary)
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
        """A first compaction of a history that the actor has already read. Gradients reach each frontier node."""
        blocks = self.network.project(features).split(self.config.block_tokens)
        hierarchy = self._plan([1] * len(blocks), max_soft_tokens)
        summary = self.network.read_summary(summary_states)
        return self._merge(self._compress(iter(blocks), [0] * len(blocks), summary), hierarchy, prefix, summary)

    def summary_states(self, state: ActorState, summary_ids: Sequence[int]) -> Tensor:
        """Advances `state` past the summary's opening envelope and the summary."""
        tokens = Tokens([*self.config.layout.summary_before, *summary_ids])
        return torch.cat(list(self.actor.read_final(tokens, state)))[-len(summary_ids) :]

    def features_of(self, tokens: Tokens, taps: Tensor) -> Tensor:
        """What the network takes for these tokens."""
        return torch.cat([taps, self.actor.embed(tokens).to(taps)], dim=-1) if self.network.picker else taps

    def _plan(self, leaf_depths: Sequence[int], max_soft_tokens: int | None) -> Hierarchy:
        budget = self.config.memory_budget
        return plan_hierarchy(
            leaf_depths,
            ratio=self.config.network.ratio,
            max_nodes=(budget if max_soft_tokens is None else min(budget, max_soft_tokens)) // self.config.node_rows,
            allow_short_runs=True,
        )

    def _fit_prefix(
        self, prefix_ids: Sequence[int], summary_ids: Sequence[int], source: Source, hierarchy: Hierarchy
    ) -> list[int]:
        """The prefix, without its middle if the longest indivisible pass could not follow it."""
        longest = max(
            len(source.lead) + min(len(source.tokens), self.config.block_tokens),
            max(map(len, hierarchy.parents), default=0) * self.config.node_rows,
            len(self.config.layout.summary_before) + len(summary_ids) if self.config.network.reads_summary else 0,
        )
        room = self.actor.context_limit - longest
        if room < 1:
            raise InvalidInputError(
                f"{longest} tokens of summary or memory must be read at once, "
                f"but the actor's context has {self.actor.context_limit}"
            )
        if len(prefix_ids) <= room:
            return list(prefix_ids)
        return [*prefix_ids[: room // 2], *prefix_ids[room // 2 - room :]]

    def _read_prefix(self, prefix_ids: Sequence[int]) -> ActorState:
        """Read once, then forked for the summary, each window and each parent."""
        state = self.actor.start()
        self.actor.read(Tokens(prefix_ids), state)
        return state

    def _windows(self, source: Source, prefix_length: int) -> list[Tokens]:
        room = self.actor.context_limit - prefix_length - len(source.lead)
        if len(source.tokens) <= room:
            return [source.tokens] if source.tokens else []
        return source.tokens.split(room - room % self.config.block_tokens)

    def _read_taps(self, tokens: Tokens, state: ActorState) -> Iterator[Tensor]:
        return self.actor.read_taps(tokens, state, self.config.network.taps, self.config.tap_kind)

    def _blocks(self, prefix: ActorState, lead: Tokens, tokens: Tokens) -> Iterator[Tensor]:
        """Projected blocks of `tokens`, read after the prefix and `lead`."""
        state = prefix.fork()
        for _ in self._read_taps(lead, state):
            pass
        return self._cut_into_blocks(tokens, self._read_taps(tokens, state))

    def _cut_into_blocks(self, tokens: Tokens, chunk_taps: Iterable[Tensor]) -> Iterator[Tensor]:
        """Raw taps live for one chunk."""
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
        nodes: list[Tensor] = []
        if self.network.picker:
            blocks = _topped_up(blocks, self.config.node_rows)
        while batch := list(islice(blocks, self.blocks_per_batch)):
            self.actor.before_step(len(batch) * self.config.node_rows, 0)
            depths = input_depths[len(nodes) : len(nodes) + len(batch)]
            nodes.extend(self.network(batch, self.config.block_tokens, summary, depths))
        return nodes

    def _merge(
        self, leaves: list[Tensor], hierarchy: Hierarchy, prefix: ActorState, summary: list[KeysValues]
    ) -> Tensor:
        """The frontier's rows. Parents are made in order, batching those whose children are ready."""
        nodes, waiting = list(leaves), list(hierarchy.parents)
        while waiting:
            count = next((i for i, children in enumerate(waiting) if max(children) >= len(nodes)), len(waiting))
            ready, waiting = waiting[:count], waiting[count:]
            inputs = (self._as_tokens([nodes[child] for child in children]) for children in ready)
            blocks = (block for tokens in inputs for block in self._blocks(prefix, Tokens([]), tokens))
            depths = [depth - 1 for depth in hierarchy.depths[len(nodes) : len(nodes) + count]]
            nodes += self._compress(blocks, depths, summary)
        return torch.cat([nodes[node].to(self.network.mask_embedding) for node in hierarchy.frontier])

    def _as_tokens(self, nodes: list[Tensor]) -> Tokens:
        size = self.config.node_rows
        soft = tuple((index * size, node.detach()) for index, node in enumerate(nodes))
        return Tokens([self.config.layout.placeholder] * size * len(nodes), soft)


def _topped_up(blocks: Iterable[Tensor], num_rows: int) -> Iterator[Tensor]:
    """A block with fewer rows than slots borrows from the one before, so that no slot has to start from filler."""
    previous = None
    for block in blocks:
        missing = num_rows - len(block)
        yield torch.cat([previous[-missing:], block]) if previous is not None and missing > 0 else block
        previous = block
