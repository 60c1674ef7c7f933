"""Messages to token ids, through the actor's chat template. Users' text never becomes a control token."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from jinja2 import TemplateError

from remory.context.template import ASSISTANT_FILLER, USER_FILLER, Template
from remory.envelopes import MEMORY_HEADING, SUMMARY_HEADING, PromptLayout
from remory.errors import InvalidInputError
from remory.history.messages import SYSTEM_ROLES, Message, Tool, map_strings, valid_unicode

RENDERER_VERSION = 1
"""Part of each memory's fingerprint. Raise it when the same messages come to give other ids."""

_PLAIN_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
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
        self._source = None if tokenizer.chat_template else _PLAIN_TEMPLATE
        added = [token for token in tokenizer.added_tokens_encoder if len(token.strip()) > 1]
        self._added_token = re.compile("|".join(map(re.escape, added)) or "(?!)")
        self.alternates = not self._shows_probe([USER_FILLER, {"role": "user", "content": _PROBE}])
        self.template = Template(
            takes_system=self._shows_probe([{"role": "system", "content": _PROBE}, USER_FILLER]),
            takes_tools=self._shows_tools(),
            alternates=self.alternates,
        )

    def encode(self, text: str) -> list[int]:
        ids: list[int] = self.tokenizer.encode(
            valid_unicode(text), add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return ids

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids))

    def prefix(self, messages: Sequence[Message], tools: list[Tool]) -> Prefix:
        turns, tools = self.template.opening(messages, tools)
        ids = self.apply_template(turns, tools)
        if not ids:
            raise InvalidInputError("the actor's chat template writes nothing for a list of messages")
        adds_end_token = self.apply_template([*turns, ASSISTANT_FILLER], tools)[len(ids) - 1 : len(ids)] != ids[-1:]
        return Prefix(self, turns, tools, ids[:-1] if adds_end_token else ids, adds_end_token)

    def prompt_length(self, opening: Sequence[Message], later: Sequence[Message], tools: list[Tool]) -> int:
        """Of a prefix and the `ids_after` it for a reply, in one run of the template instead of three."""
        turns, tools = self.template.opening(opening, tools)
        return len(self.apply_template(self.extend_turns(turns, later), tools, add_generation_prompt=True))

    def derive_layout(self) -> PromptLayout:
        """Envelopes in this template's own turn markers, for a network that brings none."""
        before, after = self.around_later_user_text()

        def ids(markup: str) -> tuple[int, ...]:
            return tuple(self.markup_ids(markup))

        return PromptLayout(
            summary_before=ids(before + SUMMARY_HEADING),
            summary_after=ids(after),
            memory_before=ids(before + MEMORY_HEADING),
            memory_after=ids(after),
            placeholder=self.tokenizer.eos_token_id or 0,
        )

    def around_later_user_text(self) -> tuple[str, str]:
        """The markup before and after the text of a user turn that follows another."""
        turn = self.prefix([USER_FILLER], []).ids_after([{"role": "user", "content": _PROBE}])
        before, _, after = self.decode(turn).partition(_PROBE)
        return before, after

    def around_user_text(self, ending: str) -> tuple[list[int], list[int]]:
        """The ids before and after the text of a lone user turn, which `ending` closes and a reply follows."""
        turn = {"role": "user", "content": _PROBE + ending}
        prompt = self.apply_template([turn], [], add_generation_prompt=True, enable_thinking=False)
        before, _, after = self.decode(prompt).partition(_PROBE)
        return self.markup_ids(before), self.markup_ids(after)

    def markup_ids(self, markup: str) -> list[int]:
        return list(self.tokenizer.encode(markup, add_special_tokens=False))

    def extend_turns(self, turns: list[Message], messages: Sequence[Message]) -> list[Message]:
        return self.template.joined(turns, map(self.template.as_turn, messages))

    def apply_template(self, turns: list[Message], tools: list[Tool], **options: Any) -> list[int]:
        # Transformers keeps control tokens out of values only, and templates print argument names too.
        turns, tools = map_strings([turns, tools], valid_unicode, self.defuse)
        ids: list[int] = self._run_template(
            turns,
            tools=tools or None,
            sanitize_control_tokens=True,
            return_dict=False,
            tokenizer_kwargs={"verbose": False},
            **options,
        )
        return ids

    def write(self, turns: list[Message]) -> str:
        """The prompt for a reply, as the text that a server would tokenise."""
        return str(self._run_template(turns, add_generation_prompt=True, tokenize=False))

    def defuse(self, text: str) -> str:
        """Break up each added token with a zero-width space, for text that is tokenised out of our reach."""
        return self._added_token.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", valid_unicode(text))

    def _run_template(self, turns: list[Message], **options: Any) -> Any:
        try:
            return self.tokenizer.apply_chat_template(turns, chat_template=self._source, **options)
        except (TemplateError, TypeError, ValueError) as error:
            raise InvalidInputError(f"the actor's chat template refuses this history: {error}") from error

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
            USER_FILLER,
            {"role": "assistant", "content": "", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": "OK."},
        ]
        return self._shows_probe([USER_FILLER], [tool]) and self._shows_probe(exchange)


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(one, other, strict=False)))


def shared_length(prefix: Prefix, opening: Sequence[Message], tools: list[Tool]) -> int:
    """The ids of the system prompt and tools, up to where the task begins."""
    system = [message for message in opening if message["role"] in SYSTEM_ROLES]
    # Two stand-in tasks, since the real one may begin as either does.
    stand_ins = (prefix.renderer.prefix([*system, {"role": "user", "content": task}], tools) for task in "A?")
    return min(common_length(prefix.ids, each.ids) for each in stand_ins)
