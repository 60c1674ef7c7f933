"""One evaluation of the checkpoint that the settings name."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate.utils import gather_object

from remory.context.render import common_length
from remory.engine.loading import load_encoder
from remory.errors import InvalidInputError
from remory.evaluation import summhay
from remory.evaluation.conditions import Case, Reading, compact_in_turn, read_conditions, score, wrong_rows
from remory.evaluation.statistics import summarise_marks, with_breakdowns
from remory.settings import ModelSettings
from remory.training.conversations import Conversation
from remory.training.examples import Example, ExampleBuilder, take
from remory.training.objectives import log_probabilities
from remory.training.options import Lengths, SummarySource
from remory.training.processes import join_processes
from remory.training.reporting import Reporter
from remory.training.student import PrefixCache
from remory.training.summaries import choose_summariser


class Evaluation:
    def __init__(
        self, settings: ModelSettings, lengths: Lengths, summary_source: SummarySource | None, reporter: Reporter
    ) -> None:
        self.accelerator, settings = join_processes(settings)
        self._reporter = reporter if self.accelerator.is_main_process else Reporter()
        self._encoder, self.description, self._renderer = load_encoder(settings)
        actor, config = self._encoder.actor, self._encoder.config
        self.summary_source: SummarySource = summary_source or (
            "actor" if self.description.actor_summarises else "extractive"
        )
        self._prefixes = PrefixCache(actor)
        self._builder = ExampleBuilder(
            renderer=self._renderer,
            config=config,
            context_limit=actor.context_limit,
            lengths=lengths,
            summarise=choose_summariser(self.summary_source, actor, config),
        )

    def next_turns(self, conversations: Sequence[Conversation], limit: int | None) -> dict[str, Any]:
        """Plays each conversation as an agent would, compacting whenever half the room has filled again."""
        known = self._encoder.config.seen_tasks
        unseen = [
            each
            for each in conversations
            if each.split in (None, "test") and known.isdisjoint((each.task_hash, each.content_hash))
        ]
        if seen := len(conversations) - len(unseen):
            self._builder.skipped["the checkpoint was trained or tuned on the task"] = seen
        with self._reporter.step("Cutting examples", limit or len(unseen)) as advance:

            def cut(conversation: Conversation) -> list[Example]:
                examples = self._builder.compactions(conversation, self._builder.lengths.room // 2)
                for _ in range(len(examples) if limit else 1):
                    advance("")
                return examples

            groups = self._with_donors(map(cut, unseen), limit)
        scores = [score(self._encoder, *each) for each in self._read(groups)]
        return with_breakdowns(gather_object(scores)) | {"skipped": dict(self._builder.skipped)}

    def attribution(self, questions: Sequence[summhay.Question], limit: int | None) -> dict[str, Any]:
        """How likely the actor finds the right document's number, among the three."""
        encode = self._renderer.encode
        answers = [encode(f"{summhay.ANSWER_OPENING}{number}") for number in summhay.NUMBERS]
        shared = min(common_length(answers[0], other) for other in answers)
        candidates = [ids[shared] for ids in answers]
        reach = max(self._encoder.actor.context_limit, self._builder.lengths.max_history)
        builder = replace(self._builder, lengths=replace(self._builder.lengths, max_history=reach))
        right = {each.conversation.task: each.answer for each in questions}

        def asked(question: summhay.Question) -> list[Example]:
            examples = builder.compactions(question.conversation, spacing=None)
            return [replace(each, target_ids=answers[question.answer][: shared + 1]) for each in examples]

        @torch.no_grad()
        def marked(task: str, readings: dict[str, Reading]) -> summhay.Mark:
            odds = {
                name: log_probabilities(self._encoder.actor, reading.final_states[-1:])[0, candidates].log_softmax(0)
                for name, reading in readings.items()
            }
            return summhay.Mark(
                task=task,
                nll={name: -float(each[right[task]]) for name, each in odds.items()},
                is_right={name: int(each.argmax()) == right[task] for name, each in odds.items()},
            )

        read = self._read(self._with_donors(map(asked, questions), limit))
        return summarise_marks(gather_object([marked(case.example.conversation.task, each) for case, each in read]))

    def _with_donors(self, groups: Iterable[list[Example]], limit: int | None) -> list[list[Example]]:
        """The first `limit` examples among those that another task of their source can lend a wrong memory to."""
        waiting: dict[str, list[list[Example]]] = {}
        paired: set[str] = set()
        count = 0

        def release() -> Iterator[list[Example]]:
            nonlocal count
            for group in filter(None, groups):
                own = group[0].conversation
                held = waiting.setdefault(own.source, [])
                if own.source in paired:
                    batch = [group]
                elif not held or held[0][0].conversation.task == own.task:
                    held.append(group)
                    continue
                elif limit is not None and limit - count < 2:
                    continue
                else:
                    # Both tasks of a source's first pair must get within the limit.
                    first, *rest = waiting.pop(own.source)
                    batch = [first[: None if limit is None else limit - count - 1], group, *rest]
                    paired.add(own.source)
                count += sum(map(len, batch))
                yield from batch

        taken = take(release(), limit)
        if lonely := sum(map(len, waiting.values())):
            self._builder.skipped[
                "no other task of its source can lend a wrong memory, which takes two unseen tasks"
            ] += lonely
        if not taken:
            raise InvalidInputError(
                f"the data gives no examples: {self._builder.explain_skips() or 'it has no messages'}"
            )
        return taken

    def _read(self, groups: list[list[Example]]) -> Iterator[tuple[Case, dict[str, Reading]]]:
        """This process's share. Sorted, so that neighbours share their system prompt's cache."""
        groups = sorted(groups, key=lambda group: group[0].prefix_ids)
        groups = groups[self.accelerator.process_index :: self.accelerator.num_processes]
        compacted = []
        with self._reporter.step("Compacting", len(groups)) as advance:
            for group in groups:
                compacted.append(compact_in_turn(self._encoder, self._prefixes, group))
                advance("")
        ours = [case for cases in compacted for case in cases]
        # In an order that the number of processes does not change.
        donors = sorted(gather_object(ours), key=lambda case: case.place)
        wrong = partial(wrong_rows, cases=donors)
        with self._reporter.step("Scoring", len(ours)) as advance:
            for cases in compacted:
                for each in zip(cases, read_conditions(self._encoder, self._prefixes, cases, wrong), strict=True):
                    yield each
                    advance("")
