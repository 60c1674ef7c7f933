"""The stages that train `packs`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import chain
from typing import cast

import numpy as np
from torch import Tensor, nn

from remory.errors import InvalidInputError
from remory.training.conversations import Split
from remory.training.lessons import Curriculum
from remory.training.packing_objectives import PackingObjectives
from remory.training.passages import rendered
from remory.training.quizzes import Quizzes
from remory.training.stage import Pass, Stage
from remory.training.stages import stage_of_lessons

_SHORTEST_QUIZ = 48
_GROWING_SHARE = 0.4
"""Quizzes grow to their full length over this share of Stage I. Short ones teach faster."""
_VALIDATION_LENGTHS = (1 / 16, 1 / 4, 1 / 2)
"""As shares of the longest quiz."""
_POSITIONS_PER_TOKEN = 2
"""A quiz's text is read as soft tokens or as it is, and then again as quotations."""
_STAGE_2_SHARE_OF_RATE = 0.2
# Each kind of quiz has random numbers of its own.
_FOR_STAGE_1, _FOR_STAGE_2, _FOR_VALIDATION = range(3)


@dataclass
class PackingStages:
    """Stage I teaches the writer, the picker's stage the scorer, and Stage II the writer again."""

    objectives: PackingObjectives
    curriculum: Curriculum
    pass_tokens: int

    def prepare(self) -> None:
        """Turns are cut only after Stage I, so data that has none is refused now."""
        if self.curriculum.recipe.picker_epochs or self.curriculum.recipe.epochs:
            self.curriculum.require_turns()

    def __iter__(self) -> Iterator[Stage]:
        recipe = self.curriculum.recipe
        if recipe.stage1_epochs:
            yield self._stage_1()
        if recipe.picker_epochs:
            yield stage_of_lessons(
                "Picker",
                self.objectives.picking,
                list(self.objectives.encoder.network.scorer.parameters()),
                self.curriculum.untaught_turns,
                recipe.picker_epochs,
                curriculum=self.curriculum,
                pass_tokens=self.pass_tokens,
            )
        if recipe.epochs:
            yield self._stage_2()

    def _stage_1(self) -> Stage:
        recipe = self.curriculum.recipe
        epoch_tokens = self._training_quizzes.num_tokens
        if recipe.limit:
            epoch_tokens = min(epoch_tokens, recipe.limit * self._longest_quiz)
        total = recipe.stage1_epochs * math.ceil(epoch_tokens / recipe.stage1_tokens)
        updates = []
        for number in range(total):
            grown = min(1, (number + 1) / (_GROWING_SHARE * total))
            updates.append(self._quiz_passes(recipe.stage1_tokens, grown, _FOR_STAGE_1, number))
        return Stage(
            name="Stage I",
            parameters=list(self.objectives.encoder.network.writer.parameters()),
            matrices=self._matrices,
            updates=updates,
            epochs=recipe.stage1_epochs,
            validation=self._validation_quizzes,
            peak_rate=recipe.learning_rate,
        )

    def _stage_2(self) -> Stage:
        """Replies seldom quote old values. Quizzes go on beside them, so that skill is kept."""
        recipe = self.curriculum.recipe
        lessons = self.curriculum.turns
        stage = stage_of_lessons(
            "Stage II",
            self.objectives.residual,
            list(self.objectives.encoder.network.writer.parameters()),
            lessons,
            recipe.epochs,
            curriculum=self.curriculum,
            pass_tokens=self.pass_tokens,
        )
        num_targets = sum(len(lesson.example.target_ids) for lesson in lessons.train)
        quiz_tokens = math.ceil(num_targets * recipe.epochs / len(stage.updates) / 2)
        updates = []
        for number, passes in enumerate(stage.updates):
            quizzes = self._quiz_passes(quiz_tokens, 1, _FOR_STAGE_2, number)
            updates.append([*passes, *(replace(each, num_examples=0) for each in quizzes)])
        return replace(
            stage,
            updates=updates,
            guard=self._validation_quizzes,
            matrices=self._matrices,
            peak_rate=_STAGE_2_SHARE_OF_RATE * recipe.learning_rate,
        )

    @property
    def _matrices(self) -> list[nn.Parameter]:
        modules = self.objectives.encoder.network.writer.modules()
        return [cast(nn.Parameter, each.weight) for each in modules if isinstance(each, nn.Linear)]

    @property
    def _longest_quiz(self) -> int:
        encoder = self.objectives.encoder
        in_largest_memory = encoder.config.memory_budget * encoder.config.network.ratio
        stage1_tokens = self.curriculum.recipe.stage1_tokens
        return min(in_largest_memory, encoder.actor.context_limit // 3, stage1_tokens)

    @cached_property
    def _training_quizzes(self) -> Quizzes:
        quizzes = self._quizzes_of("train")
        if quizzes is None:
            raise InvalidInputError("the training tasks have no text after their prefixes")
        return quizzes

    @cached_property
    def _validation_quizzes(self) -> list[Pass]:
        quizzes = self._quizzes_of("validation")
        if quizzes is None:
            return []
        # A quiz has several times as many targets as a turn.
        count = math.ceil(self.curriculum.num_validation_examples / 4 / len(_VALIDATION_LENGTHS))
        passes = []
        for number, share in enumerate(_VALIDATION_LENGTHS):
            length = math.ceil(share * self._longest_quiz)
            passes += self._passes(quizzes, length, count, _FOR_VALIDATION, number)
        return passes

    def _quizzes_of(self, side: Split) -> Quizzes | None:
        builder = self.curriculum.cutter.builder
        texts = [rendered(each, builder) for each in self.curriculum.sides[side]]
        text = np.fromiter(chain.from_iterable(texts), dtype=np.int64)
        if not len(text):
            return None
        network = self.objectives.encoder.network
        return Quizzes(text, network.table, network.config.ratio, builder.renderer.encode("\n"))

    def _quiz_passes(self, num_tokens: int, grown: float, purpose: int, number: int) -> list[Pass]:
        """Return one update's quizzes, of one length. Long ones are the likelier."""
        longest = min(self._longest_quiz, num_tokens)
        shortest = min(_SHORTEST_QUIZ, longest)
        chance = np.random.default_rng([self.curriculum.recipe.seed, purpose, number]).random()
        length = round(shortest * (longest / shortest) ** (grown * math.sqrt(chance)))
        count = round(num_tokens / length)
        return self._passes(self._training_quizzes, num_tokens // count, count, purpose, number)

    def _passes(
        self, quizzes: Quizzes, length: int, count: int, purpose: int, number: int
    ) -> list[Pass]:
        positions = _POSITIONS_PER_TOKEN * length + len(self.objectives.opening_ids)
        per_process = math.ceil(count / self.curriculum.accelerator.num_processes)
        per_pass = max(1, min(per_process, self.pass_tokens // positions))
        # Each quiz has its own seed, so that the data does not depend on how it is batched.
        seeds = [
            [self.curriculum.recipe.seed, purpose, number, index + 1] for index in range(count)
        ]
        passes = []
        for first in range(0, count, per_pass):
            own = seeds[first : first + per_pass]
            losses = partial(self._quiz_losses, quizzes, length, own, purpose != _FOR_VALIDATION)
            passes.append(Pass(losses, len(own), len(own) * positions))
        return passes

    def _quiz_losses(
        self, quizzes: Quizzes, length: int, seeds: list[list[int]], may_scramble: bool
    ) -> Tensor:
        generators = (np.random.default_rng(seed) for seed in seeds)
        drawn = [quizzes.draw(length, random, may_scramble=may_scramble) for random in generators]
        return self.objectives.reconstruction(drawn)
