"""The `remory` command. It exits with 0, with 2 for bad input, and with 1 otherwise."""

import sys
from typing import Annotated

import typer

import remory
from remory.cli import (
    ask,
    doctor,
    evaluate,
    inspect,
    jobs,
    memories,
    proxy,
    recall,
    serve,
    sessions,
    stack,
    stats,
    train,
)
from remory.cli.options import print_json, say

app = typer.Typer(
    no_args_is_help=True,
    add_completion=False,
    # Typer's own tracebacks can print local variables, which hold histories and keys.
    pretty_exceptions_enable=False,
)
app.command()(proxy.proxy)
app.command()(doctor.doctor)
app.command()(stack.up)
app.command()(stack.down)
app.command()(stack.status)
app.command()(memories.compact)
app.command()(memories.fetch)
app.command()(ask.ask)
app.command()(sessions.sessions)
app.command()(sessions.versions)
app.command()(stats.stats)
app.command()(sessions.fork)
app.command()(sessions.export)
app.command("import")(sessions.import_)
app.command()(inspect.inspect)
app.command()(recall.search)
app.command()(recall.read)
app.command()(recall.research)
app.command()(recall.handover)
app.add_typer(jobs.app, name="jobs")
app.command()(sessions.delete)
app.command()(serve.serve)
app.command()(serve.mcp)
app.command()(train.train)
app.command("eval")(evaluate.evaluate)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        say(f"remory {remory.__version__}")
        raise typer.Exit


VersionFlag = Annotated[
    bool,
    typer.Option("--version", help="Show the version.", callback=_print_version, is_eager=True),
]


@app.callback()
def _options(version: VersionFlag = False) -> None:
    """Compact long agent histories into a summary and soft tokens."""


def main() -> None:
    try:
        app(prog_name="remory")
    except SystemExit as leaving:
        # Typer reports a wrong flag on stderr and exits, but --json promises an object.
        usage = leaving.__context__
        if usage and hasattr(usage, "format_message") and "--json" in sys.argv:
            print_json({"error": usage.format_message(), "error_type": "InvalidInputError"})
        raise
