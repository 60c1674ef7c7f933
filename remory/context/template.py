"""What a chat template accepts, and fitting messages to it. It needs no tokenizer, so an agent can do it too."""

import json
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from remory.history.messages import RESULT_ROLES, SYSTEM_ROLES, Call, Message, Tool, calls_of, parse_arguments, text_of

USER_FILLER: Message = {"role": "user", "content": "Continue."}
ASSISTANT_FILLER: Message = {"role": "assistant", "content": "OK."}
_TOOLS_AS_TEXT = 'To use a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>. The tools are:'


class Template(BaseModel, frozen=True):
    takes_system: bool
    takes_tools: bool
    alternates: bool

    def opening(self, messages: Sequence[Message], tools: list[Tool]) -> tuple[list[Message], list[Tool]]:
        """The turns of a prefix, and the tools that are left for the template to write."""
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        system = [text_of(message) for message in messages if message["role"] in SYSTEM_ROLES]
        if tools and not self.takes_tools:
            system.append("\n".join([_TOOLS_AS_TEXT, *(_as_json(tool["function"]) for tool in tools)]))
            tools = []
        first = [{"role": "system" if self.takes_system else "user", "content": "\n\n".join(system)}]
        others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
        # Some templates refuse a history without a user turn.
        return self.joined(first if system else [], map(self.as_turn, others or [USER_FILLER])), tools

    def joined(self, turns: list[Message], more: Iterable[Message]) -> list[Message]:
        turns = list(turns)
        for turn in more:
            last_role = turns[-1]["role"] if turns else "system"
            if self.alternates:
                if turn["role"] == last_role == "user":
                    turns.append(ASSISTANT_FILLER)
                elif turn["role"] == "assistant" and last_role in ("system", "assistant"):
                    turns.append(USER_FILLER)
            turns.append(turn)
        return turns

    def as_turn(self, message: Message) -> Message:
        role, text, calls = message["role"], text_of(message), calls_of(message)
        if role in RESULT_ROLES and self.takes_tools:
            names: Message = {key: message[key] for key in ("tool_call_id", "name") if key in message}
            return {"role": "tool", "content": text, **names}
        if role in RESULT_ROLES:
            return {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
        if role != "assistant":
            return {"role": "user", "content": text}  # Few templates take a system message mid-history.
        turn: Message = {"role": role, "content": text}
        turn |= {key: message[key] for key in ("reasoning_content", "reasoning") if isinstance(message.get(key), str)}
        if calls and self.takes_tools:
            turn["tool_calls"] = [{"id": c.id or "call", "type": "function", "function": _function(c)} for c in calls]
        elif calls:
            written = [f"<tool_call>{_as_json(_function(call))}</tool_call>" for call in calls]
            turn["content"] = "\n".join([text, *written] if text else written)
        return turn


def _function(call: Call) -> dict[str, Any]:
    arguments = parse_arguments(call.arguments)
    return {"name": call.name, "arguments": {"arguments": call.arguments} if arguments is None else arguments}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
