"""A training run's options. They need no torch, so that the command can check them at once."""

from dataclasses import dataclass
from typing import Literal

from remory.errors import InvalidInputError

Architecture = Literal["packs", "picks", "q1", "q2"]
SummarySource = Literal["extractive", "actor", "endpoint"]

PASS_TOKENS = 1024
"""The default for the most tokens in one batch. It suits a CPU."""

SHARES = (1 / 8, 1 / 4, 1 / 2)
"""The shares of the room that soft tokens are trained and tried at. Text keeps at least half,
since it is exact, and is all that an agent gets from a server that takes no embeddings."""


@dataclass(frozen=True, kw_only=True)
class Lengths:
    """The sizes, in tokens, to which examples are cut."""

    room: int = 512
    """The budget beyond the prefix: for the summary, soft tokens, instructions and tail."""
    max_history: int = 2048
    """Most tokens between the prefix and a scored turn."""
    max_targets: int = 48
    """Tokens scored in each turn."""

    def __post_init__(self) -> None:
        if self.max_history < 2 * self.room:
            raise InvalidInputError(
                "the first compaction comes after twice the room, "
                f"so --max-history must be at least {2 * self.room}, got {self.max_history}"
            )


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """All that decides the weights, beside the data and the actor. It cannot change on resuming."""

    lengths: Lengths = Lengths()
    architecture: Architecture = "picks"
    ratio: int = 8
    layers: int = 3
    block_tokens: int = 1024
    summary_source: SummarySource = "extractive"
    holdout: float = 0.3
    limit: int | None = None
    warm_up_epochs: int = 0
    stage1_epochs: int = 0
    picker_epochs: int = 5
    epochs: int = 1
    learning_rate: float = 1e-3
    batch: int = 4
    batch_targets: int = 1
    writer_width: int = 256
    stage1_tokens: int = 512
    max_passage: int | None = None
    """The longest passage in the paper's Stage I. None stands for `max_history`."""
    validation_examples: int = 300
    start_from: str | None = None
    seed: int = 0

    def __post_init__(self) -> None:
        if not 2 <= self.ratio <= self.block_tokens:
            raise InvalidInputError(
                f"--ratio must be from 2 to {self.block_tokens}, got {self.ratio}"
            )
        if not 0 < self.learning_rate < 1:
            raise InvalidInputError(
                f"--learning-rate must be between 0 and 1, got {self.learning_rate}"
            )
        if self.warm_up_epochs and self.architecture not in ("q1", "q2"):
            raise InvalidInputError("--warm-up-epochs goes with --architecture q1 or q2")
        if self.max_passage and (
            self.architecture == "packs" or not (self.stage1_epochs or self.warm_up_epochs)
        ):
            raise InvalidInputError("--max-passage goes with the Stage I of q1, q2 or picks")
        if self.start_from and self.architecture != "packs":
            raise InvalidInputError("--start-from goes with --architecture packs")
