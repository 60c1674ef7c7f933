"""A context in the form that vLLM takes.

That is chat messages which render to the checkpoint's layout, with the rows (the soft tokens) as a
torch file. Agents run this, so it needs neither Jinja nor torch.
"""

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

from remory.context.template import Template, any_token, defuse_tokens
from remory.envelopes import MEMORY_HEADING, SUMMARY_HEADING
from remory.history.messages import (
    Message,
    Tool,
    has_media,
    map_strings,
    parse_arguments,
    text_of,
    valid_unicode,
)

RESERVED = "<prompt_embeds>"
"""vLLM's placeholder for rows. It refuses a request whose text holds it."""
_ESCAPED = "&lt;prompt_embeds>"
_SHAPED_KEYS = ("content", "refusal", "tool_calls", "function_call", "tool_call_id")
"""The fields of a message that `Template.as_turn` writes anew or leaves out."""
_TORCH_STORAGES = {
    "float32": "FloatStorage",
    "float16": "HalfStorage",
    "bfloat16": "BFloat16Storage",
}


class ChatForm(BaseModel, frozen=True):
    """What the worker learnt from the actor's tokenizer, for agents that have none.

    The defaults are ChatML's.
    """

    template: Template
    around_summary: tuple[str, str] = (SUMMARY_HEADING, "")
    """The text before and after the summary, within its turn."""
    around_rows: tuple[str, str] = (MEMORY_HEADING.rstrip(), "")
    """The text parts before and after the rows. Where the server joins parts with a line break,
    they leave it out."""
    shows_names: bool = False
    """Whether the template writes a message's `name`."""
    special_tokens: tuple[str, ...] = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")
    """In these a 0 stands for any number, since some tokenizers have thousands of tokens that
    differ by nothing else."""
    is_exact: bool = True
    """Whether messages were found that give the very ids of the checkpoint's envelopes."""

    def messages(
        self,
        prefix: Sequence[Message],
        tools: list[Tool],
        summary: str,
        rows: Message | None,
        tail: Sequence[Message],
    ) -> list[Message]:
        """Return the messages to send. `rows` is the content part that holds the soft tokens."""
        opening, _ = self.template.opening(prefix, tools)
        heading, ending = self.around_summary
        later: list[Message] = [
            {"role": "user", "content": heading + self.as_text(summary) + ending}
        ]
        if rows:
            before, after = self.around_rows
            parts = [*_as_parts(before), rows, *_as_parts(after)]
            later.append({"role": "user", "content": parts})
        later += [self._tail_turn(message) for message in tail]
        turns = self.template.joined(self._all_as_text(opening), later)
        return [dict(turn) for turn in turns]

    def as_text(self, text: str) -> str:
        """Escape whatever the server would read as a special token or as its placeholder."""
        special = any_token(re.escape(token).replace("0", r"\d+") for token in self.special_tokens)
        return defuse_tokens(special, escape_reserved(valid_unicode(text)))

    def _all_as_text(self, value: Any) -> Any:
        return map_strings(value, self.as_text, self.as_text)

    def _tail_turn(self, message: Message) -> Message:
        """Fit a message to the template, and pass on the fields that the template does not read.

        Images are passed on too, since the model has yet to see them.
        """
        dropped = (*_SHAPED_KEYS, "name") if self.shows_names else _SHAPED_KEYS
        passed_on = {key: value for key, value in message.items() if key not in dropped}
        turn = passed_on | self.template.as_turn(message)
        if has_media(message):
            # A result or a call that is written as text has markup around its parts.
            before, _, after = turn["content"].partition(text_of(message))
            turn["content"] = [
                *_as_parts(before.strip()),
                *message["content"],
                *_as_parts(after.strip()),
            ]
        escaped: Message = self._all_as_text(turn)
        for call in escaped.get("tool_calls", ()):
            function = call["function"]
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        return escaped


def escape_reserved(value: Any) -> Any:
    """Return a copy of a text, or of messages or tools, that nowhere spells vLLM's placeholder."""
    if isinstance(value, str):
        return value.replace(RESERVED, _ESCAPED)
    if isinstance(value, list):
        return [escape_reserved(item) for item in value]
    if not isinstance(value, dict):
        return value
    escaped = {escape_reserved(key): escape_reserved(item) for key, item in value.items()}
    arguments = escaped.get("arguments")
    if isinstance(arguments, str):
        # The server parses arguments before it writes them, which undoes JSON's own escapes.
        parsed = parse_arguments(arguments)
        safe = escape_reserved(parsed)
        if safe != parsed:
            escaped["arguments"] = json.dumps(safe)
    return escaped


def as_torch_file(rows: NDArray[Any]) -> bytes:
    """Return the rows as a file that `torch.load` reads. The same rows give the same bytes."""
    members: dict[str, bytes | memoryview] = {
        "data.pkl": _pickle_tensor(rows),
        "byteorder": b"little",
        "data/0": rows.ravel().view("uint8").data,
        "version": b"3\n",
    }
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(f"archive/{name}"), data)
    return file.getvalue()


def _as_parts(text: str) -> list[Message]:
    return [{"type": "text", "text": text}] if text else []


def _pickle_tensor(rows: NDArray[Any]) -> bytes:
    """Pickle the call with which torch rebuilds a tensor from the file's `data/0`.

    It is written by opcode, since the `pickle` module refuses to name a function that it cannot
    import.
    """
    count, width = rows.shape
    storage_class = _global("torch", _TORCH_STORAGES[rows.dtype.name])
    storage_id = _tuple(
        _string("storage"), storage_class, _string("0"), _string("cpu"), _integer(rows.size)
    )
    storage = storage_id + pickle.BINPERSID
    offset = _integer(0)
    shape = _tuple(_integer(count), _integer(width))
    strides = _tuple(_integer(width), _integer(1))
    requires_grad = pickle.NEWFALSE
    no_hooks = _global("collections", "OrderedDict") + pickle.EMPTY_TUPLE + pickle.REDUCE
    arguments = _tuple(storage, offset, shape, strides, requires_grad, no_hooks)
    call = _global("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE
    return pickle.PROTO + b"\x02" + call + pickle.STOP


def _global(module: str, name: str) -> bytes:
    return pickle.GLOBAL + f"{module}\n{name}\n".encode()


def _tuple(*items: bytes) -> bytes:
    return pickle.MARK + b"".join(items) + pickle.TUPLE


def _string(text: str) -> bytes:
    return pickle.BINUNICODE + struct.pack("<I", len(text)) + text.encode()


def _integer(number: int) -> bytes:
    return pickle.BININT + struct.pack("<i", number)
