"""Options that `remory train` and `remory eval` share."""

from pathlib import Path
from typing import Annotated

import typer

# An option takes one word, so the rest of what `--data *.jsonl` expands to arrives as arguments.
MoreFiles = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")]
Room = Annotated[int, typer.Option(min=128, help="The budget beyond the prefix, in tokens.")]
MaxHistory = Annotated[int | None, typer.Option(min=256, help="Most tokens between the prefix and a scored turn.")]
MaxTargets = Annotated[int, typer.Option(min=1, help="Tokens scored in each turn.")]
ActorName = Annotated[str | None, typer.Option(help="A hub name or a folder, in place of REMORY_ACTOR.")]


def given(**settings: str | None) -> dict[str, str]:
    """Those that were passed, so that the others still come from the environment."""
    return {name: value for name, value in settings.items() if value is not None}
