"""One training run, from conversations to a checkpoint that the service loads."""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from remory.engine.loading import choose_actor, load_actor
from remory.errors import InvalidInputError
from remory.hashing import hash_json
from remory.model import loading
from remory.model.checkpoint import Checkpoint, save_checkpoint
from remory.model.config import parse_config
from remory.model.encoder import Encoder
from remory.model.loading import is_folder
from remory.model.untrained import Shape, new_network, sized_config
from remory.settings import ModelSettings
from remory.training.conversations import Conversation, split_by_task
from remory.training.example_builder import ExampleBuilder
from remory.training.examples import Example, take
from remory.training.objectives import Objectives
from remory.training.options import Recipe
from remory.training.processes import join_processes
from remory.training.reporting import Reporter
from remory.training.run_folder import claim, plot_losses, snapshot_file
from remory.training.scaling import even_out_channels, released_weights
from remory.training.student import PrefixCache
from remory.training.summaries import choose_summariser, remembered
from remory.training.teacher import Lesson, TeacherCache
from remory.training.trainer import Stage, Trainer, plan_updates

_VALIDATION_SHARE = 0.1
_SCALE_SAMPLES = 32


@dataclass(frozen=True)
class _Lessons:
    train: list[Lesson]
    validation: list[Lesson]


class Run:
    """Loads the actor and makes a new network for it, which `train` then trains."""

    def __init__(
        self,
        conversations: Sequence[Conversation],
        recipe: Recipe,
        settings: ModelSettings,
        reporter: Reporter,
    ) -> None:
        self._recipe = recipe
        self._sides = split_by_task(conversations, recipe.holdout)
        if not self._sides["train"]:
            raise InvalidInputError(
                f"all {_count_tasks(conversations)} tasks are held out; "
                "add tasks, or lower --holdout"
            )
        self.accelerator, settings = join_processes(settings)
        device = loading.choose_device(settings.device)
        self._reporter = reporter if self.accelerator.is_main_process else Reporter()

        name, revision = choose_actor(settings, None)
        dtype = loading.choose_dtype(settings.dtype, device)
        actor, self._renderer, folder = load_actor(name, revision, settings, device, dtype)
        weights_hash = loading.hash_files(folder, loading.WEIGHT_FILES)
        self._actor_digest = hash_json([weights_hash, str(dtype)])

        # The checkpoint names its actor exactly: by its whole path, or by its commit on the hub.
        if is_folder(name):
            name = str(folder.absolute())
            revision = None
        else:
            revision = folder.name
        shape = Shape(
            architecture=recipe.architecture,
            ratio=recipe.ratio,
            num_layers=recipe.layers,
            block_tokens=recipe.block_tokens,
        )
        layout = self._renderer.derive_layout()
        self._raw_config = sized_config(actor, name, revision, layout, shape)
        self._raw_config["summary_contract"]["source"] = recipe.summary_source
        self._raw_config["seen_tasks"] = self._seen_tasks()

        config = parse_config(self._raw_config)
        network = new_network(config.network, actor, config.layout, recipe.seed).to(device)
        self.encoder = Encoder(actor, Checkpoint(config=config, network=network, digest=""))
        self._objectives = Objectives(self.encoder, PrefixCache(actor))

    def train(
        self, out: Path, cache: Path | None = None, save_every_s: float = 60
    ) -> dict[str, Any]:
        """Run every stage, write the checkpoint to `out`, and return a report.

        Safe to repeat: it goes on from the last snapshot, and gives the weights of an unbroken run.
        """
        is_main = self.accelerator.is_main_process
        network = self.encoder.network
        with claim(out, self._identity()) if is_main else nullcontext():
            self.accelerator.wait_for_everyone()
            stages = self._stages(out / "work", cache or out / "work" / "teacher")
            lessons = [lesson for update in stages[-1].updates for lesson in update]
            even_out_channels(network, (lesson.taps() for lesson in lessons[:_SCALE_SAMPLES]))
            trainer = Trainer(
                network,
                self.accelerator,
                snapshot_file(out),
                self._reporter,
                save_every_s=save_every_s,
                on_save=lambda progress: plot_losses(progress, out / "loss.png"),
            )
            for stage in stages:
                trainer.run(stage)
            report = {
                "actor": self._raw_config["target_model"],
                "parameters": sum(parameter.numel() for parameter in network.parameters()),
                "recipe": asdict(self._recipe),
                "tasks": {side: _count_tasks(runs) for side, runs in self._sides.items()},
                "examples": {stage.name: stage.num_examples for stage in stages},
                **trainer.progress.model_dump(),
            }
            if is_main:
                (out / "training.json").write_text(json.dumps(report) + "\n")
                save_checkpoint(out, self._raw_config, released_weights(network))
            return report

    def _seen_tasks(self) -> list[str]:
        """Return the hashes by which an evaluation knows what trained or tuned the checkpoint."""
        hashes = set()
        for conversation in (*self._sides["train"], *self._sides["validation"]):
            hashes |= {conversation.task_hash, conversation.content_hash}
        return sorted(hashes)

    def _identity(self) -> dict[str, Any]:
        """Return all that must be the same for a run to resume in a folder."""
        data = [
            [[run.task, run.messages, run.tools, run.summary, run.text] for run in side]
            for side in self._sides.values()
        ]
        options = asdict(self._recipe)
        lengths = options.pop("lengths")
        actor = hash_json([self._actor_digest, self.encoder.actor.context_limit])
        picker = self._raw_config["compressor"].get("picker")
        return {"data": hash_json(data), "actor": actor, "picker": picker, **options, **lengths}

    def _stages(self, work: Path, cache_folder: Path) -> list[Stage]:
        """Return the stages in order, with their examples cut and the teacher's cache filled."""
        recipe = self._recipe
        objectives = self._objectives
        cache = self._teacher_cache(cache_folder)
        builder = self._example_builder(work)
        scoring, others = self._split_parameters()

        cut_turns = partial(builder.compactions, spacing=recipe.lengths.room // 4)
        turns = self._lessons("turns", cut_turns, builder, cache)
        stages = []
        if self.encoder.network.picker:
            stages.append(
                self._stage("Picker", objectives.picking, scoring, turns, recipe.picker_epochs)
            )
        if recipe.stage1_epochs:
            passages = self._lessons("passages", builder.reconstructions, builder, cache)
            stages.append(
                self._stage(
                    "Stage I", objectives.reconstruction, others, passages, recipe.stage1_epochs
                )
            )
        stages.append(self._stage("Stage II", objectives.residual, others, turns, recipe.epochs))
        return stages

    def _stage(
        self,
        name: str,
        objective: Callable[[Lesson], Tensor],
        parameters: list[nn.Parameter],
        lessons: _Lessons,
        epochs: int,
    ) -> Stage:
        updates = plan_updates(
            lessons.train,
            min_examples=self._recipe.batch,
            min_targets=self._recipe.batch_targets,
            epochs=epochs,
            seed=self._recipe.seed,
        )
        return Stage(
            name=name,
            objective=objective,
            parameters=parameters,
            updates=updates,
            epochs=epochs,
            validation=lessons.validation,
            peak_rate=self._recipe.learning_rate,
        )

    def _split_parameters(self) -> tuple[list[nn.Parameter], list[nn.Parameter]]:
        """Return the parameters behind the picker's scores, and all of the others."""
        network = self.encoder.network
        scoring = network.picker.scoring_parameters() if network.picker else []
        # By identity, since `==` on tensors compares their values.
        scoring_ids = {id(parameter) for parameter in scoring}
        others = [each for each in network.parameters() if id(each) not in scoring_ids]
        return scoring, others

    def _teacher_cache(self, folder: Path) -> TeacherCache:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInputError(
                f"--cache {folder} cannot be written: {error.strerror}"
            ) from error
        taps = self.encoder.config.network.taps
        return TeacherCache(folder, self.encoder.actor, self._actor_digest, taps)

    def _example_builder(self, work: Path) -> ExampleBuilder:
        source = self._recipe.summary_source
        summarise = choose_summariser(source, self.encoder.actor, self.encoder.config)
        if source != "extractive":
            summarise = remembered(summarise, work / "summaries")
        return ExampleBuilder(
            renderer=self._renderer,
            config=self.encoder.config,
            context_limit=self.encoder.actor.context_limit,
            lengths=self._recipe.lengths,
            summarise=summarise,
        )

    def _lessons(
        self,
        kind: str,
        build: Callable[[Conversation], list[Example]],
        builder: ExampleBuilder,
        cache: TeacherCache,
    ) -> _Lessons:
        """Cut the conversations into examples with `build`, and have the teacher read them."""
        self._reporter.say(f"Cutting the conversations into {kind}")
        builder.skipped.clear()
        limit = self._recipe.limit
        validation_limit = max(1, round(limit * _VALIDATION_SHARE)) if limit else limit
        # A model's summaries are written by the first process, and read back by the others.
        is_extractive = self._recipe.summary_source == "extractive"
        with nullcontext() if is_extractive else self.accelerator.main_process_first():
            train = take(map(build, self._sides["train"]), limit)
            validation = take(map(build, self._sides["validation"]), validation_limit)
        if not train:
            raise InvalidInputError(
                f"the training tasks give no examples: {builder.explain_skips()}"
            )
        self._reporter.say(
            f"Examples: {sum(map(len, train))} for train, "
            f"{sum(map(len, validation))} for validation. "
            f"Skipped: {builder.explain_skips() or 'none'}"
        )
        self._fill_cache(cache, [*train, *validation])
        return _Lessons(
            train=[lesson for group in train for lesson in cache.lessons(group)],
            validation=[lesson for group in validation for lesson in cache.lessons(group)],
        )

    def _fill_cache(self, cache: TeacherCache, groups: list[list[Example]]) -> None:
        """Write this process's share of the missing files, and wait for the other processes."""
        groups_by_file = {cache.file_of(group): group for group in groups}
        share = slice(self.accelerator.process_index, None, self.accelerator.num_processes)
        ours = list(groups_by_file.items())[share]
        missing = [group for file, group in ours if not file.exists()]
        with self._reporter.step("Teacher", len(ours), len(ours) - len(missing)) as advance:
            for group in missing:
                cache.fill(group, self._objectives.prefixes.state_of(group[0]))
                advance("")
        self.accelerator.wait_for_everyone()


def _count_tasks(conversations: Sequence[Conversation]) -> int:
    return len({conversation.task for conversation in conversations})
