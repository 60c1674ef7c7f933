"""The `remory` command. It exits with 0, with 2 for bad input, and with 1 otherwise."""

import sys

import typer

from remory.cli import ask, evaluate, inspect, jobs, memories, recall, serve, stack, train
from remory.cli.options import print_json

app = typer.Typer(
    help="Compact long agent histories into a summary and soft tokens.",
    no_args_is_help=True,
    add_completion=False,
    # Typer's own tracebacks can print local variables, which hold histories and keys.
    pretty_exceptions_enable=False,
)
for command in (stack.up, stack.down, stack.status, memories.compact, memories.fetch, ask.ask, memories.sessions):
    app.command()(command)
app.command()(inspect.inspect)
app.command()(recall.search)
app.command()(recall.read)
app.command()(recall.research)
app.command()(recall.handover)
app.add_typer(jobs.app, name="jobs")
app.command()(jobs.delete)
app.command()(serve.serve)
app.command()(train.train)
app.command("eval")(evaluate.evaluate)


def main() -> None:
    try:
        app(prog_name="remory")
    except SystemExit as leaving:
        # Typer reports a wrong flag on stderr and exits while handling it, but --json promises an object.
        usage = leaving.__context__
        if usage and hasattr(usage, "format_message") and "--json" in sys.argv:
            print_json({"error": usage.format_message(), "error_type": "InvalidInputError"})
        raise
