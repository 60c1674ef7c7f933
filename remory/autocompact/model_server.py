"""What a model server says about its model: in its list of models, and when it refuses a prompt."""

import re
from dataclasses import dataclass
from typing import Any

REFUSAL_STATUSES = (400, 413, 422, 500)
"""Those that servers give a prompt that is too long. A 429 may speak of too many tokens as well."""
_OVERFLOW = re.compile(
    r"context[ _]?(length|window|size|limit)|maximum (model|allowed|sequence) length|(prompt|input) is too long"
    r"|too many (input )?tokens|exceeds? the (configured limit|maximum number of tokens)|max_new_tokens` must be <=",
    re.IGNORECASE,
)
_STATED_LIMIT = re.compile(
    r"(?:(?:context|model) (?:length|size|window) (?:is |of |\()|n_ctx\W+|tokens > )([1-9][0-9]{1,8})\b", re.IGNORECASE
)
# Further on, an error may quote the request.
_OPENING_CHARACTERS = 600
_LIMIT_KEYS = ("max_model_len", "context_length", "context_window")


@dataclass(frozen=True, kw_only=True)
class UpstreamModel:
    names: tuple[str, ...] = ()
    """What it is asked for by, and what the server loaded under that name."""
    context_tokens: int | None = None
    takes_embeddings: bool = False
    is_actor: bool = False
    """The user's word for it, where no name shows it."""


def read_listing(cards: Any, model: str) -> tuple[tuple[str, ...], int | None]:
    """A model's names and context length, from the `data` of `/v1/models`. Any of it may be missing."""
    listed = [each for each in cards if isinstance(each, dict)] if isinstance(cards, list) else []
    card = next((each for each in listed if each.get("id") == model), {})
    # An adapter has no length of its own.
    base = next((each for each in listed if card.get("parent") and each.get("id") == card["parent"]), {})
    lengths = (each.get(key) for each in (card, base) for key in _LIMIT_KEYS)
    names = (model, card["root"]) if isinstance(card.get("root"), str) and not card.get("parent") else (model,)
    return names, next((length for length in lengths if type(length) is int and length > 0), None)


def is_overflow(complaint: str) -> bool:
    return bool(_OVERFLOW.search(complaint[:_OPENING_CHARACTERS]))


def stated_limit(complaint: str) -> int | None:
    return int(found[1]) if (found := _STATED_LIMIT.search(complaint[:_OPENING_CHARACTERS])) else None
