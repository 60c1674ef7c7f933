"""Cutting many conversations into examples. Planning contexts is slow, so it uses spare cores."""

import pickle
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import replace
from multiprocessing import get_context
from typing import NamedTuple, Self

from remory.summary.extractive import summarise_extractively
from remory.training.conversations import Conversation
from remory.training.example_builder import ExampleBuilder
from remory.training.examples import Example

# With fewer cores or conversations, starting processes takes longer than they save.
_FEWEST_CORES = 4
_FEWEST_CONVERSATIONS = 32
_MOST_PROCESSES = 16

_workers_builder: ExampleBuilder
"""Set in each process of the pool, so that the tokenizer is sent to it only once."""


class Order(NamedTuple):
    """A conversation, and the arguments of `ExampleBuilder.compactions` for it."""

    conversation: Conversation
    spacing: int | None
    num_compactions: int = 1
    shares: tuple[float | None, ...] | None = None
    max_targets: int | None = None
    """These two stand in place of the builder's."""


_Cut = tuple[list[Example], Counter[str]]


class Cutter:
    """Use it in a `with` block, which ends its processes."""

    def __init__(self, builder: ExampleBuilder, num_processes: int) -> None:
        self.builder = builder
        self._num_processes = num_processes
        self._pool: ProcessPoolExecutor | None = None

    @classmethod
    def for_data(cls, builder: ExampleBuilder, num_conversations: int, num_cores: int) -> Self:
        """Return a cutter that uses this process's cores, if the data is worth it."""
        num_cores = min(_MOST_PROCESSES, num_cores)
        is_worth_it = num_cores >= _FEWEST_CORES and num_conversations >= _FEWEST_CONVERSATIONS
        # A model that writes summaries lives in this process.
        is_by_rules = builder.summarise is summarise_extractively
        return cls(builder, num_cores - 1 if is_worth_it and is_by_rules else 0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def cut(self, orders: Iterable[Order]) -> Iterator[list[Example]]:
        """Yield each order's examples, in order, working only a little ahead of the caller."""
        for examples, skipped in self._results(orders):
            self.builder.skipped.update(skipped)
            yield examples

    def _results(self, orders: Iterable[Order]) -> Iterator[_Cut]:
        if not self._num_processes:
            yield from (_cut(self.builder, order) for order in orders)
            return
        self._pool = self._pool or ProcessPoolExecutor(
            self._num_processes, get_context("spawn"), _keep_builder, (pickle.dumps(self.builder),)
        )
        pending: deque[Future[_Cut]] = deque()
        for order in orders:
            pending.append(self._pool.submit(_cut_in_worker, order))
            if len(pending) > 4 * self._num_processes:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


def _cut(builder: ExampleBuilder, order: Order) -> _Cut:
    lengths = replace(builder.lengths, max_targets=order.max_targets or builder.lengths.max_targets)
    shares = order.shares or builder.shares
    builder = replace(builder, skipped=Counter(), shares=shares, lengths=lengths)
    return builder.compactions(
        order.conversation, order.spacing, order.num_compactions
    ), builder.skipped


def _keep_builder(pickled: bytes) -> None:
    """It comes as bytes, or each process would import Transformers before the next one starts."""
    global _workers_builder
    _workers_builder = pickle.loads(pickled)


def _cut_in_worker(order: Order) -> _Cut:
    return _cut(_workers_builder, order)
