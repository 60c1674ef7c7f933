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
SessionArgument = Annotated[str, typer.Argument(metavar="ID", help="The session's id.")]
VersionOption = Annotated[int | None, typer.Option(min=1, help="A version other than the newest.")]
PageLimit = Annotated[int | None, typer.Option(min=1, help="Most rows.")]
PageAfter = Annotated[str | None, typer.Option(help="The `next` of the page before.")]
LogArgument = Annotated[
    Path, typer.Argument(help="An agent's log, as JSON or JSON Lines; - for standard input.")
]
ConversationOption = Annotated[
    int | None, typer.Option(min=1, help="Which one, if the file holds several.")
]

# `remory serve`, `remory proxy` and `remory doctor` share these.
HostOption = Annotated[str, typer.Option(help="Any address but loopback needs REMORY_API_KEYS.")]
PortOption = Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free one.")]
UpstreamOption = Annotated[
    str | None,
    typer.Option(metavar="URL", help="The model server. Its key goes in REMORY_UPSTREAM_API_KEY."),
]
ModelOption = Annotated[
    str | None, typer.Option(help="The model that your agent uses, if the upstream has several.")
]

# `remory train` and `remory eval` share these.
# An option takes one word, so the rest of what `--data *.jsonl` expands to arrives as arguments.
MoreFiles = Annotated[list[Path] | None, typer.Argument(hidden=True, metavar="")]
Room = Annotated[int, typer.Option(min=128, help="The budget beyond the prefix, in tokens.")]
MaxHistory = Annotated[
    int | None, typer.Option(min=256, help="Most tokens between the prefix and a scored turn.")
]
MaxTargets = Annotated[int, typer.Option(min=1, help="Tokens scored in each turn.")]
ActorName = Annotated[
    str | None, typer.Option(help="A hub name or a folder, in place of REMORY_ACTOR.")
]

# Users' text is never read as markup.
stdout = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
stderr = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def printable(text: str) -> str:
    """Escape what could drive the terminal, or that UTF-8 cannot hold."""
    return "".join(_printable_character(char) for char in text)


def _printable_character(char: str) -> str:
    return char if char.isprintable() or char in "\n\t" else ascii(char)[1:-1]


def on_one_line(text: str) -> str:
    """Keep a user's name for something from breaking a table's row."""
    return text.replace("\n", "\\n")


def say(text: str) -> None:
    """Print a result."""
    stdout.print(printable(text))


def report(text: str) -> None:
    """Print progress or a note, on stderr."""
    stderr.print(printable(text), style="dim")


def print_page(name: str, rows: list[dict[str, Any]], cursor: str | None) -> None:
    """Print a list as JSON, with `next` only if there are more."""
    print_json({name: rows} if cursor is None else {name: rows, "next": cursor})


def report_next_page(cursor: str | None) -> None:
    if cursor is not None:
        report(f"There are more: --after={cursor}")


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
    """Turn our errors into a message and an exit code, with no traceback."""
    try:
        yield
    except (RemoryError, TimeoutError) as error:
        raise exit_with(error, as_json) from error


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap imports that the base install cannot satisfy, to name the extra that can."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise ConfigError(
            f"this command needs the `{extra}` extra ({error.name} is missing): "
            f"install the package again as remory-service[{extra}]"
        ) from error


def given(**settings: str | None) -> dict[str, str]:
    """Keep the settings that were passed, so that the others still come from the environment."""
    return {name: value for name, value in settings.items() if value is not None}
