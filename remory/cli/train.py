"""`remory train`."""

from pathlib import Path
from typing import Annotated

import typer

from remory.cli.options import (
    ActorName,
    JsonFlag,
    MaxHistory,
    MaxTargets,
    MoreFiles,
    Room,
    clear_errors,
    given,
    needs_extra,
    print_json,
    say,
    stderr,
)
from remory.settings import ModelSettings, load
from remory.training.conversations import read_conversations
from remory.training.options import PASS_TOKENS, Architecture, Lengths, Recipe, SummarySource

_ROOMS_OF_HISTORY = 4
_PACKED_RATIO = 3


def train(
    context: typer.Context,
    data: Annotated[
        list[Path],
        typer.Option(metavar="FILE...", help="Conversations as JSON Lines, gzipped or not."),
    ],
    out: Annotated[
        Path, typer.Option(help="The checkpoint's folder. The same command resumes a run in it.")
    ],
    more_files: MoreFiles = None,
    actor: ActorName = None,
    architecture: Annotated[
        Architecture, typer.Option(help="packs and picks are ours. q1 and q2 are the paper's.")
    ] = Recipe.architecture,
    ratio: Annotated[
        int, typer.Option(min=2, help="History tokens for each soft token. With packs, 3.")
    ] = Recipe.ratio,
    block_tokens: Annotated[
        int, typer.Option(min=16, help="History tokens for each node.")
    ] = Recipe.block_tokens,
    layers: Annotated[
        int, typer.Option(min=2, help="Layers of the memory network.")
    ] = Recipe.layers,
    room: Room = Lengths.room,
    max_history: MaxHistory = None,
    max_targets: MaxTargets = Lengths.max_targets,
    max_passage: Annotated[
        int | None,
        typer.Option(min=16, help="Without packs: most tokens to repeat at once in Stage I."),
    ] = None,
    summary_source: Annotated[
        SummarySource, typer.Option(help="Writes missing summaries.")
    ] = Recipe.summary_source,
    holdout: Annotated[
        float, typer.Option(min=0, max=0.8, help="Share of tasks kept for eval.")
    ] = Recipe.holdout,
    limit: Annotated[int | None, typer.Option(min=1, help="Most training examples.")] = None,
    picker_epochs: Annotated[
        int, typer.Option(min=0, help="Epochs of the picker.")
    ] = Recipe.picker_epochs,
    warm_up_epochs: Annotated[
        int, typer.Option(min=0, help="With q1 and q2: epochs of imitating the actor's embeddings.")
    ] = Recipe.warm_up_epochs,
    stage1_epochs: Annotated[
        int | None, typer.Option(min=0, help="Epochs of reconstruction: 1, or 0 with picks.")
    ] = None,
    epochs: Annotated[int, typer.Option(min=0, help="Epochs of Stage II.")] = Recipe.epochs,
    learning_rate: Annotated[
        float, typer.Option(help="The peak of each stage.")
    ] = Recipe.learning_rate,
    batch: Annotated[int, typer.Option(min=1, help="Fewest examples in an update.")] = Recipe.batch,
    batch_targets: Annotated[
        int, typer.Option(min=1, help="Fewest targets in an update.")
    ] = Recipe.batch_targets,
    writer_width: Annotated[
        int, typer.Option(min=8, help="With packs: the width of the writer's layers.")
    ] = Recipe.writer_width,
    stage1_tokens: Annotated[
        int, typer.Option(min=48, help="With packs: tokens of text in an update of Stage I.")
    ] = Recipe.stage1_tokens,
    pass_tokens: Annotated[
        int, typer.Option(min=1, help="Most tokens in a batch. Raise it to fill a GPU.")
    ] = PASS_TOKENS,
    validation_examples: Annotated[
        int, typer.Option(min=1, help="Most examples that choose the weights to keep.")
    ] = Recipe.validation_examples,
    start_from: Annotated[
        str | None,
        typer.Option(help="With packs: a checkpoint to go on training."),
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32)] = Recipe.seed,
    cache: Annotated[
        Path | None, typer.Option(help="The teacher's states, for several runs to share.")
    ] = None,
    save_every: Annotated[float, typer.Option(min=0, help="Seconds between snapshots.")] = 60,
    as_json: JsonFlag = False,
) -> None:
    """Train a memory network for an actor, which stays frozen."""
    max_history = max_history or _ROOMS_OF_HISTORY * room
    if stage1_epochs is None:
        stage1_epochs = 0 if architecture == "picks" else 1
    source = context.get_parameter_source("ratio")
    if architecture == "packs" and source and source.name == "DEFAULT":
        ratio = _PACKED_RATIO
    with clear_errors(as_json):
        recipe = Recipe(
            lengths=Lengths(room=room, max_history=max_history, max_targets=max_targets),
            architecture=architecture,
            ratio=ratio,
            block_tokens=block_tokens,
            layers=layers,
            summary_source=summary_source,
            holdout=holdout,
            limit=limit,
            picker_epochs=picker_epochs,
            warm_up_epochs=warm_up_epochs,
            stage1_epochs=stage1_epochs,
            epochs=epochs,
            learning_rate=learning_rate,
            batch=batch,
            batch_targets=batch_targets,
            writer_width=writer_width,
            stage1_tokens=stage1_tokens,
            max_passage=max_passage,
            validation_examples=validation_examples,
            start_from=start_from,
            seed=seed,
        )
        conversations = read_conversations([*data, *(more_files or ())])
        with needs_extra("train"):
            from remory.training.reporting import Reporter
            from remory.training.run import Run
        settings = load(ModelSettings, **given(actor=actor))
        run = Run(conversations, recipe, settings, Reporter(stderr))
        report = run.train(out, cache, save_every, pass_tokens)
    if not run.accelerator.is_main_process:
        return
    if as_json:
        print_json({"checkpoint": str(out), **report})
    else:
        size = f"{report['parameters']:,} parameters"
        say(f"Wrote a network of {size} to {out}, with its curve in loss.png.")
        say(
            "Measure it with `remory eval --checkpoint`, and serve it by setting REMORY_CHECKPOINT."
        )
