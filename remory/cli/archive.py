"""`remory search` and `read`."""

from dataclasses import asdict
from typing import Annotated

import typer

from remory.cli.memories import SessionArgument
from remory.cli.output import JsonFlag, clear_errors, print_json, report, say
from remory.client.client import Client
from remory.search.archive import DEFAULT_BUDGET
from remory.search.hits import HEADING_TOKENS
from remory.search.packing import render_hits
from remory.search.pieces import pieces_of
from remory.search.ranking import Method


def search(
    session: SessionArgument,
    query: Annotated[str, typer.Argument(help="Text, not a pattern. Put -- before one that starts with a dash.")],
    budget: Annotated[int, typer.Option(min=1, help="Tokens that the hits may take.")] = DEFAULT_BUDGET,
    method: Annotated[Method | None, typer.Option(help="Default: fusion, or bm25 if that is all there is.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Search a session's raw history. Exact matches come first."""
    with clear_errors(as_json):
        # The client charges for the headings between hits, and the first is printed too.
        found = Client()._search(
            session, query, budget if as_json else max(budget // 2 + 1, budget - HEADING_TOKENS), method
        )
    if found.fallback_reason:
        report(f"Note: searched by keywords alone, because {found.fallback_reason}.")
    if as_json:
        print_json({"hits": [asdict(hit) for hit in found.hits], "method": found.method})
    else:
        say(render_hits(found.hits) or "No match.")


def read(
    session: SessionArgument,
    position: Annotated[int, typer.Argument(help="The message's index in the raw history, from 0.")],
    as_json: JsonFlag = False,
) -> None:
    """Show one message of a session's raw history. With --json it is the original, images included."""
    with clear_errors(as_json):
        message = Client().read(session, position)
    if as_json:
        print_json({"message": message})
    else:
        text = "".join(piece.text for piece in pieces_of(message)).removeprefix("\n")
        say(f"[message {position}, {message['role']}]\n{text}")
