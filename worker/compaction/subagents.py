"""What a job takes from the session's sub-agents: notes for the text, and their soft tokens."""

from collections.abc import Sequence
from typing import NamedTuple

from remory.context.notes.subagents import SubagentWork
from remory.engine.served import ServedModel
from remory.history.messages import Message, calls_of, map_strings, text_of
from remory.history.secrets import Mask, secret_masker
from remory.history.shorten import clean_message
from remory.jobs.log import Request
from remory.store.records import Manifest, Subagent
from remory.store.session import Session
from remory.store.subagents import (
    MOST_SUBAGENTS,
    histories_and_mask,
    ledger_of,
    read_rows_file,
    subagents_of,
)
from remory.summary.extractive import written_part
from remory.tensors import SOFT_TOKENS, load_tensors
from worker.compaction.engine_calls import EarlierRows


class Team(NamedTuple):
    """A session's sub-agents, as one compaction reads them."""

    work: list[SubagentWork]
    mask: Mask | None
    """It knows all their credentials and the parent's, since one often hands another a bare one."""
    histories: dict[int, list[Message]]
    """By the sub-agent's number."""

    def has_unmasked_rows(self, subagent: Subagent) -> bool:
        """Tell whether a sub-agent's soft tokens may hold a credential. This reads its history."""
        if self.mask is None or subagent.soft_tokens is None:
            return False
        return _masks_more(self.mask, self.histories[subagent.number])


def current_subagents(
    session: Session, request: Request, submission: int, newest: Manifest | None
) -> list[Subagent]:
    """Return the newest sub-agents. S3 is asked only if a submission may have brought more."""
    known = newest.subagents if newest else []
    follows_on = submission == (newest.submission if newest else 0) + 1
    if known is not None and follows_on and not request.subagents:
        return known
    return subagents_of(session)[-MOST_SUBAGENTS:]


def read_team(session: Session, history: list[Message], subagents: Sequence[Subagent]) -> Team:
    if not subagents:
        return Team([], None, {})
    histories, mask = histories_and_mask(session, history, subagents)
    pairs = list(zip(subagents, histories, strict=True))
    return Team(
        work=[_work_of(each, theirs, mask) for each, theirs in pairs],
        mask=mask,
        histories={each.number: theirs for each, theirs in pairs},
    )


def _masks_more(mask: Mask, history: list[Message]) -> bool:
    """Tell whether a history holds a credential that it does not itself show to be one."""
    own_mask = secret_masker(history)
    readable = (clean_message(message, at) for at, message in enumerate(history))
    return any(map_strings(each, mask) != map_strings(each, own_mask) for each in readable)


def _work_of(subagent: Subagent, history: list[Message], mask: Mask) -> SubagentWork:
    replies = (
        text_of(clean_message(message, subagent.first_position + at))
        for at, message in reversed(list(enumerate(history)))
        if message["role"] == "assistant" and not calls_of(message)
    )
    return SubagentWork(
        name=subagent.session,
        first_position=subagent.first_position,
        summary=mask(written_part(subagent.summary)),
        last_reply=mask(next(replies, "")),
        ledger=list(ledger_of(subagent, history, mask)),
    )


def read_branches(
    session: Session, subagents: Sequence[Subagent], served: ServedModel
) -> tuple[list[EarlierRows], dict[str, str]]:
    """Return the soft tokens that the engine can fold in, and a note if it cannot take them all."""
    description = served.description
    branches = {}
    left_out = 0
    for subagent in subagents:
        stated = subagent.soft_tokens
        if stated is None:
            continue
        if (
            description.keeps_frontier
            or subagent.model_fingerprint != description.model.fingerprint
        ):
            left_out += 1
            continue
        rows = load_tensors(read_rows_file(session, subagent))[SOFT_TOKENS]
        summary_ids = served.renderer.encode(subagent.summary)
        # Two sub-agents that did just the same have one memory, which the engine takes once.
        branches[subagent.summary, rows.tobytes()] = EarlierRows(
            rows, summary_ids, stated.node_depths
        )
    note = f"This checkpoint cannot read the soft tokens of {left_out} of the sub-agents."
    return list(branches.values()), {"subagents_as_text": note} if left_out else {}
