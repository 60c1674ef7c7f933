"""One training run, from conversations to a checkpoint that the service loads."""

import json
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch

from remory.context.template import USER_FILLER
from remory.engine.checkpoint_names import checkpoint_location
from remory.engine.loading import choose_actor, load_actor
from remory.errors import InvalidInputError
from remory.hashing import hash_json
from remory.model import loading
from remory.model.actor import Actor
from remory.model.architectures import make_encoder
from remory.model.checkpoint import Checkpoint, load_checkpoint, save_checkpoint
from remory.model.config import CheckpointConfig, PackerConfig, parse_config
from remory.model.encoder import Encoder
from remory.model.loading import is_folder
from remory.model.untrained import Shape, new_network, sized_config
from remory.settings import ModelSettings
from remory.summary.extractive import summarise_extractively
from remory.summary.task import SummaryTask
from remory.training.conversations import Conversation, split_by_task
from remory.training.cutting import Cutter
from remory.training.example_builder import ExampleBuilder
from remory.training.lessons import Curriculum
from remory.training.objectives import Objectives
from remory.training.options import PASS_TOKENS, Recipe
from remory.training.packing_objectives import PackingObjectives
from remory.training.packing_stages import PackingStages
from remory.training.passages import rendered
from remory.training.processes import join_processes
from remory.training.reporting import Reporter
from remory.training.run_folder import Progress, claim, plot_losses, snapshot_file
from remory.training.scaling import released_weights
from remory.training.share import losses_by_share
from remory.training.stages import Stages
from remory.training.student import PrefixCache
from remory.training.summaries import choose_summariser, remembered
from remory.training.teacher import TeacherCache
from remory.training.trainer import Trainer
from remory.training.vocabulary import vocabulary_kinds


class Run:
    """Loads the actor and makes a new network for it, which `train` then trains."""

    def __init__(
        self,
        conversations: Sequence[Conversation],
        recipe: Recipe,
        settings: ModelSettings,
        reporter: Reporter,
    ) -> None:
        self._start = _load_start(recipe.start_from) if recipe.start_from else None
        if self._start:
            sizes = self._start.config.network
            assert isinstance(sizes, PackerConfig)
            recipe = replace(
                recipe, ratio=sizes.ratio, layers=sizes.num_layers, writer_width=sizes.hidden_size
            )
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

        name, revision = choose_actor(settings, self._start.config if self._start else None)
        dtype = loading.fastest_dtype(settings.dtype, device)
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
            writer_width=recipe.writer_width,
        )
        layout = self._renderer.derive_layout()
        self._raw_config = sized_config(actor, name, revision, layout, shape)
        self._raw_config["summary_contract"]["source"] = recipe.summary_source
        self._raw_config["seen_tasks"] = self._seen_tasks()
        self._raw_config["seed"] = recipe.seed

        config = parse_config(self._raw_config)
        if self._start:
            loading.check_fit(self._start.config, actor)
            network = self._start.network
            self._raw_config["compressor"] = self._start.raw_config["compressor"]
            self._raw_config["budget_share"] = self._start.config.budget_share
            config = parse_config(self._raw_config)
        elif recipe.architecture == "packs":
            builder = self._example_builder(config, actor, summarise_extractively)
            texts = (rendered(each, builder) for each in self._sides["train"])
            kinds = vocabulary_kinds(self._renderer, actor.vocabulary_size, texts)
            network = new_network(config, actor, kinds)
        else:
            network = new_network(config, actor)
        checkpoint = Checkpoint(config=config, network=network.to(device), digest="")
        self.encoder = make_encoder(actor, checkpoint)

    def train(
        self,
        out: Path,
        cache: Path | None = None,
        save_every_s: float = 60,
        pass_tokens: int = PASS_TOKENS,
    ) -> dict[str, Any]:
        """Run every stage, write the checkpoint to `out`, and return a report.

        Safe to repeat: it goes on from the last snapshot, and gives the weights of an unbroken run.
        """
        is_main = self.accelerator.is_main_process
        network = self.encoder.network
        summarise = self._summariser(out / "work")
        cutter = Cutter.for_data(
            self._example_builder(self.encoder.config, self.encoder.actor, summarise),
            len(self._sides["train"]),
            torch.get_num_threads(),
        )
        with claim(out, self._identity()) if is_main else nullcontext(), cutter:
            self.accelerator.wait_for_everyone()
            stages = self._stages(cutter, cache or out / "work" / "teacher", pass_tokens)
            stages.prepare()
            trainer = Trainer(
                network,
                self.accelerator,
                snapshot_file(out),
                self._reporter,
                save_every_s=save_every_s,
                on_save=lambda progress: plot_losses(progress, out / "loss.png"),
            )
            num_examples = {}
            for stage in stages:
                trainer.run(stage)
                num_examples[stage.name] = stage.num_examples

            by_share = {}
            if self._recipe.epochs:
                residual = stages.objectives.residual
                by_share = losses_by_share(residual, stages.curriculum, trainer, pass_tokens)
            if by_share:
                self._raw_config["budget_share"] = min(by_share, key=by_share.__getitem__)
            report = {
                "actor": self._raw_config["target_model"],
                "parameters": sum(parameter.numel() for parameter in network.parameters()),
                "recipe": asdict(self._recipe),
                "tasks": {side: _count_tasks(runs) for side, runs in self._sides.items()},
                "examples": num_examples,
                "budget_share": self._raw_config.get("budget_share"),
                "loss_by_share": by_share,
                "warnings": _warnings(trainer.progress),
                **trainer.progress.model_dump(),
            }
            for warning in report["warnings"]:
                self._reporter.say(f"Warning: {warning}")
            if is_main:
                (out / "training.json").write_text(json.dumps(report) + "\n")
                save_checkpoint(out, self._raw_config, released_weights(network))
            return report

    def _seen_tasks(self) -> list[str]:
        """Return the hashes by which an evaluation knows what trained or tuned the checkpoint."""
        hashes = set(self._start.config.seen_tasks if self._start else ())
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
        options["start_from"] = self._start.digest if self._start else None
        lengths = options.pop("lengths")
        actor = hash_json([self._actor_digest, self.encoder.actor.context_limit])
        picker = self._raw_config["compressor"].get("picker")
        return {"data": hash_json(data), "actor": actor, "picker": picker, **options, **lengths}

    def _stages(self, cutter: Cutter, cache: Path, pass_tokens: int) -> Stages | PackingStages:
        prefixes = PrefixCache(self.encoder.actor)
        curriculum = Curriculum(
            sides=self._sides,
            recipe=self._recipe,
            cutter=cutter,
            cache=self._teacher_cache(cache),
            prefixes=prefixes,
            accelerator=self.accelerator,
            reporter=self._reporter,
        )
        if isinstance(self.encoder, Encoder):
            return Stages(Objectives(self.encoder, prefixes), curriculum, pass_tokens)
        # A system prompt of our own is shorter than the one that a template would put in.
        opening = self._renderer.prefix([{"role": "system", "content": "Quote."}, USER_FILLER], [])
        reply_opening = opening.without_thinking().ids_after([], for_reply=True)
        objectives = PackingObjectives(self.encoder, prefixes, opening.ids, reply_opening)
        return PackingStages(objectives, curriculum, pass_tokens)

    def _teacher_cache(self, folder: Path) -> TeacherCache:
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidInputError(
                f"--cache {folder} cannot be written: {error.strerror}"
            ) from error
        taps = self.encoder.network.config.taps if isinstance(self.encoder, Encoder) else ()
        return TeacherCache(folder, self.encoder.actor, self._actor_digest, taps)

    def _summariser(self, work: Path) -> Callable[[SummaryTask], str]:
        source = self._recipe.summary_source
        summarise = choose_summariser(source, self.encoder.actor, self.encoder.config)
        return summarise if source == "extractive" else remembered(summarise, work / "summaries")

    def _example_builder(
        self, config: CheckpointConfig, actor: Actor, summarise: Callable[[SummaryTask], str]
    ) -> ExampleBuilder:
        return ExampleBuilder(
            renderer=self._renderer,
            config=config,
            context_limit=actor.context_limit,
            lengths=self._recipe.lengths,
            summarise=summarise,
        )


def _load_start(name: str) -> Checkpoint:
    checkpoint = load_checkpoint(checkpoint_location(name))
    if checkpoint.config.variant != "packs":
        raise InvalidInputError(f"--start-from needs a checkpoint that packs, and {name} does not")
    return checkpoint


def _warnings(progress: Progress) -> list[str]:
    warnings = []
    for name, curve in progress.curves.items():
        if curve.kept is None:
            warnings.append(
                f"{name} had no validation examples, so its last weights are unchecked."
            )
        elif curve.kept == 0:
            warnings.append(
                f"{name} never did better on validation, so its initial weights were kept."
            )
    return warnings


def _count_tasks(conversations: Sequence[Conversation]) -> int:
    return len({conversation.task for conversation in conversations})
