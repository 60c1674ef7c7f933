"""Estimating token counts without a tokenizer, which an agent's install lacks."""

import re
from collections.abc import Callable

CountTokens = Callable[[str], int]

MOST_CHARACTERS_PER_TOKEN = 4
# Up to three letters with the space before them, or two to four spaces.
_ONE_TOKEN = re.compile(r" ?[A-Za-z][a-z]{0,2}| {2,4}")


def estimate_tokens(text: str) -> int:
    """Count one token for up to three letters or four spaces, and one for each remaining byte.

    This errs on the high side. Characters divided by four would be far too few for logs, since
    many tokenizers spend a token on each digit.
    """
    rest, num_runs = _ONE_TOKEN.subn("", text)
    return num_runs + len(rest.encode(errors="surrogatepass"))
