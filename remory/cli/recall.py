"""`remory search`, `read`, `research` and `handover`."""

from dataclasses import asdict
from typing import Annotated

import typer

from remory.cli.options import (
    JsonFlag,
    SessionArgument,
    clear_errors,
    print_json,
    report,
    say,
    stderr,
)
from remory.client.client import Client
from remory.research.answers import render_answer
from remory.search.archive import DEFAULT_BUDGET
from remory.search.hits import HEADING_TOKENS, render_hits
from remory.search.passages import pieces_of
from remory.search.ranking import Method
from remory.tenant import Tenant


def search(
    session: SessionArgument,
    query: Annotated[
        str, typer.Argument(help="Text, not a pattern. Put -- before one that starts with a dash.")
    ],
    budget: Annotated[
        int, typer.Option(min=1, help="Tokens that the hits may take.")
    ] = DEFAULT_BUDGET,
    method: Annotated[
        Method | None, typer.Option(help="Default: fusion, or bm25 if that is all there is.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Search a session's raw history. Exact matches come first."""
    if not as_json:
        # The budget pays for the headings between hits, and the first is printed too.
        budget = max(budget // 2 + 1, budget - HEADING_TOKENS)
    with clear_errors(as_json):
        found = Tenant.connect().search(session, query, budget, method)
    if found.fallback_reason:
        report(f"Note: searched by keywords alone, because {found.fallback_reason}.")
    if as_json:
        print_json({"hits": [asdict(hit) for hit in found.hits], "method": found.method})
    else:
        say(render_hits(found.hits) or "No match.")


def read(
    session: SessionArgument,
    position: Annotated[
        int, typer.Argument(help="The message's index in the raw history, from 0.")
    ],
    as_json: JsonFlag = False,
) -> None:
    """Show one message of a session's raw history. --json gives the original, images included."""
    with clear_errors(as_json):
        message = Client().read(session, position)
    if as_json:
        print_json({"message": message})
    else:
        text = "".join(piece.text for piece in pieces_of(message)).removeprefix("\n")
        say(f"[message {position}, {message['role']}]\n{text}")


def research(
    session: SessionArgument,
    question: Annotated[str, typer.Argument(help="What to find out from the raw history.")],
    timeout: Annotated[
        float | None, typer.Option(min=0, help="Seconds after which to cancel it.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Have a model answer a question from a session's raw history.

    The workers need REMORY_SUMMARY_URL.
    """
    with clear_errors(as_json):
        job = Client().research(session, question)
        try:
            with stderr.status("Researching"):
                answer = job.result(timeout)
        except TimeoutError:
            job.cancel()
            raise TimeoutError(
                f"research {job.id} had not ended after {timeout:g} s, and is cancelled"
            ) from None
        except KeyboardInterrupt:
            # Nobody could read the answer, and each call to the model costs.
            job.cancel()
            raise
    for note in answer.notes.values():
        report(f"Note: {note}")
    if as_json:
        print_json({"job": job.id, **asdict(answer)})
    else:
        say(render_answer(answer))


def handover(
    session: Annotated[str | None, typer.Argument(metavar="[ID]", help="The session's id.")] = None,
    repository: Annotated[
        str | None,
        typer.Option(help="Show this repository's merged note, after adding the session to it."),
    ] = None,
    commit: Annotated[
        str | None, typer.Option(help="The commit that the session left the repository at.")
    ] = None,
    outcome: Annotated[str | None, typer.Option(help="How its task ended, in a line.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a note for the next task: files changed, checks run, and locations read."""
    with clear_errors(as_json):
        note = Client().handover(session, repository=repository, commit=commit, outcome=outcome)
    if as_json:
        print_json(asdict(note))
    elif note.text:
        say(note.text)
    else:
        report(f"The repository {repository!r} has no session yet.")
