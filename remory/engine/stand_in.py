"""A tokenizer that needs no files, for a model whose own cannot be had.

Text is cut by rules into pieces about as long as real tokens. A piece's id is its own bytes, read
as a number, so no vocabulary is needed to decode. The ids are only ever counted and cut.
"""

import json
import re
from collections.abc import Sequence
from typing import Any

from remory.history.messages import Message, Tool, reasoning_of, text_of

STAND_IN_VERSION = 1
"""Part of each memory's fingerprint. Raise it when the same messages come to give other ids."""

_PIECES = (
    r" ?[A-Z]?[a-z]{1,7}",  # A short word, or part of a long one.
    r" ?[A-Z]{1,3}",
    r" ?[!-/:-@\[-`{-~]{1,2}",  # Punctuation.
    r" ?[\u0080-\u07ff]{1,2}",  # Accented letters, Greek, Cyrillic, Hebrew and Arabic.
    r"\n{1,2}| {1,7}",
    r".",  # A digit or a Chinese character costs a token in many tokenizers.
)
_PIECE = re.compile("|".join(_PIECES), re.DOTALL)


class StandInTokenizer:
    """Offers as much of a Transformers tokenizer as `Renderer` uses. It has no special tokens."""

    chat_template = "built in"
    eos_token_id = None

    def __init__(self) -> None:
        self.added_tokens_encoder: dict[str, int] = {}
        self.added_tokens_decoder: dict[int, Any] = {}
        self.deprecation_warnings: dict[str, bool] = {}

    def encode(self, text: str, **_: Any) -> list[int]:
        return [int.from_bytes(piece.encode()) for piece in _PIECE.findall(text)]

    def decode(self, ids: Sequence[int]) -> str:
        return b"".join(_bytes_of(token) for token in ids).decode()

    def apply_chat_template(
        self,
        turns: list[Message],
        *,
        tools: list[Tool] | None = None,
        add_generation_prompt: bool = False,
        tokenize: bool = True,
        **_: Any,
    ) -> list[int] | str:
        """Write the turns as a transcript. No piece spans two turns, so a prefix keeps its ids."""
        written = [f"tools:\n{_as_json(tools)}\n\n"] if tools else []
        written += [_written_turn(turn) for turn in turns]
        if add_generation_prompt:
            written.append("assistant:\n")
        prompt = "".join(written)
        return self.encode(prompt) if tokenize else prompt


def _written_turn(turn: Message) -> str:
    calls = [_as_json(call["function"]) for call in turn.get("tool_calls", ())]
    body = "\n".join(part for part in (reasoning_of(turn), text_of(turn), *calls) if part)
    return f"{turn['role']}:\n{body}\n\n"


def _as_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False)


def _bytes_of(token: int) -> bytes:
    # The id 0 is the character NUL, which still takes a byte.
    num_bytes = max(1, (token.bit_length() + 7) // 8)
    return token.to_bytes(num_bytes)
