"""Messages to token ids, through the actor's chat template. Users' text never becomes a control token."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from remory.errors import InvalidInputError
from remory.history.messages import (
    RESULT_ROLES,
    SYSTEM_ROLES,
    Call,
    Message,
    Tool,
    calls_of,
    map_strings,
    parse_arguments,
    text_of,
    valid_unicode,
)
from remory.layout import MEMORY_HEADING, SUMMARY_HEADING, PromptLayout

RENDERER_VERSION = 1
"""Part of each memory's fingerprint. Raise it when the same messages come to give other ids."""

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
_TOOLS_AS_TEXT = 'To use a tool, write <tool_call>{"name": ..., "arguments": {...}}</tool_call>. The tools are:'
_USER: Message = {"role": "user", "content": "Continue."}
_ASSISTANT: Message = {"role": "assistant", "content": "OK."}
_PROBE = "remoryprobe"


@dataclass(frozen=True)
class Prefix:
    """The part of a prompt that is never compressed."""

    renderer: "Renderer"
    turns: list[Message]
    tools: list[Tool]
    ids: list[int]
    adds_end_token: bool
    """Phi's templates close whatever has no reply to come. More always follows here, so that token is dropped."""

    def ids_after(self, messages: Sequence[Message], *, for_reply: bool = False, **template_options: Any) -> list[int]:
        """The ids that `messages` add to the prefix."""
        turns = self.renderer.extend_turns(self.turns, messages)
        ids = self.renderer.apply_template(turns, self.tools, add_generation_prompt=for_reply, **template_options)
        if ids[: len(self.ids)] != self.ids:
            raise InvalidInputError("the actor's chat template rewrites the prompt's start as messages are added")
        return ids[len(self.ids) : -1 if self.adds_end_token and not for_reply else None]


class Renderer:
    """Fits a history to what the template accepts, which it learns by trying."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # Long histories are counted and read in windows. `verbose=False` does not reach every path that warns of them.
        tokenizer.deprecation_warnings["sequence-length-is-longer-than-the-specified-maximum"] = True
        self._template = None if tokenizer.chat_template else _PLAIN_TEMPLATE
        added = [token for token in tokenizer.added_tokens_encoder if len(token.strip()) > 1]
        self._added_token = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self._takes_system = self._shows_probe([{"role": "system", "content": _PROBE}, _USER])
        self.alternates = not self._shows_probe([_USER, {"role": "user", "content": _PROBE}])
        self._takes_tools = self._shows_tools()

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(
            valid_unicode(text), add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids))

    def prefix(self, messages: Sequence[Message], tools: list[Tool]) -> Prefix:
        tools = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
        system = [text_of(message) for message in messages if message["role"] in SYSTEM_ROLES]
        if tools and not self._takes_tools:
            system.append("\n".join([_TOOLS_AS_TEXT, *(_as_json(tool["function"]) for tool in tools)]))
            tools = []
        opening = [{"role": "system" if self._takes_system else "user", "content": "\n\n".join(system)}]
        others = [message for message in messages if message["role"] not in SYSTEM_ROLES]
        # Some templates refuse a history without a user turn.
        turns = self.extend_turns(opening if system else [], others or [_USER])
        ids = self.apply_template(turns, tools)
        adds_end_token = self.apply_template([*turns, _ASSISTANT], tools)[len(ids) - 1] != ids[-1]
        return Prefix(self, turns, tools, ids[:-1] if adds_end_token else ids, adds_end_token)

    def derive_layout(self) -> PromptLayout:
        """Envelopes in this template's own turn markers, for a network that brings none."""
        turn = self.prefix([_USER], []).ids_after([{"role": "user", "content": _PROBE}])
        before, _, after = self.decode(turn).partition(_PROBE)

        def ids(markup: str) -> tuple[int, ...]:
            return tuple(self._markup_ids(markup))

        return PromptLayout(
            summary_before=ids(before + SUMMARY_HEADING),
            summary_after=ids(after),
            memory_before=ids(before + MEMORY_HEADING),
            memory_after=ids(after),
            placeholder=self.tokenizer.eos_token_id or 0,
        )

    def around_user_text(self, ending: str) -> tuple[list[int], list[int]]:
        """The ids before and after the text of a lone user turn, which `ending` closes and a reply follows."""
        turn = {"role": "user", "content": _PROBE + ending}
        prompt = self.apply_template([turn], [], add_generation_prompt=True, enable_thinking=False)
        before, _, after = self.decode(prompt).partition(_PROBE)
        return self._markup_ids(before), self._markup_ids(after)

    def _markup_ids(self, markup: str) -> list[int]:
        return list(self.tokenizer.encode(markup, add_special_tokens=False))

    def extend_turns(self, turns: list[Message], messages: Sequence[Message]) -> list[Message]:
        turns = list(turns)
        for turn in map(self._as_turn, messages):
            last_role = turns[-1]["role"] if turns else "system"
            if self.alternates:
                if turn["role"] == last_role == "user":
                    turns.append(_ASSISTANT)
                elif turn["role"] == "assistant" and last_role in ("system", "assistant"):
                    turns.append(_USER)
            turns.append(turn)
        return turns

    def apply_template(self, turns: list[Message], tools: list[Tool], **options: Any) -> list[int]:
        # Transformers keeps control tokens out of values only, and templates print argument names too.
        turns, tools = map_strings([turns, tools], valid_unicode, self.defuse)
        try:
            ids: list[int] = self.tokenizer.apply_chat_template(
                turns,
                tools=tools or None,
                chat_template=self._template,
                sanitize_control_tokens=True,
                return_dict=False,
                tokenizer_kwargs={"verbose": False},
                **options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InvalidInputError(f"the actor's chat template refuses this history: {error}") from error
        return ids

    def defuse(self, text: str) -> str:
        """Break up each added token with a zero-width space, for text that is tokenised out of our reach."""
        return self._added_token.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", valid_unicode(text))

    def _as_turn(self, message: Message) -> Message:
        role, text, calls = message["role"], text_of(message), calls_of(message)
        if role in RESULT_ROLES and self._takes_tools:
            names: Message = {key: message[key] for key in ("tool_call_id", "name") if key in message}
            return {"role": "tool", "content": text, **names}
        if role in RESULT_ROLES:
            return {"role": "user", "content": f"<tool_response>\n{text}\n</tool_response>"}
        if role != "assistant":
            return {"role": "user", "content": text}  # Few templates take a system message mid-history.
        turn: Message = {"role": role, "content": text}
        turn |= {key: message[key] for key in ("reasoning_content", "reasoning") if isinstance(message.get(key), str)}
        if calls and self._takes_tools:
            turn["tool_calls"] = [{"id": c.id or "call", "type": "function", "function": _function(c)} for c in calls]
        elif calls:
            written = [f"<tool_call>{_as_json(_function(call))}</tool_call>" for call in calls]
            turn["content"] = "\n".join([text, *written] if text else written)
        return turn

    def _shows_probe(self, turns: list[Message], tools: Sequence[Tool] = ()) -> bool:
        try:
            return _PROBE in self.decode(self.apply_template(turns, list(tools)))
        except InvalidInputError:
            return False

    def _shows_tools(self) -> bool:
        parameters = {"type": "object", "properties": {}}
        tool = {"type": "function", "function": {"name": _PROBE, "description": "", "parameters": parameters}}
        call = {"id": "call12345", "type": "function", "function": {"name": _PROBE, "arguments": {}}}
        exchange: list[Message] = [
            _USER,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "OK."},
        ]
        return self._shows_probe([_USER], [tool]) and self._shows_probe(exchange)


def _function(call: Call) -> dict[str, Any]:
    arguments = parse_arguments(call.arguments)
    return {"name": call.name, "arguments": {"arguments": call.arguments} if arguments is None else arguments}


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)
