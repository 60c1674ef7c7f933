"""One training run, from conversations to a checkpoint that the service loads."""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from torch import Tensor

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
from remory.training.conversations import Conversation, Split, split_by_task
from remory.training.examples import Example, ExampleBuilder, take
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
    def __init__(
        self, conversations: Sequence[Conversation], recipe: Recipe, settings: ModelSettings, reporter: Reporter
    ) -> None:
        self._recipe, self._sides = recipe, split_by_task(conversations, recipe.holdout)
        if not self._sides["train"]:
            raise InvalidInputError(
                f"all {len({each.task for each in conversations})} tasks are held out; add tasks, or lower --holdout"
            )
        self.accelerator, settings = join_processes(settings)
        device = loading.choose_device(settings.device)
        self._reporter = reporter if self.accelerator.is_main_process else Reporter()

        name, revision = choose_actor(settings, None)
        dtype = loading.choose_dtype(settings.dtype, device)
        actor, self._renderer, folder = load_actor(name, revision, settings, device, dtype)
        self._actor_digest = hash_json([loading.hash_files(folder, loading.WEIGHT_FILES), str(dtype)])
        name, revision = (str(folder.absolute()), None) if is_folder(name) else (name, folder.name)
        shape = Shape(
            architecture=recipe.architecture,
            ratio=recipe.ratio,
            num_layers=recipe.layers,
            block_tokens=recipe.block_tokens,
        )
        self._raw_config = sized_config(actor, name, revision, self._renderer.derive_layout(), shape)
        self._raw_config["summary_contract"]["source"] = recipe.summary_source
        used = (*self._sides["train"], *self._sides["validation"])
        seen = {digest for each in used for digest in (each.task_hash, each.content_hash)}
        self._raw_config["seen_tasks"] = sorted(seen)
        config = parse_config(self._raw_config)
        network = new_network(config.network, actor, config.layout, recipe.seed).to(device)
        self.encoder = Encoder(actor, Checkpoint(config=config, network=network, digest=""))
        self._objectives = Objectives(self.encoder, PrefixCache(actor))

    def train(self, out: Path, cache: Path | None = None, save_every_s: float = 60) -> dict[str, Any]:
        """Safe to repeat: it goes on from the last snapshot, and gives the weights of an unbroken run."""
        is_main, network = self.accelerator.is_main_process, self.encoder.network
        with claim(out, self._identity()) if is_main else nullcontext():
            self.accelerator.wait_for_everyone()
            stages = self._stages(out / "work", cache or out / "work" / "teacher")
            samples = [lesson for update in stages[-1].updates for lesson in update][:_SCALE_SAMPLES]
            even_out_channels(network, (lesson.taps() for lesson in samples))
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
                "parameters": sum(each.numel() for each in network.parameters()),
                "recipe": asdict(self._recipe),
                "tasks": {side: len({each.task for each in runs}) for side, runs in self._sides.items()},
                "examples": {stage.name: sum(map(len, stage.updates)) // stage.epochs for stage in stages},
                **trainer.progress.model_dump(),
            }
            if is_main:
                (out / "training.json").write_text(json.dumps(report) + "\n")
                save_checkpoint(out, self._raw_config, released_weights(network))
            return report

    def _identity(self) -> dict[str, Any]:
        data = [[[c.task, c.messages, c.tools, c.summary, c.text] for c in runs] for runs in self._sides.values()]
        options = asdict(self._recipe)
        lengths = options.pop("lengths")
        actor = hash_json([self._actor_digest, self.encoder.actor.context_limit])
        picker = self._raw_config["compressor"].get("picker")
        return {"data": hash_json(data), "actor": actor, "picker": picker, **options, **lengths}

    def _stages(self, work: Path, cache_folder: Path) -> list[Stage]:
        recipe, encoder, objectives = self._recipe, self.encoder, self._objectives
        try:
            cache_folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInputError(f"--cache {cache_folder} cannot be written: {error.strerror}") from error
        cache = TeacherCache(cache_folder, encoder.actor, self._actor_digest, encoder.config.network.taps)
        summarise = choose_summariser(recipe.summary_source, encoder.actor, encoder.config)
        builder = ExampleBuilder(
            renderer=self._renderer,
            config=encoder.config,
            context_limit=encoder.actor.context_limit,
            lengths=recipe.lengths,
            summarise=summarise if recipe.summary_source == "extractive" else remembered(summarise, work / "summaries"),
        )
        picker = encoder.network.picker
        scorer = picker.scoring_parameters() if picker else []
        others = [each for each in encoder.network.parameters() if all(each is not other for other in scorer)]

        def stage(name: str, objective: Callable[[Lesson], Tensor], lessons: _Lessons, epochs: int) -> Stage:
            return Stage(
                name=name,
                objective=objective,
                parameters=scorer if name == "Picker" else others,
                updates=plan_updates(
                    lessons.train,
                    min_examples=recipe.batch,
                    min_targets=recipe.batch_targets,
                    epochs=epochs,
                    seed=recipe.seed,
                ),
                epochs=epochs,
                validation=lessons.validation,
                peak_rate=recipe.learning_rate,
            )

        turns = self._lessons("turns", lambda each: builder.compactions(each, recipe.lengths.room // 4), builder, cache)
        stages = [stage("Picker", objectives.picking, turns, recipe.picker_epochs)] if picker else []
        if recipe.stage1_epochs:
            passages = self._lessons("passages", builder.reconstructions, builder, cache)
            stages.append(stage("Stage I", objectives.reconstruction, passages, recipe.stage1_epochs))
        return [*stages, stage("Stage II", objectives.residual, turns, recipe.epochs)]

    def _lessons(
        self, kind: str, build: Callable[[Conversation], list[Example]], builder: ExampleBuilder, cache: TeacherCache
    ) -> _Lessons:
        limit = self._recipe.limit
        limits: dict[Split, int | None] = {
            "train": limit,
            "validation": limit and max(1, round(limit * _VALIDATION_SHARE)),
        }
        self._reporter.say(f"Cutting the conversations into {kind}")
        builder.skipped.clear()
        with nullcontext() if self._recipe.summary_source == "extractive" else self.accelerator.main_process_first():
            groups = {side: take(map(build, self._sides[side]), limit) for side, limit in limits.items()}
        if not groups["train"]:
            raise InvalidInputError(f"the training tasks give no examples: {builder.explain_skips()}")
        counts = (f"{sum(map(len, each))} for {side}" for side, each in groups.items())
        self._reporter.say(f"Examples: {', '.join(counts)}. Skipped: {builder.explain_skips() or 'none'}")

        every = {cache.file_of(group): group for each in groups.values() for group in each}
        ours = list(every.items())[self.accelerator.process_index :: self.accelerator.num_processes]
        missing = [group for file, group in ours if not file.exists()]
        with self._reporter.step("Teacher", len(ours), len(ours) - len(missing)) as advance:
            for group in missing:
                cache.fill(group, self._objectives.prefixes.state_of(group[0]))
                advance("")
        self.accelerator.wait_for_everyone()
        return _Lessons(*([lesson for group in each for lesson in cache.lessons(group)] for each in groups.values()))
