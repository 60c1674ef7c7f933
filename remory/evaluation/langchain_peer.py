"""LangChain's `ClearToolUsesEdit` as a peer. It needs the `langchain` extra."""

from collections.abc import Sequence

from langchain.agents.middleware import ClearToolUsesEdit
from langchain_core.messages import AIMessage, AnyMessage, BaseMessage, HumanMessage, ToolMessage

from remory.evaluation.cuts import Run
from remory.evaluation.peers import is_observation
from remory.history.messages import Message

_CALL_ID = "call"


def clear_tool_uses(run: Run, messages: list[Message], room: int) -> list[Message]:
    """Let LangChain clear results, from the oldest on and no more than it takes to fit.

    It spares the last three, as it does by default.
    """
    tokens = [run.tokens_of(message) for message in messages]
    edit = ClearToolUsesEdit(trigger=room, clear_at_least=max(1, sum(tokens) - room))
    cleared = [message | {"content": edit.placeholder} for message in messages]
    cleared_tokens = {
        at: run.tokens_of(cleared[at]) for at, each in enumerate(messages) if is_observation(each)
    }

    def count_tokens(edited: Sequence[BaseMessage]) -> int:
        return sum(
            cleared_tokens[at] if each.content else tokens[at] for at, each in enumerate(edited)
        )

    edited = [_stand_in(message) for message in messages]
    edit.apply(edited, count_tokens=count_tokens)
    return [cleared[at] if each.content else messages[at] for at, each in enumerate(edited)]


def _stand_in(message: Message) -> AnyMessage:
    """Return an empty message of the same kind, which has content only once it is cleared.

    The edit clears only a result that answers a call of the reply before it. One call id for all
    lets it clear the results that came as user turns too.
    """
    if message["role"] == "assistant":
        return AIMessage("", tool_calls=[{"id": _CALL_ID, "name": "tool", "args": {}}])
    if is_observation(message):
        return ToolMessage("", tool_call_id=_CALL_ID)
    return HumanMessage("")
