"""Tokenising a long text in pieces, to the ids that one call would give.

A tokenizer's call takes about 150 bytes of memory for each byte that it reads. So the text is cut
where a token ends anyway, and each piece is read after a little of the text before it.
"""

import copy
import re
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

PIECE_CHARS = 50_000
"""The most that one call reads, besides the overlap."""
_OVERLAP_CHARS = 256
"""How far from a cut the text is taken to bear on the tokens at the cut."""
_MOST_TRIES = 32
_WORD_END = re.compile(r"(?<=\S)\s")
# For text without blanks, such as base64 or Chinese.
_LETTERS_END = re.compile(r"(?<=[^\W\d_])[\W\d_]")

Encode = Callable[[str], list[int]]


def reading_in_pieces(tokenizer: Any) -> Any:
    """Return a copy of the tokenizer whose `encode` takes any length. They share the vocabulary.

    `apply_chat_template` keeps users' text from becoming control tokens only if it tokenises the
    prompt itself. It does so through `encode`, so that is where a prompt can be cut.
    """
    piecewise = copy.copy(tokenizer)
    # Not a closure, since training sends the tokenizer to other processes.
    piecewise.encode = partial(_encode_in_pieces, tokenizer)
    return piecewise


def _encode_in_pieces(tokenizer: Any, text: str, **options: Any) -> list[int]:
    encode: Encode = partial(tokenizer.encode, **options)
    if len(text) <= PIECE_CHARS:
        return encode(text)
    ids: list[int] = []
    # Equal ids share one object, so that a token takes 8 bytes and not 40.
    shared: dict[int, int] = {}
    for piece in _pieces(encode, text):
        ids.extend(map(shared.setdefault, piece, piece))
    return ids


def _pieces(encode: Encode, text: str) -> Iterator[list[int]]:
    # The overlap takes the space that SentencePiece puts before a text, and is then dropped.
    overlap = ""
    start = 0
    while start < len(text):
        end = min(start + PIECE_CHARS, len(text))
        cut = _clean_cut(encode, text, end) if end < len(text) else None
        end = cut or end
        num_repeated = len(encode(overlap)) if overlap else 0
        yield encode(overlap + text[start:end])[num_repeated:]
        # With no clean cut, a token is split in two. The ids still spell the same text.
        overlap = text[end - _OVERLAP_CHARS : end] if cut else ""
        start = end


def _clean_cut(encode: Encode, text: str, latest: int) -> int | None:
    """Return a place shortly before `latest` where what follows changes no token before it."""
    earliest = latest - PIECE_CHARS // 4
    candidates = chain(
        _matches(_WORD_END, text, earliest, latest),
        _matches(_LETTERS_END, text, earliest, latest),
        range(latest - _MOST_TRIES, latest),
    )
    for cut in candidates:
        before = encode(text[cut - _OVERLAP_CHARS : cut])
        around = encode(text[cut - _OVERLAP_CHARS : cut + _OVERLAP_CHARS])
        if around[: len(before)] == before:
            return cut
    return None


def _matches(pattern: re.Pattern[str], text: str, start: int, end: int) -> Iterator[int]:
    return (found.start() for found in islice(pattern.finditer(text, start, end), _MOST_TRIES))
