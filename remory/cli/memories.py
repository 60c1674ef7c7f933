"""`remory compact` and `fetch`."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from remory.arguments import check_session
from remory.cli.options import (
    ConversationOption,
    JsonFlag,
    LogArgument,
    SessionArgument,
    VersionOption,
    clear_errors,
    print_json,
    report,
    say,
    stderr,
)
from remory.cli.stack import start_stack_if_needed
from remory.client.handles import Job
from remory.client.memory import stored_memory_of
from remory.errors import InvalidInputError, RemoryError
from remory.jobs.log import JobLog
from remory.listings import describe_memory
from remory.settings import LocalSettings, ServiceSettings, load
from remory.store.memory import StoredMemory
from remory.summary.checks import check_given_summary
from remory.tenant import Tenant
from remory.transcripts.files import read_text, read_transcript


class NoMemoryError(RemoryError):
    """The session has no memory yet, or not that version."""


def compact(
    file: LogArgument,
    session: Annotated[str, typer.Option(help="The session's id.")],
    budget: Annotated[
        int | None, typer.Option(min=1, help="Tokens that the context may take.")
    ] = None,
    summary_file: Annotated[
        Path | None, typer.Option(help="Your own summary of the history.")
    ] = None,
    text_only: Annotated[
        bool, typer.Option("--text-only", help="Make no soft tokens, and give text the budget.")
    ] = False,
    subagents: Annotated[
        list[str] | None,
        typer.Option(
            "--subagent", metavar="ID", help="A finished sub-agent's session. Repeatable."
        ),
    ] = None,
    conversation: ConversationOption = None,
    no_wait: Annotated[
        bool, typer.Option("--no-wait", help="Return once the job is queued.")
    ] = False,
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
        soft_tokens = load(ServiceSettings).soft_tokens and not text_only

        if load(LocalSettings).connection_file.exists():
            # The request carries this setting, so a running stack need not be restarted for it.
            os.environ.pop("REMORY_SOFT_TOKENS", None)
        start_stack_if_needed()
        tenant = Tenant.connect()
        job = tenant.submit(
            session,
            transcript.messages,
            tools=transcript.tools,
            summary=summary,
            budget=budget,
            soft_tokens=soft_tokens,
            subagents=subagents,
        )
        if not no_wait:
            _show(_wait_for(tenant, job), as_json, job=job.id)
        elif as_json:
            print_json({"job": job.id})
        else:
            say(job.id)


def fetch(
    session: SessionArgument,
    version: VersionOption = None,
    out: Annotated[
        Path | None, typer.Option(help="Write memory.safetensors and manifest.json here.")
    ] = None,
    as_json: JsonFlag = False,
) -> None:
    """Show a session's memory. Exits with 1 if it has none yet."""
    with clear_errors(as_json):
        memory = fetch_memory(session, version)
        if out:
            _write(memory, out)
        _show(memory, as_json)


def fetch_memory(session: str, version: int | None) -> StoredMemory:
    memory = Tenant.connect().memory(session, version)
    if memory is None:
        missing = f"version {version}" if version else "memory yet"
        raise NoMemoryError(f"session {session!r} has no {missing}")
    return memory


def _wait_for(tenant: Tenant, job: JobLog) -> StoredMemory:
    """Wait for the job's memory, and report each change of its state."""
    handle = Job(job, tenant.queue, tenant.listener)
    started = time.monotonic()
    last_line = None
    with stderr.status("Waiting") as spinner:
        while True:
            state = job.state()
            line = f"Job {job.id} is {state.status}"
            if state.error:
                line += f"; it will retry: {state.error}"
            if state.status == "superseded":
                report(
                    f"A later job of this session finished first; "
                    f"showing its version {state.version}."
                )
            elif line != last_line and not state.has_ended:
                report(line)
                last_line = line
            spinner.update(f"{time.monotonic() - started:.0f} s")
            with suppress(TimeoutError):
                return stored_memory_of(handle.result(timeout=1))


def _write(memory: StoredMemory, folder: Path) -> None:
    manifest = json.dumps(json.loads(memory.manifest.to_bytes()), indent=2)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "memory.safetensors").write_bytes(memory.tensor_file)
        (folder / "manifest.json").write_text(manifest + "\n")
    except OSError as error:
        raise InvalidInputError(f"--out {folder} cannot be written: {error.strerror}") from error
    report(f"Wrote memory.safetensors and manifest.json to {folder}")


def _show(memory: StoredMemory, as_json: bool, **extra: str) -> None:
    manifest = memory.manifest
    for note in manifest.notes.values():
        report(f"Note: {note}")
    if as_json:
        print_json(extra | describe_memory(memory))
        return

    built_on = f", built on {manifest.parent}" if manifest.parent else ""
    say(f"Session {manifest.session!r}, version {manifest.version}{built_on}")
    tokens = f"{manifest.history_tokens:,} -> {manifest.context_tokens:,}"
    say(f"Tokens       {tokens} (budget {manifest.budget:,})")
    fold = manifest.fold
    if fold is None:
        say("The history fits its budget, so nothing was folded.")
        return
    rows, width = memory.soft_tokens.shape
    untrained = "" if manifest.model.trained else " (untrained)"
    say(f"Folded       {fold.end - fold.start} of {manifest.history.count} messages")
    say(f"Soft tokens  {rows} x {width} {manifest.model.dtype}{untrained}")
    say(f"Summary      {manifest.summary_source or 'none'}\n\n{fold.summary}")
    for message in fold.notes:
        say("\n" + message["content"])
