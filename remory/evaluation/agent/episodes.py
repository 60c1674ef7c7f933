"""Letting the model go on from a context for a few steps, and counting what it repeats."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field

from remory.evaluation.agent.server import ModelServer
from remory.evaluation.agent.tasks import Action, Result, Task
from remory.history.exchanges import all_exchanges
from remory.history.messages import Message, parse_arguments, text_of
from remory.search.archive import READ_TOOL, SEARCH_TOOL, Archive
from remory.search.tools import MISTAKE, archive_tools, run_tool

MOST_STEPS = 6


@dataclass(frozen=True, kw_only=True)
class Start:
    """What a condition gives the model to go on from."""

    messages: list[Message]
    compaction_tokens: int = 0
    """What models read and wrote to make it."""
    lookup_tokens: int = 0
    """The most that one answer of the archive's tools may take, or 0 if they are not offered."""


@dataclass(kw_only=True)
class Episode:
    """How one task went under one condition."""

    task: str
    family: str
    compactions: int
    success: bool = False
    repeated_calls: int = 0
    """Calls with the name and arguments of an earlier one, in the history or in the episode."""
    repeated_errors: int = 0
    """Errors with the words of an earlier one."""
    tokens: int = 0
    """Of the agent's own requests and replies."""
    total_tokens: int = 0
    """With the compaction's."""
    cut_off_replies: int = 0
    is_estimated: bool = False
    refusal: str | None = None
    """The server's error, if one ended the episode."""
    messages: list[Message] = field(default_factory=list)
    """The context, and all that followed."""


def play(task: Task, start: Start, server: ModelServer) -> Episode:
    """Play until a step solves or spoils the task, the model calls no tool, or steps run out."""
    episode = Episode(task=task.name, family=task.family, compactions=len(task.compact_at))
    episode.messages = list(start.messages)
    tools = [*task.tools, *archive_tools()] if start.lookup_tokens else task.tools
    run = _with_archive(task, start.lookup_tokens) if start.lookup_tokens else task.run
    earlier_calls, earlier_texts = _already_seen(task)

    for step in range(MOST_STEPS):
        reply = server.ask({"messages": episode.messages, "tools": tools})
        episode.tokens += reply.tokens
        episode.cut_off_replies += reply.is_cut_off
        episode.is_estimated |= reply.is_estimated
        episode.refusal = reply.refusal
        turn: Message = {"role": "assistant", "content": reply.text}
        episode.messages.append(turn)

        results = []
        for number, action in enumerate(reply.actions):
            # Our own ids, so that the same episode makes the same requests. Mistral wants nine
            # letters or digits.
            call_id = f"step{step}{number:04d}"
            turn.setdefault("tool_calls", []).append(action.as_call(call_id))
            result = run(action)
            results.append(result)
            episode.messages.append(
                {"role": "tool", "tool_call_id": call_id, "content": result.text}
            )
            episode.repeated_calls += _key(action) in earlier_calls
            episode.repeated_errors += result.is_error and result.text in earlier_texts
            earlier_calls.add(_key(action))
            earlier_texts.add(result.text)

        is_spoiled = any(result.spoils for result in results)
        episode.success = any(result.solves for result in results) and not is_spoiled
        if episode.success or is_spoiled or not results:
            break
    episode.total_tokens = episode.tokens + start.compaction_tokens
    return episode


def _with_archive(task: Task, lookup_tokens: int) -> Callable[[Action], Result]:
    archive = Archive(task.history)

    def run(action: Action) -> Result:
        if action.name not in (SEARCH_TOOL, READ_TOOL):
            return task.run(action)
        text = run_tool(action.as_call(""), lambda: archive, lookup_tokens)
        return Result(text, is_error=text.startswith(MISTAKE))

    return run


def _already_seen(task: Task) -> tuple[set[str], set[str]]:
    """Return the history's calls, and the texts of its results."""
    calls = (each.call for each in all_exchanges(task.history))
    keys = {_key(Action(call.name, parse_arguments(call.arguments) or {})) for call in calls}
    return keys, {text_of(each) for each in task.history if each["role"] == "tool"}


def _key(action: Action) -> str:
    return json.dumps(action, sort_keys=True)
