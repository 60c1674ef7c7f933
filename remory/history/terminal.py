"""A terminal's output as a person would see it: no colour codes, and no redrawn progress lines."""

import re
from itertools import pairwise

_ESCAPE = re.compile(
    r"\x1b\[[0-9;:?]{0,40}[A-Za-z]"  # A colour, or a move of the cursor.
    r"|\x1b\][^\x07\x1b\n]{0,400}(?:\x07|\x1b\\)"  # A window's title, or a link's address.
    r"|\x1b[()][A-Z0-9]"  # A character set.
)
# Going back to the start of a line, or up to the line before.
_REDRAW = re.compile(r"\x1b\[[01]?G|\n(?:\x1b\[[0-2]?K)?\x1b\[1?[AF]")
# Going up several lines, to redraw a block of bars.
_UP = re.compile(r"\x1b\[([2-9]|[1-9]\d)[AF]")
_BACKSPACES = re.compile("(\b+)")
_WORD = re.compile(r"[^\W\d_]{3,}")
_METER = re.compile(r"--:--:--|(?:\d:\d\d:\d\d +){3}|\bETA\b|\dit/s|\d ?[kKMG]i?B/s")
_PROGRESS = re.compile(r"\d ?%|\d/\d|[\u2800-\u28ff\u2580-\u259f\u2501]|\[[#=> .-]{5,80}\]")


def as_displayed(text: str) -> str:
    """Drop the escape codes, and each frame of a progress line but the last."""
    if "\x1b" in text:
        text = _ESCAPE.sub("", _REDRAW.sub("\r", _without_redrawn_blocks(text)))
    if "\b" in text:
        text = "\n".join(_backspaced(line) for line in text.split("\n"))
    if text.count("\r") == text.count("\r\n"):
        return text
    return "\n".join(_last_frames(line) for line in text.split("\n"))


def _without_redrawn_blocks(text: str) -> str:
    first, *rest = _UP.split(text)
    lines = first.split("\n")
    for num_lines, redrawn in zip(rest[::2], rest[1::2], strict=True):
        block = lines[-int(num_lines) - 1 :]
        del lines[-len(block) :]
        lines += [line for line in block if line and not _PROGRESS.search(line)]
        lines += redrawn.split("\n")
    return "\n".join(lines)


def _backspaced(line: str) -> str:
    shown: list[str] = []
    for piece in _BACKSPACES.split(line):
        if piece.startswith("\b"):
            del shown[-len(piece) :]
        else:
            shown += piece
    return "".join(shown)


def _last_frames(line: str) -> str:
    """Keep what is not progress as well. It may be a warning, or a line of an old Mac's file."""
    frames = [frame for frame in line.split("\r") if frame.strip()]
    kept = [frame for frame, later in pairwise(frames) if not _is_redrawn_as(frame, later)]
    return "\n".join(kept + frames[-1:])


def _is_redrawn_as(frame: str, later: str) -> bool:
    if frame == later:
        return True
    is_progress = _PROGRESS.search(frame) and _PROGRESS.search(later)
    # Some meters, such as curl's, show only times and speeds.
    is_progress = is_progress or (_METER.search(frame) and _METER.search(later))
    return bool(is_progress) and _WORD.findall(frame)[:1] == _WORD.findall(later)[:1]
