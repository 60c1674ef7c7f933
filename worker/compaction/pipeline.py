"""One compaction, from a stored request to the manifest of a new version."""

from remory.context.budget import Budget, Draft
from remory.context.fold import Fold, Marker
from remory.context.notes import instructions_in
from remory.context.render import RENDERER_VERSION, shared_length
from remory.engine import protocol
from remory.engine.client import TritonClient
from remory.errors import CorruptDataError
from remory.hashing import checksum, hash_json
from remory.history.chain import hash_chain
from remory.history.turns import prefix_length
from remory.jobs.log import JobLog
from remory.ledger.entries import LedgerText
from remory.settings import WorkerSettings
from remory.store.records import Manifest, SoftTokensInfo, Span
from remory.summary.task import SummaryTask
from remory.tensors import SOFT_TOKENS, load_tensors, no_rows, save_tensors
from worker.compaction.engine_calls import EncoderInput
from worker.compaction.summaries import Summary, write_summary
from worker.metrics import STAGE_SECONDS

_LARGEST_DEFAULT_BUDGET = 32_768
_NOTHING_FOLDED = "Nothing has been summarised yet. Long messages were shortened."


class Compaction:
    """Builds a version and stores its tensor. Committing the manifest is left to the caller."""

    def __init__(self, job: JobLog, engine: TritonClient, settings: WorkerSettings, version: int) -> None:
        self._job, self._session, self._engine, self._settings = job, job.session, engine, settings
        self._version = version
        served = engine.served_model()
        self._served, self._renderer = served.description, served.renderer
        self._has_network = self._served.model.trained or settings.allow_untrained
        self._notes: dict[str, str] = {}
        with STAGE_SECONDS.labels("read").time():
            self._request = job.request()
            self._history = job.session.read_history(self._request.history)
            self._chain = hash_chain(self._history)
        with STAGE_SECONDS.labels("plan").time():
            tokens = self._request.budget or min(self._served.context_limit // 2, _LARGEST_DEFAULT_BUDGET)
            self._budget = Budget(tokens, self._history, self._request.tools, self._renderer, self._served.model.layout)
            self._fingerprint = hash_json([self._served.model.fingerprint, RENDERER_VERSION, self._budget.prefix.ids])
            self._parent = next(filter(self._can_build_on, job.session.intact_versions(version - 1)), None)

    def build(self, submission: int) -> Manifest:
        budget, parent, version = self._budget, self._parent, self._version
        fold, summary_source, context_tokens = None, None, budget.history_tokens
        if budget.history_fits:
            covered, soft_tokens = prefix_length(self._history), self._store_no_rows()
        else:
            draft = budget.draft(
                folded_until=parent.covers.count if parent else 0,
                node_rows=self._served.node_rows if self._has_network else 0,
                ledger=LedgerText(self._history),
            )
            covered = draft.fold.end
            marker = Marker.of(self._session.tenant, self._session.id, version, self._chain[covered])
            source = self._encoder_input(draft.fold)
            with STAGE_SECONDS.labels("summary").time():
                fold, summary_source = self._summarise(draft, marker, source)
            with STAGE_SECONDS.labels("encode").time():
                soft_tokens = self._soft_tokens(fold, budget.soft_token_room(fold, marker), source)
            context_tokens = budget.context_tokens(fold, marker, soft_tokens.count)
        if soft_tokens.count and not self._served.model.trained:
            self._notes["untrained"] = "The memory network is untrained, so these soft tokens are noise."
        return Manifest(
            tenant=self._session.tenant,
            session=self._session.id,
            version=version,
            parent=parent.version if parent else None,
            job=self._job.id,
            submission=submission,
            fingerprint=self._fingerprint,
            model=self._served.model,
            history=self._request.history,
            covers=Span(count=covered, chain=self._chain[covered]),
            tools=self._request.tools,
            fold=fold,
            summary_source=summary_source,
            summary_ids_sha256=hash_json(self._renderer.encode(fold.summary) if fold else []),
            context_prefix_chain=hash_chain(fold.prefix(self._history))[-1] if fold else self._chain[covered],
            soft_tokens=soft_tokens,
            budget=budget.tokens,
            history_tokens=budget.history_tokens,
            context_tokens=context_tokens,
            notes=self._notes,
        )

    def _can_build_on(self, manifest: Manifest) -> bool:
        count = manifest.covers.count
        return (
            manifest.fingerprint == self._fingerprint
            and count <= len(self._history)
            and self._chain[count] == manifest.covers.chain
            and self._budget.can_cut_at(count)
        )

    def _encoder_input(self, fold: Fold) -> EncoderInput:
        parent, start, earlier = self._parent, fold.start, None
        if self._has_network and parent and parent.fold and parent.soft_tokens.count:
            try:
                rows = load_tensors(self._session.read_tensor(parent.soft_tokens))[SOFT_TOKENS]
            except CorruptDataError:
                self._notes["parent_damaged"] = (
                    f"The soft tokens of version {parent.version} are damaged, and were not used."
                )
            else:
                summary_ids, depths = self._renderer.encode(parent.fold.summary), parent.soft_tokens.node_depths
                memory = protocol.EarlierMemory(tensor=SOFT_TOKENS, summary_ids=summary_ids, node_depths=depths)
                start, earlier = parent.fold.end, (memory, rows)
        return EncoderInput(
            engine=self._engine,
            served=self._served,
            tenant=self._session.tenant,
            prefix=self._budget.prefix,
            shared_length=shared_length(self._budget.prefix, self._history[: fold.start], self._request.tools),
            messages=self._budget.readable[start : fold.end],
            earlier=earlier,
        )

    def _summarise(self, draft: Draft, marker: Marker, source: EncoderInput) -> tuple[Fold, str | None]:
        summary = self._find_summary(draft, source)
        if summary.fallback_reason:
            self._notes["summary_fallback"] = f"The summary is extractive, because {summary.fallback_reason}."
        fold = self._budget.finish(draft, summary.text, marker)
        if fold.written_summary != summary.text:
            self._notes["summary_shortened"] = f"The summary was shortened to its cap of {draft.summary_cap} tokens."
        said = instructions_in(self._budget.readable, fold.start, fold.end)
        if cut := sum(text not in (fold.instructions or "") for _, text in said):
            self._notes["instructions_shortened"] = f"{cut} of {len(said)} folded user turns were cut or left out."
        return fold, summary.source

    def _find_summary(self, draft: Draft, source: EncoderInput) -> Summary:
        if self._request.summary:
            return Summary(self._request.summary, "caller")
        parent, start, previous = self._parent, draft.fold.start, Summary(_NOTHING_FOLDED, None)
        if parent and parent.fold and parent.summary_source:
            start, previous = parent.fold.end, Summary(parent.fold.written_summary, parent.summary_source)
        if start == draft.fold.end:
            return previous
        task = SummaryTask(
            prefix=self._budget.prefix,
            history=self._budget.readable,
            start=start,
            end=draft.fold.end,
            previous=previous.text if previous.source else None,
            target_tokens=min(draft.summary_target, self._settings.summary_max_tokens, self._served.context_limit // 4),
            checkpoint_prompt=self._served.summary_prompt,
        )
        return write_summary(task, self._settings, self._engine, self._served, self._shared_pass(source, task))

    def _shared_pass(self, source: EncoderInput, task: SummaryTask) -> EncoderInput | None:
        """`source`, if reading it tells the actor all that the task does, and no noise."""
        if source.earlier:
            return source if self._served.model.trained and not self._served.keeps_frontier else None
        return source if self._has_network and task.previous is None else None

    def _soft_tokens(self, fold: Fold, room: int, source: EncoderInput) -> SoftTokensInfo:
        if fold.start == fold.end:
            return self._store_no_rows()
        if not self._has_network:
            self._notes["no_checkpoint"] = "The memory is text only: this actor has no checkpoint. See `remory train`."
            return self._store_no_rows()
        if room < self._served.node_rows:
            self._notes["text_only"] = f"The budget leaves no room for {self._served.node_rows} soft tokens."
            return self._store_no_rows()
        parent = self._parent
        is_unchanged = parent and parent.fold and (parent.fold.end, parent.fold.summary) == (fold.end, fold.summary)
        if parent and source.earlier and is_unchanged and parent.soft_tokens.count <= room:
            # Nothing new was folded, and compressing the old rows again would only lose detail.
            return parent.soft_tokens.model_copy(update={"built_from": "parent"})
        encoded, tensors = source.encode(self._renderer.encode(fold.summary), room)
        self._notes |= _departures(encoded)
        data = save_tensors(tensors)
        return SoftTokensInfo(
            sha256=self._session.write_tensor(data),
            xxh3_128=checksum(data),
            count=len(tensors[SOFT_TOKENS]),
            node_depths=encoded.node_depths,
            source_tokens=encoded.source_tokens,
            built_from="parent" if source.earlier else "history",
        )

    def _store_no_rows(self) -> SoftTokensInfo:
        rows = no_rows(self._served.model.width, self._served.model.dtype)
        digest = self._session.write_tensor(save_tensors({SOFT_TOKENS: rows}))
        return SoftTokensInfo(sha256=digest, count=0, node_depths=[], source_tokens=0, built_from="history")


def _departures(encoded: protocol.Encoded) -> dict[str, str]:
    notes = {}
    if encoded.num_windows > 1:
        notes["windows"] = f"The history outgrew the actor's context and was read in {encoded.num_windows} windows."
    if encoded.merged_short_runs:
        notes["short_runs"] = "Shorter runs of nodes than the network was trained on were merged to fit the budget."
    if encoded.prefix_tokens_skipped:
        notes["prefix_shortened"] = f"The encoder skipped {encoded.prefix_tokens_skipped} tokens of the prefix."
    return notes
