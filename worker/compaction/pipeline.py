"""One compaction, from a stored request to the manifest of a new version.

`build_version` names the stages in order. Each returns a record for the later ones, with notes on
any way in which the memory is less than it might be.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain, islice, tee

from remory.context.budget import Budget, Counted, Draft
from remory.context.fold import Marker
from remory.context.render import RENDERER_VERSION
from remory.engine.served import EngineClient, ServedModel
from remory.hashing import hash_json
from remory.history.chain import hash_chain
from remory.history.speech import utterances_in
from remory.history.turns import prefix_length
from remory.jobs.log import JobLog
from remory.savings.tally import tally_of
from remory.settings import WorkerSettings
from remory.store.records import Manifest, ModelInfo, Span
from remory.summary.extractive import written_part
from remory.summary.task import SummaryTask
from worker.compaction.engine_calls import EncoderInput
from worker.compaction.parents import find_parents
from worker.compaction.soft_tokens import encode, encoder_input, store_no_rows
from worker.compaction.stage_results import Encoded, Input, Plan, Summarised
from worker.compaction.subagents import current_subagents, read_team
from worker.compaction.summaries import Summary, choose_source, write_summary
from worker.metrics import STAGE_SECONDS

_LARGEST_DEFAULT_BUDGET = 32_768
_MOST_WITHOUT_TALLY = 16
_NOTHING_FOLDED = "Nothing has been summarised yet."
_ONLY_SHORTENED = f"{_NOTHING_FOLDED} Long messages were shortened."


def build_version(
    job: JobLog,
    submission: int,
    version: int,
    earlier: Iterable[Manifest],
    engine: EngineClient,
    settings: WorkerSettings,
) -> Manifest:
    """Build a version and store its tensor. Committing the manifest is left to the caller.

    `earlier` are the session's versions, newest first.
    """
    served = engine.served_model()
    with STAGE_SECONDS.labels("read").time():
        earlier, newest_first = tee(earlier)
        given = _read(job, submission, newest_first)
    with STAGE_SECONDS.labels("plan").time():
        plan = _plan(given, version, earlier, served, settings)
    if plan.draft is None:
        return _manifest(given, submission, plan, Summarised(), store_no_rows(job.session, plan))

    source = encoder_input(given, plan, plan.draft.fold, engine)
    with STAGE_SECONDS.labels("summary").time():
        summarised = _summarise(given, plan, plan.draft, source, settings)
    with STAGE_SECONDS.labels("encode").time():
        encoded = encode(job.session, plan, summarised, source)
    with STAGE_SECONDS.labels("notes").time():
        filled = _fill(plan, summarised, encoded)
    return _manifest(given, submission, plan, filled, encoded)


def _read(job: JobLog, submission: int, newest_first: Iterator[Manifest]) -> Input:
    newest = next(newest_first, None)
    # During an upgrade, a few versions may be from workers that keep no tally.
    recent = chain([newest], islice(newest_first, _MOST_WITHOUT_TALLY))
    request = job.request()
    history = job.session.read_history(request.history)
    return Input(
        job=job,
        request=request,
        history=history,
        chain=hash_chain(history),
        newest=newest,
        last_tally=next((each.tally for each in recent if each and each.tally), None),
        subagents=current_subagents(job.session, request, submission, newest),
    )


def _plan(
    given: Input,
    version: int,
    earlier: Iterable[Manifest],
    served: ServedModel,
    settings: WorkerSettings,
) -> Plan:
    description = served.description
    model = description.model
    can_make_rows = settings.soft_tokens and (model.trained or settings.allow_untrained)
    has_network = given.request.soft_tokens and served.has_engine and can_make_rows
    tokens = given.request.budget or min(description.context_limit // 2, _LARGEST_DEFAULT_BUDGET)
    counted = _counted_by(given.newest, given, model)
    tools = given.request.tools
    team = read_team(given.job.session, given.history, given.subagents)
    budget = Budget(
        tokens, given.history, tools, served.renderer, model.layout, counted, team.work, team.mask
    )
    fingerprint = hash_json([model.fingerprint, RENDERER_VERSION, budget.prefix.ids])
    parent, summary_parent = find_parents(given, earlier, fingerprint, budget)

    if budget.history_fits:
        draft = None
        covered = prefix_length(given.history)
    else:
        ends = [each.covers.count for each in (parent, summary_parent) if each]
        draft = budget.draft(
            folded_until=max(ends, default=0),
            node_rows=description.node_rows if has_network else 0,
            summary=given.request.summary or _known_summary(summary_parent, settings, served),
            share=description.budget_share,
            max_soft_tokens=description.max_soft_tokens,
        )
        covered = draft.fold.end
    session = given.job.session
    return Plan(
        version=version,
        served=served,
        wants_rows=given.request.soft_tokens,
        allows_rows=settings.soft_tokens,
        has_network=has_network,
        budget=budget,
        fingerprint=fingerprint,
        parent=parent,
        summary_parent=summary_parent,
        team=team,
        draft=draft,
        covers=Span(count=covered, chain=given.chain[covered]),
        marker=Marker.of(session.tenant, session.id, version, given.chain[covered]),
    )


def _counted_by(newest: Manifest | None, given: Input, model: ModelInfo) -> Counted | None:
    """Return the last version's count, if the same model made it of a beginning of this history."""
    if newest is None or (newest.model, newest.tools) != (model, given.request.tools):
        return None
    count = newest.history.count
    is_beginning = given.chain[count : count + 1] == [newest.history.chain]
    return Counted(count, newest.history_tokens) if is_beginning else None


def _known_summary(
    parent: Manifest | None, settings: WorkerSettings, served: ServedModel
) -> str | None:
    """Return the earlier summary that will be carried on, or None if a model will write one."""
    if choose_source(settings, served.description) != "extractive":
        return None
    return written_part(parent.fold.written_summary) if parent and parent.fold else ""


def _summarise(
    given: Input, plan: Plan, draft: Draft, source: EncoderInput, settings: WorkerSettings
) -> Summarised:
    if given.request.summary:
        summary = Summary(given.request.summary, "caller")
    else:
        summary = _extend_summary(plan, draft, source, settings)
    fold = plan.budget.add_summary(draft, summary.text, plan.marker)

    notes = dict(source.notes)
    if summary.fallback_reason:
        notes["summary_fallback"] = f"The summary is extractive, because {summary.fallback_reason}."
    if fold.written_summary != plan.budget.mask(summary.text):
        notes["summary_shortened"] = (
            f"The summary was shortened to its cap of {draft.summary_cap} tokens."
        )
    return Summarised(fold=fold, source=summary.source, tokens_spent=summary.tokens, notes=notes)


def _extend_summary(
    plan: Plan, draft: Draft, source: EncoderInput, settings: WorkerSettings
) -> Summary:
    """Bring the parent's summary up to the end of the fold, or write the session's first."""
    parent = plan.summary_parent
    if parent and parent.fold and parent.summary_source:
        start = parent.fold.end
        previous = Summary(parent.fold.written_summary, parent.summary_source)
    else:
        start = draft.fold.start
        previous = None
    if start == draft.fold.end:
        # A history that fits is here only for its sub-agents' sake.
        fits = plan.budget.history_tokens <= plan.budget.tokens
        return previous or Summary(_NOTHING_FOLDED if fits else _ONLY_SHORTENED, None)

    served = plan.served.description
    task = SummaryTask(
        prefix=plan.budget.prefix,
        history=plan.budget.masked,
        start=start,
        end=draft.fold.end,
        previous=previous.text if previous else None,
        target_tokens=min(
            draft.summary_target, settings.summary_max_tokens, served.context_limit // 4
        ),
        checkpoint_prompt=served.summary_prompt,
    )
    return write_summary(task, settings, source.engine, served, _shared_pass(plan, source, task))


def _shared_pass(plan: Plan, source: EncoderInput, task: SummaryTask) -> EncoderInput | None:
    """Return `source` if one reading of it can serve both the summary and the encoder.

    For that it must tell the actor all that the task does, and hold no untrained soft tokens.
    """
    served = plan.served.description
    if source.earlier:
        has_its_summary = plan.summary_parent is plan.parent
        can_share = served.model.trained and not served.keeps_frontier and has_its_summary
    else:
        can_share = plan.has_network and not served.packs and task.previous is None
    return source if can_share and not source.branches else None


def _fill(plan: Plan, summarised: Summarised, encoded: Encoded) -> Summarised:
    """Give the notes all the room that is left, now that the soft tokens have been counted."""
    if plan.draft is None or summarised.fold is None:
        return summarised
    num_rows = encoded.soft_tokens.count
    fold = encoded.filled or plan.budget.fill(plan.draft, summarised.fold, plan.marker, num_rows)
    notes = dict(summarised.notes)
    said = utterances_in(plan.budget.masked[: fold.end], fold.start)
    num_cut = sum(each.text.strip() not in (fold.instructions or "") for each in said)
    if num_cut:
        notes["instructions_shortened"] = (
            f"{num_cut} of {len(said)} folded user turns were cut or left out."
        )
    return replace(summarised, fold=fold, notes=notes)


def _manifest(
    given: Input, submission: int, plan: Plan, summarised: Summarised, encoded: Encoded
) -> Manifest:
    model = plan.served.description.model
    num_rows = encoded.soft_tokens.count
    notes = summarised.notes | encoded.notes
    if num_rows and not model.trained:
        notes["untrained"] = "The memory network is untrained, so these soft tokens are noise."
    if plan.served.why_estimated:
        notes["tokens_estimated"] = f"Tokens were estimated, because {plan.served.why_estimated}."

    fold = summarised.fold
    if fold is None:
        summary_ids = []
        context_prefix_chain = plan.covers.chain
        context_tokens = plan.budget.history_tokens
        parts = None
    else:
        summary_ids = plan.served.renderer.encode(fold.summary)
        context_prefix_chain = hash_chain(fold.prefix(given.history))[-1]
        context_tokens = plan.budget.context_tokens(fold, plan.marker, num_rows)
        parts = plan.budget.parts(fold, num_rows, context_tokens)
    tally = tally_of(
        given.history,
        given.newest,
        given.last_tally,
        is_folded=fold is not None,
        summary_tokens=summarised.tokens_spent,
        encoder_tokens=encoded.tokens_spent,
    )
    return Manifest(
        tenant=given.job.session.tenant,
        session=given.job.session.id,
        version=plan.version,
        parent=plan.parent.version if plan.parent else None,
        job=given.job.id,
        submission=submission,
        fingerprint=plan.fingerprint,
        model=model,
        history=given.request.history,
        covers=plan.covers,
        tools=given.request.tools,
        fold=fold,
        summary_source=summarised.source,
        summary_ids_sha256=hash_json(summary_ids),
        context_prefix_chain=context_prefix_chain,
        soft_tokens=encoded.soft_tokens,
        budget=plan.budget.tokens,
        history_tokens=plan.budget.history_tokens,
        context_tokens=context_tokens,
        notes=notes,
        parts=parts,
        tally=tally,
        subagents=given.subagents,
    )
