"""What a chat template accepts, and fitting messages to it.

None of this needs a tokenizer or Jinja, so an agent can do it too.
"""

import json
import re
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from remory.history.messages import (
    RESULT_ROLES,
    SYSTEM_ROLES,
    Call,
    Message,
    Tool,
    calls_of,
    parse_arguments,
    text_of,
)

USER_FILLER: Message = {"role": "user", "content": "Continue."}
ASSISTANT_FILLER: Message = {"role": "assistant", "content": "OK."}
_TOOLS_AS_TEXT = (
    'To use a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>. The tools are:'
)
_MATCHES_NOTHING = "(?!)"


class Template(BaseModel, frozen=True):
    """What one chat template accepts. Whatever it does not is written as plain turns."""

    takes_system: bool
    takes_tools: bool
    alternates: bool
    """Whether it demands user and assistant in strict turns, or would merge two user turns."""
    takes_parallel_calls: bool = True
    """If not, it refuses a turn's second call, as Llama 3.1's does, or leaves it out."""

    def opening(
        self, messages: Sequence[Message], tools: list[Tool]
    ) -> tuple[list[Message], list[Tool]]:
        """Return the turns of a prefix, and the tools that are left for the template to write."""
        tools = [_in_openai_form(tool) for tool in tools]
        system_texts = [text_of(each) for each in messages if each["role"] in SYSTEM_ROLES]
        if tools and not self.takes_tools:
            definitions = [_as_json(tool["function"]) for tool in tools]
            system_texts.append("\n".join([_TOOLS_AS_TEXT, *definitions]))
            tools = []

        turns: list[Message] = []
        if system_texts:
            role = "system" if self.takes_system else "user"
            turns.append({"role": role, "content": "\n\n".join(system_texts)})
        others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
        if not others:
            # Some templates refuse a history without a user turn.
            others = [USER_FILLER]
        return self.joined(turns, map(self.as_turn, others)), tools

    def joined(self, turns: list[Message], more: Iterable[Message]) -> list[Message]:
        """Return `turns` followed by `more`, with a filler wherever strict turns need one."""
        turns = list(turns)
        for turn in more if self.takes_parallel_calls else _one_call_a_turn(more):
            last_role = turns[-1]["role"] if turns else "system"
            if self.alternates:
                if turn["role"] == "user" and last_role == "user":
                    turns.append(ASSISTANT_FILLER)
                elif turn["role"] == "assistant" and last_role in ("system", "assistant"):
                    turns.append(USER_FILLER)
            turns.append(turn)
        return turns

    def as_turn(self, message: Message) -> Message:
        """Return a message as text, with only the roles and fields that the template reads."""
        role = message["role"]
        text = text_of(message)
        if role == "assistant":
            return self._assistant_turn(message, text)
        if role not in RESULT_ROLES:
            # This includes a system message, which few templates take in mid-history.
            return {"role": "user", "content": text}
        if not self.takes_tools:
            return {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
        names: Message = {key: message[key] for key in ("tool_call_id", "name") if key in message}
        return {"role": "tool", "content": text, **names}

    def _assistant_turn(self, message: Message, text: str) -> Message:
        turn: Message = {"role": "assistant", "content": text}
        for key in ("reasoning_content", "reasoning"):
            if isinstance(message.get(key), str):
                turn[key] = message[key]
        calls = calls_of(message)
        if calls and self.takes_tools:
            turn["tool_calls"] = [
                {"id": call.id or "call", "type": "function", "function": _function_of(call)}
                for call in calls
            ]
        elif calls:
            written = [f"<tool_call>{_as_json(_function_of(call))}</tool_call>" for call in calls]
            turn["content"] = "\n".join([text, *written] if text else written)
        return turn


def any_token(patterns: Iterable[str]) -> re.Pattern[str]:
    """Join the patterns of control tokens into one. If there are none, it matches nothing."""
    return re.compile("|".join(patterns) or _MATCHES_NOTHING)


def defuse_tokens(tokens: re.Pattern[str], text: str) -> str:
    """Put a zero-width space after each token's first character, so that it is read as text."""
    return tokens.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", text)


def _one_call_a_turn(turns: Iterable[Message]) -> list[Message]:
    """Turn parallel calls into a turn for each call, which its own result follows."""
    groups: list[list[Message]] = []
    by_call_id: dict[str, list[Message]] = {}
    for turn in turns:
        if turn["role"] == "tool" and turn.get("tool_call_id") in by_call_id:
            by_call_id[turn["tool_call_id"]].append(turn)
            continue
        by_call_id = {}
        calls = turn.get("tool_calls") or []
        if len(calls) < 2:
            groups.append([turn])
            continue
        for number, call in enumerate(calls):
            # The turn's words and reasoning stay with its first call.
            own = {"role": "assistant", "content": ""} if number else turn
            groups.append([own | {"tool_calls": [call]}])
            by_call_id[call["id"]] = groups[-1]
    return [turn for group in groups for turn in group]


def _in_openai_form(tool: Tool) -> Tool:
    return tool if "function" in tool else {"type": "function", "function": tool}


def _function_of(call: Call) -> dict[str, Any]:
    """Return a call as templates read it, with an object for arguments even if they are broken."""
    arguments = parse_arguments(call.arguments)
    if arguments is None:
        arguments = {"arguments": call.arguments}
    return {"name": call.name, "arguments": arguments}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
