"""The stage of a compaction that makes and stores its soft tokens, or says why it has none."""

from remory.context.fold import Fold
from remory.context.render import shared_length
from remory.engine import protocol
from remory.engine.served import EngineClient
from remory.errors import CorruptDataError
from remory.hashing import checksum
from remory.store.records import SoftTokensInfo
from remory.store.session import Session
from remory.tensors import SOFT_TOKENS, Array, load_tensors, no_rows, save_tensors
from worker.compaction.engine_calls import EarlierRows, EncoderInput
from worker.compaction.stage_results import Encoded, Input, Notes, Plan, Summarised
from worker.compaction.subagents import read_branches


def encoder_input(given: Input, plan: Plan, fold: Fold, engine: EngineClient) -> EncoderInput:
    """Choose what the actor reads: the parent's soft tokens if it has any, and what is new.

    A network that packs gets all that is folded or shortened instead.
    """
    session = given.job.session
    parent = plan.parent
    start = fold.start
    earlier = None
    notes = {}
    packs = plan.served.description.packs
    if plan.has_network and not packs and parent and parent.fold and parent.soft_tokens.count:
        try:
            rows = load_tensors(session.read_tensor(parent.soft_tokens))[SOFT_TOKENS]
        except CorruptDataError:
            notes["parent_damaged"] = (
                f"The soft tokens of version {parent.version} are damaged, and were not used."
            )
        else:
            summary_ids = plan.served.renderer.encode(parent.fold.summary)
            earlier = EarlierRows(rows, summary_ids, parent.soft_tokens.node_depths)
            start = parent.fold.end
    branches: list[EarlierRows] = []
    if plan.has_network:
        already_in = parent.subagents or [] if parent and earlier else []
        new = [each for each in given.subagents if each not in already_in]
        safe = [each for each in new if not plan.team.has_unmasked_rows(each)]
        branches, on_branches = read_branches(session, safe, plan.served)
        notes |= on_branches
        if len(safe) < len(new):
            notes["subagents_credentials"] = (
                f"The soft tokens of {len(new) - len(safe)} of the sub-agents were left out, "
                "because they may hold a credential."
            )
    prefix = plan.budget.prefix
    return EncoderInput(
        engine=engine,
        served=plan.served.description,
        tenant=session.tenant,
        prefix=prefix,
        shared_length=shared_length(prefix, given.history[: fold.start], given.request.tools),
        messages=plan.budget.masked[start : fold.verbatim_from if packs else fold.end],
        earlier=earlier,
        branches=branches,
        notes=notes,
    )


def encode(session: Session, plan: Plan, summarised: Summarised, source: EncoderInput) -> Encoded:
    fold = summarised.fold
    if plan.draft is None or fold is None or not plan.wants_rows:
        return store_no_rows(session, plan)
    if fold.start == fold.end and not source.branches and not source.earlier:
        return store_no_rows(session, plan)
    if not plan.served.has_engine:
        note = "The memory is text only: the workers run without an engine."
        return store_no_rows(session, plan, text_only=note)
    if not plan.allows_rows:
        note = "The memory is text only: the workers have REMORY_SOFT_TOKENS=false."
        return store_no_rows(session, plan, text_only=note)
    if not plan.has_network:
        note = "The memory is text only: this actor has no checkpoint. See `remory train`."
        return store_no_rows(session, plan, no_checkpoint=note)
    room = plan.budget.soft_token_room(plan.draft, fold, plan.marker)
    node_rows = plan.served.description.node_rows
    if room < node_rows:
        note = f"The budget leaves no room for {node_rows} soft tokens."
        return store_no_rows(session, plan, text_only=note)

    parent = plan.parent
    if parent and parent.fold and source.earlier and not source.branches:
        is_unchanged = (parent.fold.end, parent.fold.summary) == (fold.end, fold.summary)
        if is_unchanged and parent.soft_tokens.count <= room:
            # Nothing new was folded, and compressing the old rows again would only lose detail.
            copied = _store(session, plan, {SOFT_TOKENS: source.earlier.rows})
            reused = parent.soft_tokens.model_copy(update=copied | {"built_from": "parent"})
            return Encoded(soft_tokens=reused)

    num_planned = room - room % node_rows
    filled = None
    continuation = []
    if plan.served.description.packs:
        # The network is to leave out what the notes will hold beside a memory of full size.
        filled = plan.budget.fill(plan.draft, fold, plan.marker, num_planned)
        continuation = plan.budget.continuation_ids(filled)
    encoded, tensors = source.encode(plan.served.renderer.encode(fold.summary), continuation, room)
    soft_tokens = SoftTokensInfo(
        **_store(session, plan, tensors),
        count=len(tensors[SOFT_TOKENS]),
        node_depths=encoded.node_depths,
        source_tokens=encoded.source_tokens,
        built_from="parent" if source.earlier else "history",
    )
    return Encoded(
        soft_tokens=soft_tokens,
        # A network that packs has the actor read nothing, however long the history is.
        tokens_spent=0 if plan.served.description.packs else encoded.source_tokens,
        notes=_departures_from_method(encoded),
        filled=filled if soft_tokens.count == num_planned else None,
    )


def _store(session: Session, plan: Plan, tensors: dict[str, Array]) -> dict[str, str]:
    """Store this version's tensors, and return the hashes for its manifest.

    The file states its version, so no other can have its name. Retention rests on that.
    """
    data = save_tensors(tensors, plan.version)
    return {"sha256": session.write_tensor(data), "xxh3_128": checksum(data)}


def store_no_rows(session: Session, plan: Plan, **notes: str) -> Encoded:
    model = plan.served.description.model
    soft_tokens = SoftTokensInfo(
        **_store(session, plan, {SOFT_TOKENS: no_rows(model.width, model.dtype)}),
        count=0,
        node_depths=[],
        source_tokens=0,
        built_from="history",
    )
    return Encoded(soft_tokens=soft_tokens, notes=notes)


def _departures_from_method(encoded: protocol.Encoded) -> Notes:
    notes = {}
    if encoded.num_windows > 1:
        notes["windows"] = (
            "The history outgrew the actor's context and was read in "
            f"{encoded.num_windows} windows."
        )
    if encoded.merged_short_runs:
        notes["short_runs"] = (
            "Shorter runs of nodes than the network was trained on were merged to fit the budget."
        )
    if encoded.prefix_tokens_skipped:
        notes["prefix_shortened"] = (
            f"The encoder skipped {encoded.prefix_tokens_skipped} tokens of the prefix."
        )
    return notes
