"""`remory ask`."""

from typing import Annotated

import typer

from remory.cli.memories import fetch_memory
from remory.cli.options import (
    JsonFlag,
    SessionArgument,
    VersionOption,
    clear_errors,
    needs_extra,
    print_json,
    report,
    say,
)
from remory.errors import ConfigError, InvalidInputError, ModelMismatchError
from remory.history.checks import check_messages
from remory.settings import find_services


def ask(
    session: SessionArgument,
    prompt: Annotated[str, typer.Argument(help="What to say to the actor.")],
    version: VersionOption = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 128,
    text_only: Annotated[
        bool, typer.Option("--text-only", help="Leave out the soft tokens.")
    ] = False,
    as_json: JsonFlag = False,
) -> None:
    """Resume the actor in Triton from a session's memory, and print its reply. Stores nothing."""
    with clear_errors(as_json):
        if not prompt.strip():
            raise InvalidInputError("the prompt is empty")
        services = find_services()
        if not services.triton_url:
            raise ConfigError(
                "`remory ask` needs the engine: REMORY_TRITON_URL is not set, "
                "or the local stack runs without one"
            )
        with needs_extra("worker"):
            from remory.engine.client import TritonClient
        memory = fetch_memory(session, version)
        engine = TritonClient(services)
        served = engine.served_model()
        made_by = memory.manifest.model
        model = served.description.model
        if not model.reads_memories_of(made_by):
            raise ModelMismatchError(
                f"this memory was made by another actor, checkpoint or dtype ({made_by.actor}, "
                f"{made_by.checkpoint or 'untrained'}, {made_by.dtype}) than Triton now serves"
            )
        rows = memory.soft_tokens[:0] if text_only else memory.soft_tokens
        if len(rows) and not made_by.trained:
            report(
                "Note: the memory network is untrained, so the soft tokens are noise; "
                "--text-only leaves them out."
            )

        so_far = memory.context_of(memory.submitted_history())
        context = memory.apply(check_messages([*so_far, {"role": "user", "content": prompt}]))
        ids, soft_start = memory.resume_prompt(context, served.renderer.tokenizer, len(rows))
        written, finished = engine.generate(model.fingerprint, ids, max_tokens, (soft_start, rows))

    answer = served.renderer.decode(written).strip()
    if not finished:
        report(f"The reply was cut off after {len(written)} tokens.")
    if as_json:
        print_json(
            {
                "session": memory.manifest.session,
                "version": memory.version,
                "trained": made_by.trained,
                "answer": answer,
                "finished": finished,
                "num_soft_tokens": len(rows),
            }
        )
    else:
        say(answer)
