"""A context in the form that vLLM takes: chat messages that give the checkpoint's layout, and rows as a torch file."""

import io
import json
import pickle
import re
import struct
import zipfile
from collections.abc import Sequence
from typing import Any

from numpy.typing import NDArray
from pydantic import BaseModel

from remory.context.template import Template
from remory.envelopes import MEMORY_HEADING, SUMMARY_HEADING
from remory.history.messages import Message, Tool, has_media, map_strings, parse_arguments, text_of, valid_unicode

RESERVED = "<prompt_embeds>"
"""vLLM's placeholder for rows. It refuses a request whose text holds it."""
_ESCAPED = "&lt;prompt_embeds>"
_SHAPED_KEYS = ("content", "refusal", "tool_calls", "function_call", "tool_call_id")


class ChatForm(BaseModel, frozen=True):
    """What the worker learnt from the actor's tokenizer, for agents that have none. The defaults are ChatML's."""

    template: Template
    around_summary: tuple[str, str] = (SUMMARY_HEADING, "")
    around_rows: tuple[str, str] = (MEMORY_HEADING.rstrip(), "")
    """Text parts. Where the server joins parts with a line break, they leave it out."""
    shows_names: bool = False
    special_tokens: tuple[str, ...] = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")
    """A 0 stands for any number, since some tokenizers have thousands that differ by nothing else."""
    is_exact: bool = True
    """False if no messages were found that give the envelopes' very ids."""

    def messages(
        self, prefix: Sequence[Message], tools: list[Tool], summary: str, rows: Message | None, tail: Sequence[Message]
    ) -> list[Message]:
        """`rows` is the content part that holds the soft tokens."""
        opening, _ = self.template.opening(prefix, tools)
        folded: list[Message] = [{"role": "user", "content": self.as_text(summary).join(self.around_summary)}]
        if rows:
            before, after = map(_as_parts, self.around_rows)
            folded.append({"role": "user", "content": [*before, rows, *after]})
        turns = self.template.joined(self._as_texts(opening), [*folded, *map(self._later_turn, tail)])
        return [dict(turn) for turn in turns]

    def as_text(self, text: str) -> str:
        """The server would read a special token's spelling as the token, so a zero-width space breaks it up."""
        special = "|".join(re.escape(token).replace("0", r"\d+") for token in self.special_tokens) or "(?!)"
        escaped = valid_unicode(text).replace(RESERVED, _ESCAPED)
        return re.sub(special, lambda token: f"{token[0][0]}\u200b{token[0][1:]}", escaped)

    def _as_texts(self, value: Any) -> Any:
        return map_strings(value, self.as_text, self.as_text)

    def _later_turn(self, message: Message) -> Message:
        """What the template does not read is passed on, and so are images, which the model has yet to see."""
        dropped = (*_SHAPED_KEYS, "name") if self.shows_names else _SHAPED_KEYS
        turn = {key: value for key, value in message.items() if key not in dropped} | self.template.as_turn(message)
        if has_media(message):
            # A result or a call that is written as text has markup around its parts.
            before, _, after = turn["content"].partition(text_of(message))
            turn["content"] = [*_as_parts(before.strip()), *message["content"], *_as_parts(after.strip())]
        shaped: Message = self._as_texts(turn)
        for call in shaped.get("tool_calls", ()):
            call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return shaped


def escape_reserved(value: Any) -> Any:
    """A copy of messages or tools in which no text spells vLLM's placeholder."""
    if isinstance(value, list):
        return [escape_reserved(item) for item in value]
    if not isinstance(value, dict):
        return value.replace(RESERVED, _ESCAPED) if isinstance(value, str) else value
    escaped = {escape_reserved(key): escape_reserved(item) for key, item in value.items()}
    # The server parses arguments before it writes them, which undoes JSON's own escapes.
    parsed = parse_arguments(arguments) if isinstance(arguments := escaped.get("arguments"), str) else None
    if parsed and (safe := escape_reserved(parsed)) != parsed:
        escaped["arguments"] = json.dumps(safe)
    return escaped


def _as_parts(text: str) -> list[Message]:
    return [{"type": "text", "text": text}] if text else []


_STORAGES = {"float32": "FloatStorage", "float16": "HalfStorage", "bfloat16": "BFloat16Storage"}


def as_torch_file(rows: NDArray[Any]) -> bytes:
    """The same rows give the same bytes."""
    members = {"data.pkl": _pickled(rows), "byteorder": b"little", "data/0": rows.tobytes(), "version": b"3\n"}
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return file.getvalue()


def _pickled(rows: NDArray[Any]) -> bytes:
    """By opcode, because the `pickle` module refuses to name a function that it cannot import."""
    count, width = rows.shape
    kind = _name("torch", _STORAGES[rows.dtype.name])
    storage = _tuple(_text("storage"), kind, _text("0"), _text("cpu"), _number(rows.size)) + pickle.BINPERSID
    shape, strides = _tuple(_number(count), _number(width)), _tuple(_number(width), _number(1))
    no_hooks = _name("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, _number(0), shape, strides, pickle.NEWFALSE, no_hooks)
    call = _name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE
    return pickle.PROTO + b"\x02" + call + pickle.STOP


def _name(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _text(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


def _number(number: int) -> bytes:
    return pickle.BININT + struct.pack("<i", number)
