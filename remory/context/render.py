"""Turning messages into token ids, through the actor's chat template.

Users' text never becomes a control token. This module needs Jinja, which the base install lacks.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jinja2 import TemplateError

from remory.context.long_text import reading_in_pieces
from remory.context.template import (
    ASSISTANT_FILLER,
    USER_FILLER,
    Template,
    any_token,
    defuse_tokens,
)
from remory.envelopes import MEMORY_HEADING, SUMMARY_HEADING, PromptLayout
from remory.errors import InvalidInputError
from remory.history.messages import SYSTEM_ROLES, Message, Tool, map_strings, valid_unicode

RENDERER_VERSION = 1
"""Part of each memory's fingerprint. Raise it when the same messages come to give other ids."""

_PLAIN_TEMPLATE = (
    "{% for message in messages %}"
    "{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
"""For a tokenizer that has no chat template."""
_PROBE = "remoryprobe"
"""A word to put through a template, to see whether and where it comes out."""
_TOO_LONG_WARNING = "sequence-length-is-longer-than-the-specified-maximum"


@dataclass(frozen=True)
class Prefix:
    """The part of a prompt that is never compressed."""

    renderer: "Renderer"
    turns: list[Message]
    tools: list[Tool]
    ids: list[int]
    adds_end_token: bool
    """Whether the template closes a prompt that has no reply to come, as Phi's do. More always
    follows here, so that token is dropped."""
    template_options: dict[str, Any]

    def without_thinking(self) -> "Prefix":
        """Return the prefix after which a reply opens with no thought.

        Its own ids may differ, since some templates write that choice into the system prompt.
        """
        return self.renderer.prefix_of_turns(self.turns, self.tools, enable_thinking=False)

    def ids_after(self, messages: Sequence[Message], *, for_reply: bool = False) -> list[int]:
        """Return the ids that `messages` add to the prefix. `for_reply` opens a reply after it."""
        turns = self.renderer.extend_turns(self.turns, messages)
        ids = self.renderer.apply_template(
            turns, self.tools, add_generation_prompt=for_reply, **self.template_options
        )
        if ids[: len(self.ids)] != self.ids:
            raise InvalidInputError(
                "the actor's chat template rewrites the prompt's start as messages are added"
            )
        # In place, since a long history has millions of ids.
        del ids[: len(self.ids)]
        if self.adds_end_token and not for_reply:
            del ids[-1:]
        return ids


class Renderer:
    """Tokenises messages for one actor. It learns what the template accepts by trying it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # Long histories are counted, and read in windows, so their length needs no warning.
        # `verbose=False` does not reach every path that gives it.
        tokenizer.deprecation_warnings[_TOO_LONG_WARNING] = True
        self._piecewise = reading_in_pieces(tokenizer)
        self._fallback_template = None if tokenizer.chat_template else _PLAIN_TEMPLATE

        added = [token for token in tokenizer.added_tokens_encoder if len(token.strip()) > 1]
        self._added_token = any_token(re.escape(token) for token in added)

        self.alternates = not self._keeps_user_turns_apart()
        self.template = Template(
            takes_system=self._shows_probe([{"role": "system", "content": _PROBE}, USER_FILLER]),
            takes_tools=self._shows_tools(),
            alternates=self.alternates,
            takes_parallel_calls=self._shows_probe(_exchange(["first", _PROBE])),
        )

    def encode(self, text: str) -> list[int]:
        """Tokenise plain text. A special token's spelling in it stays text."""
        ids: list[int] = self._piecewise.encode(
            valid_unicode(text), add_special_tokens=False, split_special_tokens=True, verbose=False
        )
        return ids

    def markup_ids(self, markup: str) -> list[int]:
        """Tokenise the template's own text, in which special tokens count."""
        return list(self.tokenizer.encode(markup, add_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(ids))

    def prefix(self, messages: Sequence[Message], tools: list[Tool]) -> Prefix:
        """Render the messages and tools that open a prompt."""
        return self.prefix_of_turns(*self.template.opening(messages, tools))

    def prefix_of_turns(self, turns: list[Message], tools: list[Tool], **options: Any) -> Prefix:
        """The same, for turns that already have a shape that the template accepts."""
        ids = self.apply_template(turns, tools, **options)
        if not ids:
            raise InvalidInputError(
                "the actor's chat template writes nothing for a list of messages"
            )
        # A last token that is no longer there once a turn follows only closed the prompt.
        continued = self.apply_template([*turns, ASSISTANT_FILLER], tools, **options)
        adds_end_token = continued[len(ids) - 1 : len(ids)] != ids[-1:]
        if adds_end_token:
            ids = ids[:-1]
        return Prefix(self, turns, tools, ids, adds_end_token, options)

    def prompt_length(
        self, opening: Sequence[Message], later: Sequence[Message], tools: list[Tool]
    ) -> int:
        """Return the length of a prompt for a reply.

        `prefix` and `ids_after` give the same number, but run the template three times, not once.
        """
        turns, tools = self.template.opening(opening, tools)
        turns = self.extend_turns(turns, later)
        return len(self.apply_template(turns, tools, add_generation_prompt=True))

    def derive_layout(self) -> PromptLayout:
        """Make envelopes from this template's own turn markers, for a network that brings none."""
        before, after = self.around_later_user_text()
        return PromptLayout(
            summary_before=tuple(self.markup_ids(before + SUMMARY_HEADING)),
            summary_after=tuple(self.markup_ids(after)),
            memory_before=tuple(self.markup_ids(before + MEMORY_HEADING)),
            memory_after=tuple(self.markup_ids(after)),
            placeholder=self.tokenizer.eos_token_id or 0,
        )

    def around_later_user_text(self) -> tuple[str, str]:
        """Return the markup before and after the text of a user turn that follows another."""
        turn = self.prefix([USER_FILLER], []).ids_after([{"role": "user", "content": _PROBE}])
        before, _, after = self.decode(turn).partition(_PROBE)
        return before, after

    def around_user_text(self, ending: str) -> tuple[list[int], list[int]]:
        """Return the ids before and after the text of a prompt's only turn, which is the user's.

        Those after it begin with `ending`, and finish by opening the reply.
        """
        turn = {"role": "user", "content": _PROBE + ending}
        prompt = self.apply_template([turn], [], add_generation_prompt=True, enable_thinking=False)
        before, _, after = self.decode(prompt).partition(_PROBE)
        return self.markup_ids(before), self.markup_ids(after)

    def extend_turns(self, turns: list[Message], messages: Sequence[Message]) -> list[Message]:
        """Return `turns` followed by the messages, in a shape that the template accepts."""
        return self.template.joined(turns, map(self.template.as_turn, messages))

    def apply_template(self, turns: list[Message], tools: list[Tool], **options: Any) -> list[int]:
        """Return the ids of turns that already have a shape that the template accepts."""
        # Transformers keeps control tokens out of values only, and templates print keys too, such
        # as the names of arguments.
        turns = map_strings(turns, valid_unicode, self.defuse)
        tools = map_strings(tools, valid_unicode, self.defuse)
        ids: list[int] = self._run_template(
            turns,
            tools=tools or None,
            sanitize_control_tokens=True,
            return_dict=False,
            tokenizer_kwargs={"verbose": False, "return_attention_mask": False},
            **options,
        )
        return ids

    def write(self, turns: list[Message]) -> str:
        """Return the prompt for a reply, as the text that a server would tokenise."""
        return str(self._run_template(turns, add_generation_prompt=True, tokenize=False))

    def defuse(self, text: str) -> str:
        """Break up each added token with a zero-width space, for text that others tokenise."""
        return defuse_tokens(self._added_token, valid_unicode(text))

    def _run_template(self, turns: list[Message], **options: Any) -> Any:
        try:
            return self._piecewise.apply_chat_template(
                turns, chat_template=self._fallback_template, **options
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise InvalidInputError(
                f"the actor's chat template refuses this history: {error}"
            ) from error

    def _shows_probe(self, turns: list[Message], tools: Sequence[Tool] = ()) -> bool:
        try:
            return _PROBE in self.decode(self.apply_template(turns, list(tools)))
        except InvalidInputError:
            return False

    def _shows_tools(self) -> bool:
        """Return whether the template writes both a tool's definition and a call to it."""
        parameters = {"type": "object", "properties": {}}
        definition = {"name": _PROBE, "description": "", "parameters": parameters}
        tool = {"type": "function", "function": definition}
        return self._shows_probe([USER_FILLER], [tool]) and self._shows_probe(_exchange([_PROBE]))

    def _keeps_user_turns_apart(self) -> bool:
        """Some templates refuse two user turns in a row, and Mistral's make one of them."""
        turn = {"role": "user", "content": _PROBE}
        try:
            parts = self.decode(self.apply_template([turn, turn], [])).split(_PROBE)
        except InvalidInputError:
            return False
        return len(parts) == 3 and bool(parts[1].strip())


def _exchange(tool_names: Sequence[str]) -> list[Message]:
    """Return a task, a turn that calls these tools, and their results."""
    calls = [
        {"id": f"call1234{number}", "type": "function", "function": {"name": name, "arguments": {}}}
        for number, name in enumerate(tool_names)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": "OK."} for call in calls]
    return [USER_FILLER, {"role": "assistant", "content": "", "tool_calls": calls}, *results]


def common_length(one: Sequence[int], other: Sequence[int]) -> int:
    """Return how many ids the two sequences share at their start."""
    length = 0
    for first, second in zip(one, other, strict=False):
        if first != second:
            break
        length += 1
    return length


def shared_length(prefix: Prefix, opening: Sequence[Message], tools: list[Tool]) -> int:
    """Return how many of the prefix's ids come before the task: the system prompt and tools."""
    system = [message for message in opening if message["role"] in SYSTEM_ROLES]
    lengths = []
    # There are two stand-in tasks, since the real one may begin as either does.
    for task in ("A", "?"):
        stand_in = prefix.renderer.prefix([*system, {"role": "user", "content": task}], tools)
        lengths.append(common_length(prefix.ids, stand_in.ids))
    return min(lengths)
