"""`remory ask`."""

from typing import Annotated

import typer

from remory.cli.memories import SessionArgument, VersionOption, fetch_memory, submitted_context
from remory.cli.options import JsonFlag, clear_errors, needs_extra, print_json, report, say
from remory.client.memory import resume_prompt
from remory.errors import InvalidInputError, ModelMismatchError
from remory.settings import find_services


def ask(
    session: SessionArgument,
    prompt: Annotated[str, typer.Argument(help="What to say to the actor.")],
    version: VersionOption = None,
    max_tokens: Annotated[int, typer.Option(min=1, help="The longest reply.")] = 128,
    text_only: Annotated[bool, typer.Option("--text-only", help="Leave out the soft tokens.")] = False,
    as_json: JsonFlag = False,
) -> None:
    """Resume the actor in Triton from a session's memory, and print its reply. Nothing is stored."""
    with clear_errors(as_json):
        if not prompt.strip():
            raise InvalidInputError("the prompt is empty")
        with needs_extra("worker"):
            from remory.engine.client import TritonClient
        memory = fetch_memory(session, version)
        engine = TritonClient(find_services())
        served, made_by = engine.served_model(), memory._manifest.model
        if served.description.model.fingerprint != made_by.fingerprint:
            raise ModelMismatchError(
                f"this memory was made by another actor, checkpoint or dtype ({made_by.actor}, "
                f"{made_by.checkpoint or 'untrained'}, {made_by.dtype}) than Triton now serves"
            )
        rows = memory.soft_tokens[:0] if text_only else memory.soft_tokens
        if len(rows) and not memory.trained:
            report("Note: the memory network is untrained, so the soft tokens are noise; --text-only leaves them out.")
        context = memory.apply([*submitted_context(memory), {"role": "user", "content": prompt}]).messages
        ids, soft_start = resume_prompt(memory._manifest, context, served.renderer.tokenizer, len(rows))
        written, finished = engine.generate(made_by.fingerprint, ids, max_tokens, (soft_start, rows))
    answer = served.renderer.decode(written).strip()
    if not finished:
        report(f"The reply was cut off after {len(written)} tokens.")
    if as_json:
        about = {"session": memory.session, "version": memory.version, "trained": memory.trained}
        print_json({**about, "answer": answer, "finished": finished, "num_soft_tokens": len(rows)})
    else:
        say(answer)
