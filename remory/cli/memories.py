"""`remory compact`, `fetch` and `sessions`."""

import json
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from remory.cli.options import JsonFlag, clear_errors, print_json, printable, report, say, stderr
from remory.cli.stack import start_stack
from remory.client.client import Client, check_session
from remory.client.handles import Job
from remory.client.memory import Memory
from remory.errors import InvalidInputError, RemoryError
from remory.history.messages import Message
from remory.settings import ServiceSettings, find_services, load
from remory.store.bucket import Bucket
from remory.store.session import Session
from remory.summary.checks import check_given_summary
from remory.tensors import SOFT_TOKENS, save_tensors
from remory.transcripts.files import read_text, read_transcript

SessionArgument = Annotated[str, typer.Argument(metavar="ID", help="The session's id.")]
VersionOption = Annotated[int | None, typer.Option(min=1, help="A version other than the newest.")]


class NoMemoryError(RemoryError):
    """The session has no memory yet, or not that version."""


def compact(
    file: Annotated[Path, typer.Argument(help="An agent's log, as JSON or JSON Lines; - for standard input.")],
    session: Annotated[str, typer.Option(help="The session's id.")],
    budget: Annotated[int | None, typer.Option(min=1, help="Tokens that the context may take.")] = None,
    summary_file: Annotated[Path | None, typer.Option(help="Your own summary of the history.")] = None,
    conversation: Annotated[int | None, typer.Option(min=1, help="Which one, if the file holds several.")] = None,
    no_wait: Annotated[bool, typer.Option("--no-wait", help="Return once the job is queued.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Compact a history. Starts the local stack if no services are configured."""
    with clear_errors(as_json):
        # Bad input is refused before anything starts.
        check_session(session)
        transcript = read_transcript(file, conversation)
        for warning in transcript.warnings:
            report(f"Note: {warning}")
        summary = check_given_summary(read_text(summary_file)) if summary_file else None
        is_local = not load(ServiceSettings).is_configured
        if is_local and start_stack(restart_failing=False):
            report("The local stack stays up until you run `remory down`.")
        job = Client().compact(session, transcript.messages, tools=transcript.tools, summary=summary, budget=budget)
        if not no_wait:
            _show(_wait_for(job), as_json, job=job.id)
        elif as_json:
            print_json({"job": job.id})
        else:
            say(job.id)


def fetch(
    session: SessionArgument,
    version: VersionOption = None,
    out: Annotated[Path | None, typer.Option(help="Write memory.safetensors and manifest.json here.")] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a session's memory. Exits with 1 if it has none yet."""
    with clear_errors(as_json):
        memory = fetch_memory(session, version)
        if out:
            _write(memory, out)
        _show(memory, as_json)


def sessions(as_json: JsonFlag = False) -> None:
    """List the tenant's sessions."""
    with clear_errors(as_json):
        settings = find_services()
        rows = sorted(map(_row, Session.all_of(Bucket(settings), settings.tenant)), key=lambda row: row["session"])
    if as_json:
        print_json({"sessions": rows})
    elif not rows:
        say("No sessions yet.")
    else:
        say(f"{'VERSION':>7}  {'SOFT TOKENS':>11}  {'UPDATED (UTC)':<19}  SESSION")
        for row in rows:
            updated = (row["updated_at"] or "no memory yet")[:19]
            name = printable(row["session"]).replace("\n", "\\n")
            say(f"{row['version'] or '-':>7}  {row['num_soft_tokens']:>11}  {updated:<19}  {name}")


def fetch_memory(session: str, version: int | None) -> Memory:
    memory = Client().fetch(session, version=version)
    if memory is None:
        raise NoMemoryError(f"session {session!r} has {f'no version {version}' if version else 'no memory yet'}")
    return memory


def submitted_context(memory: Memory) -> list[Message]:
    """The context of the history that the memory was made from."""
    return memory.apply(memory._session.read_history(memory._manifest.history)).messages


def _wait_for(job: Job) -> Memory:
    started, last_line = time.monotonic(), None
    with stderr.status("Waiting") as spinner:
        while True:
            state = job._log.state()
            line = f"Job {job.id} is {state.status}" + (f"; it will retry: {state.error}" if state.error else "")
            if state.status == "superseded":
                report(f"A later job of this session finished first; showing its version {state.version}.")
            elif line != last_line and not state.has_ended:
                report(last_line := line)
            spinner.update(f"{time.monotonic() - started:.0f} s")
            with suppress(TimeoutError):
                return job.result(timeout=1)


def _row(session: Session) -> dict[str, Any]:
    manifest = session.versions.last()
    return {
        "session": session.id,
        "version": manifest.version if manifest else None,
        "num_soft_tokens": manifest.soft_tokens.count if manifest else 0,
        "updated_at": manifest.created_at.isoformat() if manifest else None,
    }


def _write(memory: Memory, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "memory.safetensors").write_bytes(save_tensors({SOFT_TOKENS: memory.soft_tokens}))
        (folder / "manifest.json").write_text(json.dumps(json.loads(memory._manifest.to_bytes()), indent=2) + "\n")
    except OSError as error:
        raise InvalidInputError(f"--out {folder} cannot be written: {error.strerror}") from error
    report(f"Wrote memory.safetensors and manifest.json to {folder}")


def _show(memory: Memory, as_json: bool, **extra: str) -> None:
    manifest = memory._manifest
    for note in manifest.notes.values():
        report(f"Note: {note}")
    if as_json:
        print_json(
            {
                **extra,
                **manifest.model_dump(include={"session", "version", "parent", "budget", "summary_source", "notes"}),
                "trained": memory.trained,
                "summary": memory.summary,
                "num_soft_tokens": manifest.soft_tokens.count,
                "source_tokens": manifest.soft_tokens.source_tokens,
                "history_tokens": manifest.history_tokens,
                "context_tokens": manifest.context_tokens,
                "messages": submitted_context(memory),
                "ledger": memory.ledger,
            }
        )
        return
    say(
        f"Session {memory.session!r}, version {memory.version}"
        + (f", built on {manifest.parent}" if manifest.parent else "")
    )
    say(f"Tokens       {manifest.history_tokens:,} -> {manifest.context_tokens:,} (budget {manifest.budget:,})")
    if manifest.fold is None:
        say("The history fits its budget, so nothing was folded.")
        return
    say(f"Folded       {manifest.fold.end - manifest.fold.start} of {manifest.history.count} messages")
    rows, width = memory.soft_tokens.shape
    say(f"Soft tokens  {rows} x {width} {manifest.model.dtype}" + ("" if memory.trained else " (untrained)"))
    say(f"Summary      {manifest.summary_source or 'none'}\n\n{memory.summary}")
    for message in manifest.fold.notes:
        say("\n" + message["content"])
