"""One evaluation of the checkpoint that the settings name."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import islice
from typing import Any

import torch
from accelerate.utils import gather_object

from remory.context.render import common_length
from remory.engine.loading import load_encoder
from remory.errors import InvalidInputError
from remory.evaluation import summhay
from remory.evaluation.conditions import (
    Case,
    Reading,
    Score,
    compact_in_turn,
    read_conditions,
    score,
    wrong_rows,
)
from remory.evaluation.planting import plant_values, planted_values
from remory.evaluation.statistics import summarise_marks, summarise_values, with_breakdowns
from remory.evaluation.values import Value, needed_values
from remory.history.messages import calls_of
from remory.model.architectures import make_encoder
from remory.model.checkpoint import Checkpoint
from remory.model.untrained import as_before_training
from remory.settings import ModelSettings
from remory.training.conversations import Conversation
from remory.training.cutting import Cutter, Order
from remory.training.example_builder import ExampleBuilder
from remory.training.examples import Example, take
from remory.training.losses import log_probabilities
from remory.training.options import Lengths, SummarySource
from remory.training.processes import join_processes
from remory.training.reporting import Reporter
from remory.training.student import PrefixCache
from remory.training.summaries import choose_summariser

_EXAMPLES_PER_PLANTED_RUN = 10
_PLANTED_COMPACTIONS = {"one": 1, "five": 5}


class Evaluation:
    """Loads the checkpoint and its actor, and measures them on conversations or on SummHay."""

    def __init__(
        self,
        settings: ModelSettings,
        lengths: Lengths,
        summary_source: SummarySource | None,
        reporter: Reporter,
    ) -> None:
        self.accelerator, settings = join_processes(settings)
        self._reporter = reporter if self.accelerator.is_main_process else Reporter()
        self._encoder, self.description, self._renderer = load_encoder(settings)
        actor = self._encoder.actor
        config = self._encoder.config
        if summary_source is None:
            summary_source = "actor" if self.description.actor_summarises else "extractive"
        self.summary_source: SummarySource = summary_source
        self._prefixes = PrefixCache(actor)
        checkpoint = Checkpoint(config=config, network=self._encoder.network, digest="")
        self._untrained = make_encoder(actor, as_before_training(checkpoint, actor))
        self._spell = cache(lambda token: self._renderer.decode([token]))
        self._builder = ExampleBuilder(
            renderer=self._renderer,
            config=config,
            context_limit=actor.context_limit,
            lengths=lengths,
            summarise=choose_summariser(self.summary_source, actor, config),
            shares=(config.budget_share,),
            with_text_only=True,
        )

    def next_turns(
        self, conversations: Sequence[Conversation], limit: int | None
    ) -> dict[str, Any]:
        """Score the assistant's turns in those conversations that the checkpoint has not seen.

        Each is played as an agent would play it, compacting whenever half the room has filled.
        """
        unseen = [each for each in conversations if self._is_unseen(each)]
        num_seen = len(conversations) - len(unseen)
        if num_seen:
            self._builder.skipped["the checkpoint was trained or tuned on the task"] = num_seen
        with Cutter.for_data(self._builder, len(unseen), torch.get_num_threads()) as cutter:
            groups = self._cut(cutter, unseen, limit)
            skipped = dict(self._builder.skipped)
            num_runs = max(2, sum(map(len, groups)) // _EXAMPLES_PER_PLANTED_RUN)
            planted = self._cut_planted(cutter, unseen, num_runs)

        scores = self._scores(groups, lambda example: needed_values(example, self._renderer))
        values = {"needed": summarise_values(scores)}
        for name, chains in planted.items():
            marked = self._scores(
                chains, partial(planted_values, renderer=self._renderer), last_only=True
            )
            values[f"planted_{name}"] = summarise_values(marked)
        return with_breakdowns(scores) | {"values": values, "skipped": skipped}

    def last_turns(self, cases: Sequence[tuple[Conversation, int]]) -> list[Score]:
        """Score only the call that ends each conversation, after that many compactions."""
        groups = []
        for conversation, count in cases:
            group = self._builder.compactions(conversation, spacing=None, count=count)
            if group and calls_of(group[-1].reply) == calls_of(conversation.messages[-1]):
                groups.append(group)
        return self._scores(self._take_with_donors(groups, None), lambda _: [], last_only=True)

    def _cut(
        self, cutter: Cutter, conversations: Sequence[Conversation], limit: int | None
    ) -> list[list[Example]]:
        spacing = self._builder.lengths.room // 2
        with self._reporter.step("Cutting examples", limit or len(conversations)) as advance:

            def counted(examples: list[Example]) -> list[Example]:
                # With a limit the bar counts examples, and without one it counts conversations.
                for _ in range(len(examples) if limit else 1):
                    advance("")
                return examples

            groups = cutter.cut(Order(each, spacing) for each in conversations)
            return self._take_with_donors(map(counted, groups), limit)

    def _cut_planted(
        self, cutter: Cutter, conversations: Sequence[Conversation], num_runs: int
    ) -> dict[str, list[list[Example]]]:
        """Plant values in some runs, and return each one's compactions, by how many there are.

        The same runs are in both lists, and each is of a task of its own.
        """
        one_for_each_task = {each.task: each for each in reversed(conversations)}
        in_order = [each for each in conversations if one_for_each_task[each.task] is each]
        planted = filter(None, (plant_values(each, self._builder) for each in in_order))
        counts = _PLANTED_COMPACTIONS
        orders = (
            Order(each, None, count, max_targets=self._builder.context_limit)
            for each in planted
            for count in counts.values()
        )
        cut = cutter.cut(orders)
        chains: dict[str, list[list[Example]]] = {name: [] for name in counts}
        for first in cut:
            groups = dict(zip(counts, [first, *islice(cut, len(counts) - 1)], strict=True))
            if all(len(groups[name]) == count for name, count in counts.items()):
                for name, group in groups.items():
                    chains[name].append(group)
            if len(chains["one"]) == num_runs:
                break
        # A wrong memory takes a second run.
        return chains if len(chains["one"]) > 1 else {name: [] for name in counts}

    def _scores(
        self,
        groups: list[list[Example]],
        find_values: Callable[[Example], list[Value]],
        *,
        last_only: bool = False,
    ) -> list[Score]:
        scores = [
            score(self._encoder.actor, case, readings, find_values(case.example), self._spell)
            for case, readings in self._read(groups, last_only=last_only)
        ]
        return list(gather_object(scores))

    def attribution(
        self, questions: Sequence[summhay.Question], limit: int | None
    ) -> dict[str, Any]:
        """Measure how likely the actor finds the right document's number, among the three."""
        answers = [
            self._renderer.encode(f"{summhay.ANSWER_OPENING}{number}") for number in summhay.NUMBERS
        ]
        # The answers differ first at this token, which is the one that is marked.
        deciding = min(common_length(answers[0], other) for other in answers)
        candidates = [ids[deciding] for ids in answers]
        right_answers = {question.conversation.task: question.answer for question in questions}

        # A question's documents may be longer than --max-history.
        reach = max(self._encoder.actor.context_limit, self._builder.lengths.max_history)
        builder = replace(self._builder, lengths=replace(self._builder.lengths, max_history=reach))

        def cut(question: summhay.Question) -> list[Example]:
            target_ids = answers[question.answer][: deciding + 1]
            examples = builder.compactions(question.conversation, spacing=None)
            return [replace(example, target_ids=target_ids) for example in examples]

        groups = self._take_with_donors(map(cut, questions), limit)
        marks = []
        for case, readings in self._read(groups):
            task = case.example.conversation.task
            marks.append(self._mark(task, readings, candidates, right_answers[task]))
        return summarise_marks(gather_object(marks))

    def _is_unseen(self, conversation: Conversation) -> bool:
        hashes = (conversation.task_hash, conversation.content_hash)
        is_for_testing = conversation.split in (None, "test")
        return is_for_testing and self._encoder.config.seen_tasks.isdisjoint(hashes)

    @torch.no_grad()
    def _mark(
        self, task: str, readings: dict[str, Reading], candidates: list[int], right: int
    ) -> summhay.Mark:
        """Mark one question. `right` is an index into the `candidates` for the last target."""
        nll = {}
        is_right = {}
        for name, reading in readings.items():
            over_vocabulary = log_probabilities(self._encoder.actor, reading.final_states[-1:])[0]
            over_candidates = over_vocabulary[candidates].log_softmax(0)
            nll[name] = -float(over_candidates[right])
            is_right[name] = int(over_candidates.argmax()) == right
        return summhay.Mark(task=task, nll=nll, is_right=is_right)

    def _take_with_donors(
        self, groups: Iterable[list[Example]], limit: int | None
    ) -> list[list[Example]]:
        """Return the first `limit` examples that can borrow a wrong memory from another task."""
        pairing = _Pairing(limit)
        released = (ready for group in groups if group for ready in pairing.add(group))
        taken = take(released, limit)
        if pairing.num_waiting:
            reason = (
                "no other task of its source can lend a wrong memory, which takes two unseen tasks"
            )
            self._builder.skipped[reason] += pairing.num_waiting
        if not taken:
            reasons = self._builder.explain_skips() or "it has no messages"
            raise InvalidInputError(f"the data gives no examples: {reasons}")
        return taken

    def _read(
        self, groups: list[list[Example]], *, last_only: bool = False
    ) -> Iterator[tuple[Case, dict[str, Reading]]]:
        """Compact this process's share of the conversations, and yield each case's readings."""
        # Sorted, so that neighbours share their system prompt's cache.
        groups = sorted(groups, key=lambda group: group[0].prefix_ids)
        groups = groups[self.accelerator.process_index :: self.accelerator.num_processes]
        compacted = []
        with self._reporter.step("Compacting", len(groups)) as advance:
            for group in groups:
                cases = compact_in_turn(self._encoder, self._untrained, self._prefixes, group)
                compacted.append(cases[-1:] if last_only else cases)
                advance("")
        ours = [case for cases in compacted for case in cases]
        # In an order that the number of processes does not change.
        donors = sorted(gather_object(ours), key=lambda case: case.place)
        wrong = partial(wrong_rows, cases=donors)
        with self._reporter.step("Scoring", len(ours)) as advance:
            for cases in compacted:
                all_readings = read_conditions(self._encoder, self._prefixes, cases, wrong)
                for case, readings in zip(cases, all_readings, strict=True):
                    yield case, readings
                    advance("")


class _Pairing:
    """Holds back a source's conversations until it has two tasks, which can swap memories."""

    def __init__(self, limit: int | None) -> None:
        self._remaining = limit
        """How many more examples are wanted, or None for all of them."""
        self._waiting: dict[str, list[list[Example]]] = {}
        self._paired_sources: set[str] = set()

    @property
    def num_waiting(self) -> int:
        """How many conversations are still held back."""
        return sum(len(groups) for groups in self._waiting.values())

    def add(self, group: list[Example]) -> list[list[Example]]:
        """Take one conversation's examples, and return the groups that can now be used."""
        conversation = group[0].conversation
        if conversation.source in self._paired_sources:
            return self._release([group])
        waiting = self._waiting.setdefault(conversation.source, [])
        if not waiting or waiting[0][0].conversation.task == conversation.task:
            waiting.append(group)
            return []
        # Both tasks of a source's first pair must get within the limit.
        if self._remaining is not None and self._remaining < 2:
            return []
        first, *rest = self._waiting.pop(conversation.source)
        if self._remaining is not None:
            first = first[: self._remaining - 1]
        self._paired_sources.add(conversation.source)
        return self._release([first, group, *rest])

    def _release(self, groups: list[list[Example]]) -> list[list[Example]]:
        if self._remaining is not None:
            self._remaining -= sum(len(group) for group in groups)
        return groups
