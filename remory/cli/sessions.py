"""`remory sessions`, `versions`, `fork`, `export`, `import` and `delete`."""

from pathlib import Path
from typing import Annotated

import typer

from remory.cli.options import (
    JsonFlag,
    PageAfter,
    PageLimit,
    SessionArgument,
    VersionOption,
    clear_errors,
    on_one_line,
    print_json,
    print_page,
    report,
    report_next_page,
    say,
)
from remory.copies.files import reading, replacing
from remory.listings import Row, describe_session
from remory.tenant import Tenant


def sessions(limit: PageLimit = None, after: PageAfter = None, as_json: JsonFlag = False) -> None:
    """List the tenant's sessions."""
    with clear_errors(as_json):
        rows = Tenant.connect().sessions(limit, after)
    rows.sort(key=lambda row: row["session"])
    if as_json:
        print_page("sessions", rows, rows.next)
        return
    if not rows:
        say("No sessions yet.")
        return
    say(f"{'VERSION':>7}  {'TOKENS':>19}  {'SOFT TOKENS':>11}  {'UPDATED (UTC)':<19}  SESSION")
    for row in rows:
        updated = (row["updated_at"] or ("damaged" if row["damage"] else "no memory yet"))[:19]
        counts = f"{row['version'] or '-':>7}  {_tokens(row):>19}  {row['num_soft_tokens']:>11}"
        say(f"{counts}  {updated:<19}  {on_one_line(row['session'])}")
        if row["damage"]:
            report(f"Note: {row['damage']}")
    report_next_page(rows.next)


def versions(
    session: SessionArgument,
    limit: PageLimit = None,
    after: PageAfter = None,
    as_json: JsonFlag = False,
) -> None:
    """List a session's versions, newest first."""
    with clear_errors(as_json):
        rows = Tenant.connect().versions(session, limit, after)
    if as_json:
        print_page("versions", rows, rows.next)
        return
    if not rows:
        say("No versions yet.")
        return
    say(f"{'VERSION':>7}  {'MESSAGES':>8}  {'TOKENS':>19}  {'SOFT TOKENS':>11}  MADE (UTC)")
    for row in rows:
        if row["damage"]:
            say(f"{row['version']:>7}  {row['damage']}")
            continue
        counts = f"{row['num_messages']:>8,}  {_tokens(row):>19}  {row['num_soft_tokens']:>11}"
        say(f"{row['version']:>7}  {counts}  {row['created_at'][:19]}")
    report_next_page(rows.next)


def fork(
    session: SessionArgument,
    new_id: Annotated[str, typer.Argument(metavar="NEW_ID", help="The new session's id.")],
    version: VersionOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Begin an independent session from a version of another."""
    with clear_errors(as_json):
        memory = Tenant.connect().fork(session, new_id, version)
        if as_json:
            print_json(describe_session(memory.session))
        else:
            say(f"Session {new_id!r} goes on from version {memory.version} of {session!r}.")


def export(
    session: SessionArgument,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The file to write.")],
    as_json: JsonFlag = False,
) -> None:
    """Write a whole session to one file. Credentials in its raw history are not masked."""
    with clear_errors(as_json), replacing(out) as file:
        Tenant.connect().export_session(session, file)
        num_bytes = file.seek(0, 2)
    if as_json:
        print_json({"session": session, "file": str(out), "bytes": num_bytes})
    else:
        report(f"Wrote session {session!r} to {out} ({num_bytes:,} bytes).")


def import_(
    file: Annotated[Path, typer.Argument(help="A file from `remory export`.")],
    session: Annotated[str | None, typer.Option(help="An id other than the file's own.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Store an exported session, whole or not at all."""
    with clear_errors(as_json), reading(file) as opened:
        row = describe_session(Tenant.connect().import_session(opened, session))
    if as_json:
        print_json(row)
    else:
        newest = f"at version {row['version']}" if row["version"] else "with no memory yet"
        say(f"Imported session {row['session']!r}, {newest}.")


def delete(session: SessionArgument, as_json: JsonFlag = False) -> None:
    """Remove a session for good: its memories, raw history and jobs."""
    with clear_errors(as_json):
        existed = Tenant.connect().delete(session)
    if as_json:
        print_json({"session": session, "deleted": existed})
    else:
        say(f"Session {session!r} {'is deleted' if existed else 'does not exist'}.")


def _tokens(row: Row) -> str:
    if row["history_tokens"] is None:
        return "-"
    return f"{row['history_tokens']:,} -> {row['context_tokens']:,}"
