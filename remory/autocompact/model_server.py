"""What a model server says about its model: in its list of models, and when it refuses a prompt."""

import re
from dataclasses import dataclass
from typing import Any

from remory.store.model_names import is_same_model

REFUSAL_STATUSES = (400, 413, 422, 500)
"""The statuses that servers give a prompt that is too long. A 429 may speak of tokens as well."""
_OVERFLOW_PHRASES = (
    r"context[ _]?(length|window|size|limit)",
    r"maximum (model|allowed|sequence) length",
    r"(prompt|input) is too long",
    r"too many (input )?tokens",
    r"exceeds? the (configured limit|maximum number of tokens)",
    r"max_new_tokens` must be <=",
)
_OVERFLOW = re.compile("|".join(_OVERFLOW_PHRASES), re.IGNORECASE)
# The number in "context length is 2048", in `"n_ctx": 2048` or in "2100 tokens > 2048 maximum".
_STATED_LIMIT = re.compile(
    r"(?:(?:context|model) (?:length|size|window) (?:is |of |\()|n_ctx\W+|tokens > )"
    r"([1-9][0-9]{1,8})\b",
    re.IGNORECASE,
)
# Further on, an error may quote the request.
_OPENING_CHARACTERS = 600
_LIMIT_KEYS = ("max_model_len", "context_length", "context_window", "max_input_tokens")


@dataclass(frozen=True, kw_only=True)
class UpstreamModel:
    """The model that an agent's calls go to."""

    names: tuple[str, ...] = ()
    """The name that it is asked for by, and what the server loaded under that name."""
    context_tokens: int | None = None
    takes_embeddings: bool = False
    is_actor: bool = False
    """Whether the user says that it is the actor, where no name shows it."""

    def takes_rows_of(self, actor: str | None) -> bool:
        """Tell whether it can be sent that actor's soft tokens. An unknown actor may be it."""
        if not self.takes_embeddings:
            return False
        return actor is None or self.is_named(actor)

    def is_named(self, actor: str) -> bool:
        return self.is_actor or any(is_same_model(name, actor) for name in self.names)


def listing_headers(key: str) -> dict[str, str]:
    """Return what Anthropic demands of a request for its models. Other servers ignore it."""
    version = {"anthropic-version": "2023-06-01"}
    return version | {"x-api-key": key} if key else version


def read_listing(cards: Any, model: str) -> tuple[tuple[str, ...], int | None]:
    """Return a model's names and context length, from the `data` of `/v1/models`.

    Any part of the listing may be missing or of the wrong type.
    """
    card = _find_card(cards, model)
    parent = card.get("parent")
    root = card.get("root")
    # An adapter has a parent. It has no length of its own, and its root is not a model's name.
    names = (model, root) if isinstance(root, str) and not parent else (model,)
    parents_card = _find_card(cards, parent) if parent else {}
    for each in (card, parents_card):
        for key in _LIMIT_KEYS:
            length = each.get(key)
            if type(length) is int and length > 0:
                return names, length
    return names, None


def is_overflow(complaint: str) -> bool:
    """Tell whether a server's error says that the prompt is too long."""
    return bool(_OVERFLOW.search(complaint[:_OPENING_CHARACTERS]))


def stated_limit(complaint: str) -> int | None:
    """Return the context length that such an error names, if it does."""
    found = _STATED_LIMIT.search(complaint[:_OPENING_CHARACTERS])
    return int(found[1]) if found else None


def _find_card(cards: Any, model: object) -> dict[str, Any]:
    for card in cards if isinstance(cards, list) else ():
        if isinstance(card, dict) and card.get("id") == model:
            return card
    return {}
