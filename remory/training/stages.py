"""The stages that train `picks`, `q1` and `q2`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from torch import Tensor, nn

from remory.training.lessons import Curriculum, Lessons
from remory.training.objectives import Objectives
from remory.training.scaling import even_out_channels
from remory.training.stage import Stage, in_passes, plan_updates
from remory.training.teacher import Lesson

_SCALE_SAMPLES = 32


@dataclass(frozen=True)
class Stages:
    """The picker if there is one, Stage I and Stage II."""

    objectives: Objectives
    curriculum: Curriculum
    pass_tokens: int

    def prepare(self) -> None:
        """Give the network the form in which it is trained, and a snapshot holds it."""
        lessons = self.curriculum.turns.train
        samples = lessons[:: max(1, len(lessons) // _SCALE_SAMPLES)]
        even_out_channels(self.objectives.encoder.network, (lesson.taps() for lesson in samples))

    def __iter__(self) -> Iterator[Stage]:
        objectives = self.objectives
        curriculum = self.curriculum
        recipe = curriculum.recipe
        network = objectives.encoder.network
        scoring = network.picker.scoring_parameters() if network.picker else []
        # By identity, since `==` on tensors compares their values.
        scoring_ids = {id(parameter) for parameter in scoring}
        others = [each for each in network.parameters() if id(each) not in scoring_ids]

        stage = partial(stage_of_lessons, curriculum=curriculum, pass_tokens=self.pass_tokens)
        if scoring and recipe.picker_epochs:
            yield stage(
                "Picker", objectives.picking, scoring, curriculum.turns, recipe.picker_epochs
            )
        if recipe.warm_up_epochs:
            yield stage(
                "Warm-up", objectives.warm_up, others, curriculum.passages, recipe.warm_up_epochs
            )
        if recipe.stage1_epochs:
            yield stage(
                "Stage I",
                objectives.reconstruction,
                others,
                curriculum.passages,
                recipe.stage1_epochs,
            )
        if recipe.epochs:
            yield stage("Stage II", objectives.residual, others, curriculum.turns, recipe.epochs)


def stage_of_lessons(
    name: str,
    objective: Callable[[Sequence[Lesson]], Tensor],
    parameters: list[nn.Parameter],
    lessons: Lessons,
    epochs: int,
    *,
    curriculum: Curriculum,
    pass_tokens: int,
) -> Stage:
    recipe = curriculum.recipe
    passes = partial(
        in_passes,
        objective,
        pass_tokens=pass_tokens,
        num_processes=curriculum.accelerator.num_processes,
    )
    updates = plan_updates(
        lessons.train,
        min_examples=recipe.batch,
        min_targets=recipe.batch_targets,
        epochs=epochs,
        seed=recipe.seed,
    )
    return Stage(
        name=name,
        parameters=parameters,
        updates=[passes(update) for update in updates],
        epochs=epochs,
        validation=passes(lessons.validation),
        peak_rate=recipe.learning_rate,
    )
