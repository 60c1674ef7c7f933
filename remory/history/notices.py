"""Notices: text that the harness adds to a user's turn or to a result, in elements of its own."""

import re
from typing import NamedTuple

_TAGS = (
    r"system[-_](?:reminder|message|notification|warning|info)|environment_(?:details|context)"
    r"|task-notification|local-command-\w+|ide_\w+|additional_data|user_info|reminder"
    r"|user-prompt-submit-hook|available_skills|skills_instructions|turn_aborted"
    r"|bash-stdout|bash-stderr"
)
# An element that is never closed runs to the end of the text, which keeps the search linear.
# Only one that opens a line counts, so that people can still talk about these tags.
_ELEMENT = re.compile(
    rf'^[ \t]*<({_TAGS})(?: [\w-]+="[^"\n]*")*+>(.*?)(?:(</\1>)|\Z)', re.DOTALL | re.MULTILINE
)
# Some harnesses append one of these to the turn's last line.
_APPENDED = re.compile(r"</(system[-_]reminder|environment_details|bash-stderr)>\Z")
# Claude Code says where a background task's output is on a line after the element.
_POINTER_TO_OUTPUT = re.compile(
    r"(</task-notification>)"
    r"(\r?\n(?:Read the output file to retrieve the result|Full transcript available at): "
    r"(?:[^\n<]{1,400}?\.output\b|[^\s<]+))"
)
_LONGEST_TAG = 40


class Notice(NamedTuple):
    tag: str
    text: str


def split_notices(text: str) -> tuple[str, list[Notice]]:
    """Return a user turn's text without its notices, and the notices."""
    notices = []

    def take_out(found: re.Match[str]) -> str:
        # "<reminder> shows up in my logs" is a person's sentence.
        if not found[3] and found[2].startswith(" "):
            return found[0]
        notices.append(Notice(found[1], found[2].strip()))
        return ""

    with_pointers_inside = _POINTER_TO_OUTPUT.sub(r"\2\1", text)
    words = _ELEMENT.sub(take_out, _with_last_notice_on_its_own_line(with_pointers_inside))
    return (words.strip(), notices) if notices else (text, [])


def _with_last_notice_on_its_own_line(text: str) -> str:
    closing = _APPENDED.search(text.rstrip()[-_LONGEST_TAG:])
    start = text.rfind(f"<{closing[1]}>") if closing else -1
    return f"{text[:start]}\n{text[start:]}" if start > 0 else text


def split_trailing_notices(result: str) -> tuple[str, list[Notice]]:
    """Do the same for a result. Only its end counts, since a file may quote such an element."""
    notices: list[Notice] = []
    end = len(result)
    for found in reversed(list(_ELEMENT.finditer(result))):
        if not found[3] or result[found.end() : end].strip():
            break
        notices.append(Notice(found[1], found[2].strip()))
        end = found.start()
    return (result[:end].rstrip(), notices[::-1]) if notices else (result, [])
