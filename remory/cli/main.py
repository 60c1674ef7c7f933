"""The `remory` command. It exits with 0, with 2 for bad input, and with 1 otherwise."""

import typer

from remory.cli import ask, memories, stack

app = typer.Typer(
    help="Compact long agent histories into a summary and soft tokens.",
    no_args_is_help=True,
    add_completion=False,
    # Typer's own tracebacks can print local variables, which hold histories and keys.
    pretty_exceptions_enable=False,
)
for command in (stack.up, stack.down, stack.status, memories.compact, memories.fetch, ask.ask, memories.sessions):
    app.command()(command)


def main() -> None:
    app(prog_name="remory")
