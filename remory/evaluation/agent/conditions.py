"""The ways of fitting a task's history to one budget, which the agent measure compares."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from remory.context.budget import SUMMARY_SHARE, Budget
from remory.context.fold import Fold, Marker
from remory.engine.served import ServedModel
from remory.envelopes import SUMMARY_HEADING
from remory.evaluation.agent.episodes import Start
from remory.evaluation.agent.server import ModelServer
from remory.evaluation.agent.tasks import Task
from remory.evaluation.cuts import Run
from remory.evaluation.peers import keep_newest, mask_oldest, peer_context
from remory.history.messages import Message, Tool, without_annotations
from remory.settings import WorkerSettings
from remory.summary.checks import UnusableSummaryError
from remory.summary.dialect import THINKING_OFF
from remory.summary.endpoint import EndpointSummariser
from remory.summary.extractive import summarise_extractively
from remory.summary.task import SummaryTask
from remory.training.conversations import Conversation

BASELINE = "summary_plus_text"
MEMORY = "memory"
TEXT_CONDITIONS = ("full", "newest", "masking", "summary", BASELINE, "text", "text_with_tools")
_FEWEST_LOOKUP_TOKENS = 300
_MARKER = Marker.of("evaluation", "agent", 1, "")

WithSoftTokens = Callable[[Task, list[Tool], int], Start]
"""Compacts a task's history to a budget in the running service, which has the encoder."""


@dataclass(kw_only=True)
class _Summariser:
    """Has the agent's own model write summaries, as the workers do, and counts the tokens."""

    server: ModelServer
    settings: WorkerSettings
    context_tokens: int
    tokens: int = 0
    last_reply: str = ""

    def __call__(self, task: SummaryTask) -> str:
        summarise = EndpointSummariser(
            settings=self.settings,
            model=self.server.model,
            context_tokens=self.context_tokens,
            send=self._send,
        )
        return summarise(task)

    def _send(self, _: WorkerSettings, body: dict[str, Any]) -> tuple[str, bool]:
        reply = self.server.ask(body | THINKING_OFF)
        self.tokens += reply.tokens
        self.last_reply = reply.text
        return reply.text, not reply.is_cut_off


@dataclass(kw_only=True)
class _Compacted:
    """Where the compactions so far have left a history."""

    fold: Fold | None = None
    tasks: list[SummaryTask] = field(default_factory=list)
    """What each of them had summarised."""
    num_fallbacks: int = 0


class Conditions:
    """Makes each condition's context for one task. All but `full` fit the prefix plus `room`."""

    def __init__(
        self,
        task: Task,
        room: int,
        served: ServedModel,
        server: ModelServer,
        settings: WorkerSettings,
        with_soft_tokens: WithSoftTokens | None = None,
    ) -> None:
        self._task = task
        self._room = room
        self._served = served
        self._server = server
        self._settings = settings
        self._with_soft_tokens = with_soft_tokens
        self._run = self._run_of(task.history)
        self.budget = self._run.prefix_tokens + room
        self._ours: tuple[_Compacted, int] | None = None

    def start(self, condition: str) -> Start:
        task = self._task
        if condition == "full":
            return Start(messages=task.history)
        if condition in ("newest", "masking"):
            peer = keep_newest if condition == "newest" else mask_oldest
            shortened = peer_context(peer, self._run, task.compact_at, self._room)
            return Start(messages=[without_annotations(each) for each in shortened])
        if condition in ("summary", BASELINE):
            return self._summarised(fills_room=condition == BASELINE)
        if condition == MEMORY:
            assert self._with_soft_tokens is not None
            return self._with_soft_tokens(task, task.tools, self.budget)

        compacted, tokens = self._compacted()
        fold = compacted.fold
        messages = fold.context(task.history, _MARKER) if fold else task.history
        lookup_tokens = max(_FEWEST_LOOKUP_TOKENS, self._room)
        return Start(
            messages=messages,
            compaction_tokens=tokens,
            lookup_tokens=lookup_tokens if condition == "text_with_tools" else 0,
        )

    @property
    def unusable_summaries(self) -> tuple[int, int]:
        """How many of the model's summaries our pipeline threw away, and how many it wrote."""
        compacted, _ = self._compacted()
        return compacted.num_fallbacks, len(compacted.tasks)

    def _compacted(self) -> tuple[_Compacted, int]:
        """Return our own compactions' outcome, and the tokens that their summaries cost."""
        if self._ours is None:
            summarise = self._summariser()
            compacted = _Compacted()
            for length in self._task.compact_at:
                self._compact(self._task.history[:length], compacted, summarise)
            self._ours = compacted, summarise.tokens
        return self._ours

    def _compact(self, history: list[Message], state: _Compacted, summarise: _Summariser) -> None:
        """Take the steps that a worker takes for a text-only job. A test holds the two together."""
        description = self._served.description
        renderer = self._served.renderer
        budget = Budget(self.budget, history, self._task.tools, renderer, description.model.layout)
        if budget.history_fits:
            return
        parent = state.fold
        draft = budget.draft(folded_until=parent.end if parent else 0, node_rows=0, summary=None)
        most_tokens = min(self._settings.summary_max_tokens, description.context_limit // 4)
        task = SummaryTask(
            prefix=budget.prefix,
            history=budget.masked,
            start=parent.end if parent else draft.fold.start,
            end=draft.fold.end,
            previous=parent.written_summary if parent else None,
            target_tokens=min(draft.summary_target, most_tokens),
        )
        summary = task.previous or ""
        if task.start < task.end:
            state.tasks.append(task)
            try:
                summary = summarise(task)
            except UnusableSummaryError:
                state.num_fallbacks += 1
                summary = summarise_extractively(task)
        state.fold = budget.fill(draft, budget.add_summary(draft, summary, _MARKER), _MARKER, 0)

    def _summarised(self, *, fills_room: bool) -> Start:
        """Return the model's summary of what we fold, and the turns after that or all that fit."""
        compacted, _ = self._compacted()
        history = self._task.history
        if compacted.fold is None:
            return Start(messages=history)
        summarise = self._summariser()
        summary = None
        for task in compacted.tasks:
            # These conditions have no notes to fall back on, so they keep even a poor summary.
            summarise.last_reply = ""
            with suppress(UnusableSummaryError):
                summarise.last_reply = summarise(replace(task, previous=summary))
            summary = summarise.last_reply or summary

        renderer = self._served.renderer
        kept = renderer.decode(renderer.encode(summary or "")[: int(self._room * SUMMARY_SHARE)])
        message = {"role": "user", "content": SUMMARY_HEADING + kept}
        opening = self._run.opening
        first_kept = self._run.start if fills_room else compacted.fold.end
        run = self._run_of([*opening, *history[first_kept:]])
        run.opening = [*opening, message]
        context = peer_context(keep_newest, run, [len(run.messages)], self._room)
        messages = [without_annotations(each) for each in context]
        return Start(messages=messages, compaction_tokens=summarise.tokens)

    def _summariser(self) -> _Summariser:
        limit = self._settings.summary_context_tokens or self._served.description.context_limit
        return _Summariser(server=self._server, settings=self._settings, context_tokens=limit)

    def _run_of(self, messages: list[Message]) -> Run:
        task = self._task
        conversation = Conversation(
            task=task.name, source=task.family, file=Path(), messages=messages, tools=task.tools
        )
        return Run(conversation, self._served.renderer)
