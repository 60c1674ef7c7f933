"""Choosing the upstream's model that writes the summaries and whose tokens are counted."""

from dataclasses import dataclass
from typing import Any

from remory.autocompact.model_server import read_listing
from remory.settings import GatewaySettings

_NAMES_SHOWN = 5

Cards = list[dict[str, Any]]


@dataclass(frozen=True, kw_only=True)
class ChosenModel:
    name: str
    """What requests call it."""
    loaded_from: str
    """The hub name or folder behind it, if the listing says so. Otherwise its name again."""
    context_tokens: int | None
    is_listed: bool


def choose_model(cards: Cards, named: str | None, settings: GatewaySettings) -> ChosenModel | None:
    """Return the named model, or else the upstream's only one.

    Among several none is guessed, since the first may be an embedder or the costliest.
    """
    name = named or _only_model(cards)
    if name is None:
        return None
    names, listed_tokens = read_listing(cards, name)
    return ChosenModel(
        name=name,
        loaded_from=names[-1],
        context_tokens=settings.upstream_context_tokens or listed_tokens,
        is_listed=any(card["id"] == name for card in cards),
    )


def what_is_listed(cards: Cards) -> str:
    """Return words that follow "the upstream lists"."""
    if not cards:
        return "no models"
    names = [card["id"] for card in cards[:_NAMES_SHOWN]]
    num_others = len(cards) - len(names)
    return ", ".join(names) + (f" and {num_others} more" if num_others else "")


def _only_model(cards: Cards) -> str | None:
    """vLLM lists one model under each of its aliases, and beside it each adapter."""
    bases = [card for card in cards if not card.get("parent")]
    sources = {str(card.get("root") or card["id"]) for card in bases}
    return str(bases[0]["id"]) if len(sources) == 1 else None
