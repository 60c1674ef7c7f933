"""What each stage of a compaction hands to the later ones."""

from dataclasses import dataclass, field

from remory.context.budget import Budget, Draft
from remory.context.fold import Fold, Marker
from remory.engine.served import ServedModel
from remory.history.messages import Message
from remory.jobs.log import JobLog, Request
from remory.store.records import Manifest, SoftTokensInfo, Span, Subagent, Tally
from worker.compaction.subagents import Team

Notes = dict[str, str]


@dataclass(frozen=True, kw_only=True)
class Input:
    """What the job asks for."""

    job: JobLog
    request: Request
    history: list[Message]
    chain: list[str]
    newest: Manifest | None
    """The session's newest version, whatever history and model it is of."""
    last_tally: Tally | None
    subagents: list[Subagent]


@dataclass(frozen=True, kw_only=True)
class Plan:
    """How the history is to be fitted to its budget, for which model and on which parent."""

    version: int
    served: ServedModel
    wants_rows: bool
    """Whether the request asks for soft tokens."""
    allows_rows: bool
    """Whether the worker's settings allow them."""
    has_network: bool
    """Whether they are wanted, allowed and to be had."""
    budget: Budget
    fingerprint: str
    parent: Manifest | None
    summary_parent: Manifest | None
    """The version whose summary is carried on."""
    team: Team
    draft: Draft | None
    """None if the history fits as it is."""
    covers: Span
    marker: Marker


@dataclass(frozen=True, kw_only=True)
class Summarised:
    """The text of the context. It has no fold if the history fits as it is."""

    fold: Fold | None = None
    source: str | None = None
    tokens_spent: int = 0
    notes: Notes = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Encoded:
    """The soft tokens, which are already stored."""

    soft_tokens: SoftTokensInfo
    tokens_spent: int = 0
    notes: Notes = field(default_factory=dict)
    filled: Fold | None = None
    """The fold with its notes, if they were already chosen beside this many soft tokens."""
