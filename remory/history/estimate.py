"""Counting tokens without a tokenizer, which an agent's install lacks. It errs on the high side."""

import re
from collections.abc import Callable

CountTokens = Callable[[str], int]

_ONE_TOKEN = re.compile(r" ?[A-Za-z][a-z]{0,2}| {2,4}")
MOST_CHARACTERS_PER_TOKEN = 4


def estimate_tokens(text: str) -> int:
    """One for up to three letters or four spaces, and one for every other byte.

    Characters divided by four would be far too few for logs: many tokenizers spend a token on each digit.
    """
    rest, num_runs = _ONE_TOKEN.subn("", text)
    return num_runs + len(rest.encode(errors="surrogatepass"))
