"""Recall as MCP tools, for `/mcp` of the gateway and for `remory mcp`."""

import asyncio
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Annotated, Any

import anyio.to_thread
from mcp.server.mcpserver import Context, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations
from pydantic import Field

from remory import __version__
from remory.client.aio import AsyncResearch
from remory.client.handles import Research
from remory.errors import InvalidInputError, RemoryError
from remory.history.messages import valid_unicode
from remory.research.answers import render_answer
from remory.search.archive import DEFAULT_BUDGET, READ_TOOL, SEARCH_TOOL
from remory.search.tools import ARGUMENTS, DESCRIPTIONS, MISTAKE
from remory.tenant import Tenant

_RESEARCH_WAIT_S = 600
_INSTRUCTIONS = (
    "Long conversations are shortened to fit the context, and these tools reach the original, "
    "called the raw history. Search it before you repeat a call only to see its result again."
)
_ONLY_READS = ToolAnnotations(read_only_hint=True, open_world_hint=False)
_ONLY_ADDS = ToolAnnotations(destructive_hint=False, open_world_hint=False)

# Optional text defaults to "" and not to None. For any type but plain `str` the SDK would read
# the text as JSON, and a session may well be called `null`.
_SessionId = Annotated[
    str, Field(description="The session's id. Leave it out if the connection has its own.")
]
_Repository = Annotated[str, Field(description="Any name for the project, such as acme/ferry.")]


@dataclass(frozen=True)
class Caller:
    """What one call may reach."""

    tenant: Tenant
    own_session: str = ""
    """If the connection names a session, the model cannot choose another."""

    def session(self, asked: str) -> str:
        if not self.own_session:
            if not asked:
                raise InvalidInputError("pass `session`, since this connection names none")
            return asked
        if asked and asked != self.own_session:
            raise InvalidInputError("this connection has its own session, so leave out `session`")
        return self.own_session


def create_server(caller_of: Callable[[Context], Caller]) -> MCPServer:
    """Return the server. `caller_of` says whose call a request is."""
    # The SDK's notices quote a refused call's arguments, which are users' text.
    logging.getLogger("mcp").setLevel(logging.WARNING)
    server = MCPServer(
        "remory",
        instructions=_INSTRUCTIONS,
        version=__version__,
        log_level=None,
        subscriptions=False,
    )

    def tool(name: str, description: str, effect: ToolAnnotations) -> Callable[[Any], Any]:
        # A structured copy of each reply would double its tokens in some clients.
        return server.tool(
            name, description=description, annotations=effect, structured_output=False
        )

    @tool(SEARCH_TOOL, DESCRIPTIONS[SEARCH_TOOL], _ONLY_READS)
    def search(
        context: Context,
        query: Annotated[str, Field(description=ARGUMENTS["query"])],
        session: _SessionId = "",
    ) -> str:
        with _told_to_the_model():
            return _run_archive_tool(caller_of(context), session, SEARCH_TOOL, query=query)

    @tool(READ_TOOL, DESCRIPTIONS[READ_TOOL], _ONLY_READS)
    def read(
        context: Context,
        position: Annotated[int, Field(description=ARGUMENTS["position"])],
        offset: Annotated[int, Field(description=ARGUMENTS["offset"])] = 0,
        session: _SessionId = "",
    ) -> str:
        with _told_to_the_model():
            caller = caller_of(context)
            return _run_archive_tool(caller, session, READ_TOOL, position=position, offset=offset)

    @tool(
        "research_raw_history",
        "Have a model answer a question from the raw history, with quotes. It may take minutes, "
        f"so try {SEARCH_TOOL} first.",
        _ONLY_READS,
    )
    async def research(context: Context, question: str, session: _SessionId = "") -> str:
        with _told_to_the_model():
            return await _research(caller_of(context), session, question)

    @tool(
        "read_handover_note",
        "Read what earlier tasks on a repository changed, checked and read. "
        "Without a repository, it gives the note of one session.",
        _ONLY_READS,
    )
    def read_note(context: Context, repository: _Repository = "", session: _SessionId = "") -> str:
        with _told_to_the_model():
            caller = caller_of(context)
            if repository:
                note = caller.tenant.handover(repository=repository)
            else:
                note = caller.tenant.handover(caller.session(session))
            return valid_unicode(note.text) or "No task has left a note yet."

    @tool(
        "hand_over",
        "When a task is finished, add its session to a repository's note for the next task. "
        "A session belongs to one repository for good.",
        _ONLY_ADDS,
    )
    def hand_over(
        context: Context,
        repository: _Repository,
        commit: Annotated[str, Field(description="The commit that the task ended at.")] = "",
        outcome: Annotated[str, Field(description="How the task ended, in a line.")] = "",
        session: _SessionId = "",
    ) -> str:
        with _told_to_the_model():
            caller = caller_of(context)
            note = caller.tenant.handover(
                caller.session(session), repository, commit or None, outcome or None
            )
            return valid_unicode(note.text)

    return server


@contextmanager
def _told_to_the_model() -> Iterator[None]:
    """The SDK hides the text of every error but its own."""
    try:
        yield
    except RemoryError as error:
        raise ToolError(valid_unicode(str(error))) from error


def _run_archive_tool(caller: Caller, asked: str, name: str, **arguments: object) -> str:
    session = caller.session(asked)
    # A connection's own session may not be folded yet. One that the model names is mistyped.
    if not caller.own_session and caller.tenant.session(session) is None:
        raise InvalidInputError(f"there is no session {session!r:.200}")
    call = {"name": name, "arguments": arguments}
    reply = valid_unicode(caller.tenant.call_tool(session, call, DEFAULT_BUDGET))
    if reply.startswith(MISTAKE):
        raise InvalidInputError(reply.removeprefix(MISTAKE))
    return reply


async def _research(caller: Caller, asked: str, question: str) -> str:
    tenant = caller.tenant

    def submit() -> AsyncResearch:
        log = tenant.research(caller.session(asked), question)
        return AsyncResearch(Research(log, tenant.queue, tenant.listener))

    # A task of its own outlasts a cancellation, so no job is queued without its handle.
    submitting = asyncio.create_task(asyncio.to_thread(submit))
    try:
        job = await asyncio.shield(submitting)
        answer = await job.result(_RESEARCH_WAIT_S)
    except (TimeoutError, asyncio.CancelledError) as error:
        # Nobody could read the answer, and each call to the model costs.
        with anyio.CancelScope(shield=True):
            job = await submitting
            await job.cancel()
        if isinstance(error, TimeoutError):
            raise ToolError(f"no answer came in {_RESEARCH_WAIT_S} seconds") from None
        raise
    notes = [f"Note: {note}" for note in answer.notes.values()]
    return valid_unicode("\n\n".join([render_answer(answer), *notes]))
