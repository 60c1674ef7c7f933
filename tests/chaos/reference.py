"""What each version should hold, worked out from the workload's own requests with no service and no worker code."""

from dataclasses import dataclass

import torch

from remory.context.budget import Budget
from remory.context.fold import Fold, Marker
from remory.engine.loading import load_encoder
from remory.history.chain import hash_chain
from remory.model.source import SoftMemory
from remory.settings import ModelSettings
from remory.summary.extractive import summarise_extractively, written_part
from remory.summary.task import SummaryTask
from tests.chaos.histories import BUDGET, PREFIX_LENGTH, Request


@dataclass(frozen=True)
class Expected:
    version: int
    request: Request
    parent: int | None
    fold: Fold
    soft: SoftMemory
    context_tokens: int

    def begins(self, request):
        return request.messages[: self.fold.end] == self.request.messages[: self.fold.end]


class Reference:
    def __init__(self, model_settings):
        self._encoder, self._served, self._renderer = load_encoder(ModelSettings(**model_settings))

    def versions(self, tenant, session, requests):
        """A session's versions, if these requests are committed in this order."""
        threads, versions = torch.get_num_threads(), []
        # As in Triton, because the order of a sum depends on the number of threads.
        torch.set_num_threads(1)
        try:
            for version, request in enumerate(requests, 1):
                earlier = [each for each in reversed(versions) if each.begins(request)]
                parent = next((each for each in earlier if each.request.tools == request.tools), None)
                # A caller's summary outlasts a change of tools, and soft tokens do not.
                told = next((each for each in earlier if each is parent or written_part(each.fold.summary)), None)
                versions.append(self._version(tenant, session, version, request, parent, told))
        finally:
            torch.set_num_threads(threads)
        return versions

    def _version(self, tenant, session, version, request, parent, told):
        messages, start = request.messages, parent.fold.end if parent else PREFIX_LENGTH
        budget = Budget(BUDGET, messages, request.tools, self._renderer, self._served.model.layout)
        assert not budget.history_fits, "the workload's histories must need folding"
        known = request.summary or written_part(told.fold.summary if told else "")
        told_until = told.fold.end if told else PREFIX_LENGTH
        draft = budget.draft(folded_until=max(start, told_until), node_rows=self._served.node_rows, summary=known)
        end = draft.fold.end
        marker = Marker.of(tenant, session, version, hash_chain(messages[:end])[-1])
        summary = told.fold.summary if told else None
        if told_until < end and not request.summary:
            task = {"start": told_until, "end": end, "previous": summary, "target_tokens": draft.summary_target}
            summary = summarise_extractively(SummaryTask(prefix=budget.prefix, history=budget.readable, **task))
        fold = budget.add_summary(draft, request.summary or summary, marker)
        room = budget.soft_token_room(draft, fold, marker)
        if parent and start == end and fold.summary == parent.fold.summary and len(parent.soft.rows) <= room:
            soft = parent.soft
        else:
            ids = (budget.prefix.ids, budget.prefix.ids_after(messages[start:end]), self._renderer.encode(fold.summary))
            soft = self._encoder.encode(*ids, previous=parent.soft if parent else None, max_soft_tokens=room).memory
        fold = budget.fill(draft, fold, marker, len(soft.rows))
        context_tokens = budget.context_tokens(fold, marker, len(soft.rows))
        return Expected(version, request, parent.version if parent else None, fold, soft, context_tokens)
