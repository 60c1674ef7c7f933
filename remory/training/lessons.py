"""A run's lessons: its conversations cut into examples, and read by the teacher."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from typing import TypeVar

from accelerate import Accelerator

from remory.errors import InvalidInputError
from remory.training.conversations import Conversation, Split
from remory.training.cutting import Cutter, Order
from remory.training.episodes import episodes
from remory.training.examples import Example, take
from remory.training.options import SHARES, Recipe
from remory.training.passages import reconstructions
from remory.training.reporting import Reporter
from remory.training.student import PrefixCache
from remory.training.teacher import Lesson, TeacherCache

_Part = TypeVar("_Part")

Groups = list[list[Example]]
"""Examples, grouped by the text that the teacher reads for them."""


@dataclass(frozen=True)
class Lessons:
    train: list[Lesson]
    validation: list[Lesson]


@dataclass(kw_only=True)
class Curriculum:
    """Makes each kind of lesson when a stage first needs it."""

    sides: dict[Split, list[Conversation]]
    recipe: Recipe
    cutter: Cutter
    cache: TeacherCache
    prefixes: PrefixCache
    accelerator: Accelerator
    reporter: Reporter

    @cached_property
    def turns(self) -> Lessons:
        """The assistant's turns, for Stage II."""
        return Lessons(*(self._taught(groups) for groups in self._turn_groups))

    @cached_property
    def untaught_turns(self) -> Lessons:
        """The same for a stage that has no use for the teacher, whose files may not exist."""
        return Lessons(*(self._lessons(groups) for groups in self._turn_groups))

    @cached_property
    def passages(self) -> Lessons:
        """Passages to repeat, for the paper's Stage I."""
        builder = self.cutter.builder

        def cut(side: Split) -> Iterator[list[Example]]:
            longest = self.recipe.max_passage
            passages = [reconstructions(each, builder, longest) for each in self.sides[side]]
            return ([passage] for passage in _in_turns(passages))

        groups = self._take("passages", cut("train"), cut("validation"))
        return Lessons(*(self._taught(each) for each in groups))

    def require_turns(self) -> None:
        """Raise unless some training conversation gives an example. It stops at the first."""
        builder = self.cutter.builder
        parts = (part for each in self.sides["train"] for part in episodes(each, builder))
        with self._summaries_in_order():
            has_turns = any(builder.compactions(part, spacing=0) for part in parts)
        if not has_turns:
            raise self._no_examples()

    def validation_at(self, share: float) -> list[Lesson]:
        """Return the validation turns as they are with this share of soft tokens."""
        with self._summaries_in_order():
            groups = take(self._validation_turns((share,)), self.num_validation_examples)
        return self._taught(groups)

    @property
    def num_validation_examples(self) -> int:
        return min(
            self.recipe.validation_examples, self.recipe.limit or self.recipe.validation_examples
        )

    @cached_property
    def _turn_groups(self) -> tuple[Groups, Groups]:
        train = self.cutter.cut(Order(each, 0, shares=SHARES) for each in self._episodes("train"))
        return self._take("turns", train, self._validation_turns(SHARES))

    def _validation_turns(self, shares: tuple[float, ...]) -> Iterator[list[Example]]:
        # Neighbouring turns are much alike, so these are spread over more of the tasks.
        spacing = self.recipe.lengths.room // 2
        parts = self._validation_episodes
        return self.cutter.cut(Order(each, spacing, shares=shares) for each in parts)

    @cached_property
    def _validation_episodes(self) -> list[Conversation]:
        return self._episodes("validation")

    def _episodes(self, side: Split) -> list[Conversation]:
        return _in_turns([episodes(each, self.cutter.builder) for each in self.sides[side]])

    def _take(
        self, kind: str, train: Iterable[list[Example]], validation: Iterable[list[Example]]
    ) -> tuple[Groups, Groups]:
        self.reporter.say(f"Cutting the conversations into {kind}")
        builder = self.cutter.builder
        builder.skipped.clear()
        with self._summaries_in_order():
            for_training = take(train, self.recipe.limit)
            for_validation = take(validation, self.num_validation_examples)
        if not for_training:
            raise self._no_examples()
        self.reporter.say(
            f"Examples: {sum(map(len, for_training))} for train, "
            f"{sum(map(len, for_validation))} for validation. "
            f"Skipped: {builder.explain_skips() or 'none'}"
        )
        return for_training, for_validation

    def _no_examples(self) -> InvalidInputError:
        reasons = self.cutter.builder.explain_skips()
        return InvalidInputError(f"the training tasks give no examples: {reasons}")

    def _summaries_in_order(self) -> AbstractContextManager[None]:
        """A model's summaries are written by the first process, and read back by the others."""
        is_extractive = self.recipe.summary_source == "extractive"
        return nullcontext() if is_extractive else self.accelerator.main_process_first()

    def _lessons(self, groups: Groups) -> list[Lesson]:
        return [lesson for group in groups for lesson in self.cache.lessons(group)]

    def _taught(self, groups: Groups) -> list[Lesson]:
        """Write this process's share of the missing files, and wait for the other processes."""
        groups_by_file = {self.cache.file_of(group): group for group in groups}
        share = slice(self.accelerator.process_index, None, self.accelerator.num_processes)
        ours = list(groups_by_file.items())[share]
        missing = [group for file, group in ours if not file.exists()]
        # Sorted, so that neighbours share their prefix's cache.
        missing.sort(key=lambda group: group[0].prefix_ids)
        with self.reporter.step("Teacher", len(ours), len(ours) - len(missing)) as advance:
            for group in missing:
                self.cache.fill(group, self.prefixes.state_of(group[0]))
                advance("")
        self.accelerator.wait_for_everyone()
        return self._lessons(groups)


def _in_turns(parts: Sequence[Sequence[_Part]]) -> list[_Part]:
    """Return each conversation's first part, then each second one, so that a limit is fair."""
    return [part for row in zip_longest(*parts) for part in row if part is not None]
