"""Turning matches and chunks into hits that do not overlap, and that together fit a budget."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby

from remory.history.estimate import CountTokens
from remory.history.messages import Message
from remory.history.shorten import largest_fitting
from remory.search.passages import Match, Passage

HEADING_TOKENS = 40
"""Charged between hits, for whatever tells a reader where the next one is from."""
ATOM_HEADING_TOKENS = 16
"""Charged with an atom's first chunk. The atom's heading lists its chunks' positions, which their
own headings pay for."""
_MARGIN_CHARACTERS = 250
_FEWEST_TOKENS = 40
"""A further hit that had to be shorter than this would say too little."""
_MOST_MISSES = 16
"""Past this many chunks that do not fit, only scraps from far down the ranking would."""

Bounds = tuple[int, int]
"""A start and an end in a piece's text."""


@dataclass(frozen=True, kw_only=True)
class Hit:
    """A passage of the raw history. Get it from `Client.search`."""

    text: str
    """As it was submitted, except that half an emoji becomes U+FFFD."""
    position: int
    """The message's zero-based index in the raw history."""
    role: str
    offset: int
    """Where `text` begins in the message's content, or past it in the reasoning and calls."""
    exact: bool
    """Whether it holds the query itself, in any case, and not just some of its words."""
    atom: int | None = None
    """The cluster of like passages that it is in. Hits of one atom come together, oldest first."""
    subagent: str | None = None
    """The sub-agent whose history it is from, if not the session's own."""


def pack_hits(
    matches: Iterable[Match], messages: Sequence[Message], budget: int, count: CountTokens
) -> list[Hit]:
    """Turn keyword matches, best first, into hits with their surroundings, within the budget."""
    hits: list[Hit] = []
    shown_by_piece: defaultdict[tuple[int, int], list[Bounds]] = defaultdict(list)
    for match in matches:
        position = match.passage.position
        piece = match.passage.piece
        shown = shown_by_piece[position, piece.offset]
        wanted = _without_overlap(shown, _surroundings(match), match)
        if wanted is None:
            continue
        start, end = _fit_to_budget(match, wanted, budget, count)
        # Only the best match is worth showing in part.
        if start == end or (hits and end < match.end):
            break
        insort(shown, (start, end))
        hit = Hit(
            text=piece.text[start:end],
            position=position,
            role=messages[position]["role"],
            offset=piece.offset + start,
            exact=match.exact,
        )
        hits.append(hit)
        budget -= count(hit.text) + HEADING_TOKENS
        if budget < _FEWEST_TOKENS:
            break
    return hits


def pack_chunks(
    ranking: Iterable[Passage],
    atoms: Mapping[tuple[int, int], int],
    messages: Sequence[Message],
    budget: int,
    count: CountTokens,
    shown: Sequence[Hit] = (),
) -> list[Hit]:
    """Turn ranked chunks into hits within the budget, grouped by atom. A chunk is never cut.

    The hits in `shown` come first, and are charged too. A chunk with no atom is its own group.
    """
    budget -= sum(count(hit.text) + HEADING_TOKENS for hit in shown)
    groups: dict[object, list[Hit]] = {}
    seen_texts = {hit.text for hit in shown}
    num_misses = 0
    for passage in ranking:
        if budget <= HEADING_TOKENS or num_misses > _MOST_MISSES:
            break
        if passage.text in seen_texts or any(_overlap(passage, hit) for hit in shown):
            continue
        atom = atoms.get(passage.place)
        cost = count(passage.text) + HEADING_TOKENS
        if atom is not None and atom not in groups:
            cost += ATOM_HEADING_TOKENS
        if cost > budget:
            num_misses += 1
            continue
        budget -= cost
        seen_texts.add(passage.text)
        position, offset = passage.place
        hit = Hit(
            text=passage.text,
            position=position,
            role=messages[position]["role"],
            offset=offset,
            exact=False,
            atom=atom,
        )
        group_key = passage.place if atom is None else atom
        groups.setdefault(group_key, []).append(hit)

    hits = list(shown)
    for group in groups.values():
        hits += sorted(group, key=lambda hit: (hit.position, hit.offset))
    return hits


def render_hits(hits: Iterable[Hit]) -> str:
    """Write hits for a model or a person to read, each under a heading that says where it is."""
    blocks = []
    for atom, members in groupby(hits, key=lambda hit: hit.atom):
        group = list(members)
        if atom is not None:
            positions = dict.fromkeys(str(hit.position) for hit in group)
            blocks.append(f"[atom {atom}: {', '.join(positions)}]")
        blocks += [f"{heading_of(hit)}\n{hit.text}" for hit in group]
    return "\n\n".join(blocks)


def heading_of(hit: Hit) -> str:
    similar = "" if hit.exact else ", similar"
    whose = "" if hit.subagent is None else "a sub-agent's "
    return f"[message {hit.position}, {whose}{hit.role}, offset {hit.offset}{similar}]"


def _surroundings(match: Match) -> Bounds:
    """Return what to show of a match: a margin around an exact one, or else its whole passage."""
    if not match.exact:
        return min(match.passage.start, match.start), max(match.passage.end, match.end)
    text = match.passage.piece.text
    start = max(match.start - _MARGIN_CHARACTERS, 0)
    end = min(match.end + _MARGIN_CHARACTERS, len(text))
    # The margins are trimmed to whole lines, where the lines are short enough.
    first_break = text.find("\n", start, match.start)
    if start > 0 and first_break >= 0:
        start = first_break + 1
    last_break = text.rfind("\n", match.end, end)
    if end < len(text) and last_break >= 0:
        end = last_break
    return start, end


def _without_overlap(shown: Sequence[Bounds], wanted: Bounds, match: Match) -> Bounds | None:
    """Narrow `wanted` to the gap between earlier hits, whose bounds `shown` has in order.

    Return None if one of them already shows the match, or a part of it.
    """
    start, end = wanted
    following = bisect_left(shown, (match.end, 0))
    if following > 0:
        _, previous_end = shown[following - 1]
        start = max(start, previous_end)
    if following < len(shown):
        next_start, _ = shown[following]
        end = min(end, next_start)
    return (start, end) if start <= match.start else None


def _fit_to_budget(match: Match, wanted: Bounds, budget: int, count: CountTokens) -> Bounds:
    """Narrow `wanted` until it fits. The margins go first, and then the end of the match."""
    wanted_start, wanted_end = wanted

    def fits(start: int, end: int) -> bool:
        return count(match.passage.piece.text[start:end]) <= budget

    def with_margin(margin: int) -> Bounds:
        return max(match.start - margin, wanted_start), min(match.end + margin, wanted_end)

    if fits(wanted_start, wanted_end):
        return wanted
    margin = largest_fitting(wanted_end - wanted_start, lambda margin: fits(*with_margin(margin)))
    if margin is not None:
        return with_margin(margin)
    length = largest_fitting(
        match.end - match.start, lambda length: fits(match.start, match.start + length)
    )
    return match.start, match.start + (length or 0)


def _overlap(passage: Passage, hit: Hit) -> bool:
    position, start = passage.place
    if position != hit.position:
        return False
    return start < hit.offset + len(hit.text) and hit.offset < start + len(passage.text)
