"""Reading through JSON's escapes, which hide quotes, line breaks and CJK in call arguments and in results."""

import json
import re
from array import array
from bisect import bisect_right

from remory.history.messages import valid_unicode

_ESCAPE = re.compile(r'\\u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\["\\/bfnrt]')


class Unescaped:
    """A text with each escape replaced by its character. It need not be valid JSON, or JSON at all."""

    def __init__(self, original: str) -> None:
        # Where each stretch that follows an escape begins, in both texts.
        self._starts, self._original_starts = array("q", [0]), array("q", [0])
        self.text = valid_unicode(_ESCAPE.sub(self._replace, original))

    def original_index(self, index: int) -> int:
        stretch = bisect_right(self._starts, index) - 1
        return self._original_starts[stretch] + index - self._starts[stretch]

    def _replace(self, escape: re.Match[str]) -> str:
        self._starts.append(self._starts[-1] + escape.start() - self._original_starts[-1] + 1)
        self._original_starts.append(escape.end())
        return str(json.loads(f'"{escape[0]}"'))
