"""What the commands share: common options, `--json`, progress on stderr, and exit codes."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console

from remory.errors import ConfigError, InvalidInputError, QueueFullError, RemoryError

JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON object on stdout.")]

# Users' text is never read as markup.
stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Escape what could drive the terminal, or that UTF-8 cannot hold."""
    return "".join(char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1] for char in text)


def say(text: str) -> None:
    stdout.print(printable(text))


def report(text: str) -> None:
    stderr.print(printable(text), style="dim")


def print_json(value: dict[str, Any]) -> None:
    print(json.dumps(value))


def exit_with(error: Exception, as_json: bool) -> typer.Exit:
    stderr.print(printable(f"error: {error}"), style="red")
    if as_json:
        hint = {"retry_after_s": error.retry_after_s} if isinstance(error, QueueFullError) else {}
        print_json({"error": str(error), "error_type": type(error).__name__, **hint})
    return typer.Exit(2 if isinstance(error, InvalidInputError) else 1)


@contextmanager
def clear_errors(as_json: bool) -> Iterator[None]:
    try:
        yield
    except (RemoryError, TimeoutError) as error:
        raise exit_with(error, as_json) from error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wraps imports that the base install cannot satisfy."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"this command needs the `{extra}` extra ({error.name} is missing): "
            f"install the package again as remory-service[{extra}]"
        ) from error


# An option takes one word, so the rest of what `--data *.jsonl` expands to arrives as arguments.
MoreFiles = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")]
Room = Annotated[int, typer.Option(min=128, help="The budget beyond the prefix, in tokens.")]
MaxHistory = Annotated[int | None, typer.Option(min=256, help="Most tokens between the prefix and a scored turn.")]
MaxTargets = Annotated[int, typer.Option(min=1, help="Tokens scored in each turn.")]
ActorName = Annotated[str | None, typer.Option(help="A hub name or a folder, in place of REMORY_ACTOR.")]


def given(**settings: str | None) -> dict[str, str]:
    """Those that were passed, so that the others still come from the environment."""
    return {name: value for name, value in settings.items() if value is not None}
