"""`remory stats`."""

from typing import Annotated

import typer

from remory.cli.options import JsonFlag, clear_errors, on_one_line, print_json, say
from remory.listings import Row
from remory.tenant import Tenant


def stats(
    session_id: Annotated[
        str | None, typer.Argument(metavar="[ID]", help="A session. Default: the whole tenant.")
    ] = None,
    session: Annotated[
        str | None, typer.Option(help="The same, as `remory jobs` takes it.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show what compaction has saved, and what it has cost."""
    with clear_errors(as_json):
        figures = Tenant.connect().stats(session if session_id is None else session_id)
    if as_json:
        print_json(figures)
        return
    if "session" in figures:
        say(f"Session {figures['session']!r}")
    else:
        since = f", since {figures['since'][:19]} UTC" if figures["since"] else ""
        say(f"Tenant {figures['tenant']!r}{since}")
    _line("Compactions", figures["compactions"])
    _line("Tokens spent on summaries", figures["summary_tokens"])
    _line("Tokens spent on the encoder", figures["encoder_tokens"])
    if figures["calls"]:
        say("")
        _show_calls(figures, "Saved, less what was spent")
        _line("Calls that waited", figures["waited_calls"])
    if figures["shadow"]:
        _show_shadow(figures["shadow"])
    if not figures["calls"] and not figures["shadow"]:
        say("\nNo call went through the proxy or the middleware, so the saving is unknown.")

    say(f"\n{'Tool calls':<32}{'All':>12}{'Repeated':>12}{'Failed again':>14}")
    _show_repeats("Before a first compaction", figures["before"])
    _show_repeats("After it", figures["after"])
    for each in reversed(figures.get("by_version", ())):
        _show_repeats(f"Up to version {each['version']}", each["before"])
    for newest in figures.get("by_version", [])[:1]:
        _show_repeats(f"Since version {newest['version']}", newest["after"])


def _show_calls(figures: Row, saved_label: str) -> None:
    _line("Calls to the model", figures["calls"])
    if figures["estimated_calls"]:
        _line("  with an estimated length", figures["estimated_calls"])
    _line("Prompt tokens, uncompacted", figures["uncompacted_tokens"])
    _line("Prompt tokens, compacted", figures["prompt_tokens"])
    _line(saved_label, figures["saved_tokens"])


def _show_shadow(shadow: Row) -> None:
    say("\nIn shadow mode, where prompts went unchanged:")
    _show_calls(shadow, "Would have been saved")
    _line("Values reused from the history", shadow["needed_values"])
    _line("  that the context lacked", shadow["lacked_values"])
    for each in shadow.get("lacked", ()):
        say(f"    message {each['position']}: {on_one_line(each['value'])}")


def _show_repeats(label: str, repeats: Row | None) -> None:
    if repeats is not None:
        counts = f"{repeats['calls']:>12,}{repeats['repeated_calls']:>12,}"
        say(f"{label:<32}{counts}{repeats['repeated_failures']:>14,}")


def _line(label: str, count: int) -> None:
    say(f"{label:<32}{count:>12,}")
