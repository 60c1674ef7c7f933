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
_MARGIN_CHARACTERS = 250
_FEWEST_TOKENS = 40
"""A further hit that had to be shorter than this would say too little."""

Bounds = tuple[int, int]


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


def pack_hits(matches: Iterable[Match], messages: Sequence[Message], budget: int, count: CountTokens) -> list[Hit]:
    hits: list[Hit] = []
    shown: defaultdict[tuple[int, int], list[Bounds]] = defaultdict(list)
    for match in matches:
        position, piece = match.passage.position, match.passage.piece
        taken = shown[position, piece.offset]
        wanted = _clear_of(taken, _surroundings(match), match)
        if wanted is None:
            continue
        start, end = _fitted(match, wanted, budget, count)
        # Only the best match is worth showing in part.
        if start == end or (hits and end < match.end):
            break
        insort(taken, (start, end))
        text, role = piece.text[start:end], messages[position]["role"]
        hits.append(Hit(text=text, position=position, role=role, offset=piece.offset + start, exact=match.exact))
        budget -= count(text) + HEADING_TOKENS
        if budget < _FEWEST_TOKENS:
            break
    return hits


def _surroundings(match: Match) -> Bounds:
    """Whole lines, where they are short enough."""
    if not match.exact:
        return min(match.passage.start, match.start), max(match.passage.end, match.end)
    text = match.passage.piece.text
    start, end = max(match.start - _MARGIN_CHARACTERS, 0), min(match.end + _MARGIN_CHARACTERS, len(text))
    if start > 0 and (line_break := text.find("\n", start, match.start)) >= 0:
        start = line_break + 1
    if end < len(text) and (line_break := text.rfind("\n", match.end, end)) >= 0:
        end = line_break
    return start, end


def _clear_of(taken: Sequence[Bounds], wanted: Bounds, match: Match) -> Bounds | None:
    """None if an earlier hit shows the match already, or a part of it. `taken` is in order."""
    after = bisect_left(taken, (match.end, 0))
    start = max(wanted[0], taken[after - 1][1]) if after else wanted[0]
    end = min(wanted[1], taken[after][0]) if after < len(taken) else wanted[1]
    return (start, end) if start <= match.start else None


def _fitted(match: Match, wanted: Bounds, budget: int, count: CountTokens) -> Bounds:
    """Gives up the margins first, and then the end of the match."""

    def fits(start: int, end: int) -> bool:
        return count(match.passage.piece.text[start:end]) <= budget

    def with_margin(margin: int) -> Bounds:
        return max(match.start - margin, wanted[0]), min(match.end + margin, wanted[1])

    if fits(*wanted):
        return wanted
    margin = largest_fitting(wanted[1] - wanted[0], lambda margin: fits(*with_margin(margin)))
    if margin is not None:
        return with_margin(margin)
    length = largest_fitting(match.end - match.start, lambda length: fits(match.start, match.start + length))
    return match.start, match.start + (length or 0)


ATOM_HEADING_TOKENS = 16
"""Charged with an atom's first chunk. Each chunk's own heading pays for its position in the atom's."""
_MOST_MISSES = 16
"""Past this many chunks that do not fit, only scraps from far down the ranking would."""


def pack_chunks(
    ranking: Iterable[Passage],
    atoms: Mapping[tuple[int, int], int],
    messages: Sequence[Message],
    budget: int,
    count: CountTokens,
    shown: Sequence[Hit] = (),
) -> list[Hit]:
    """`shown` comes first and is charged too. A chunk is never cut, and one with no atom is a group of its own."""
    budget -= sum(count(hit.text) + HEADING_TOKENS for hit in shown)
    groups: dict[object, list[Hit]] = {}
    texts, misses = {hit.text for hit in shown}, 0
    for passage in ranking:
        if budget <= HEADING_TOKENS or misses > _MOST_MISSES:
            break
        if passage.text in texts or any(_overlap(passage, hit) for hit in shown):
            continue
        (position, offset), atom = passage.place, atoms.get(passage.place)
        opens_atom = atom is not None and atom not in groups
        cost = count(passage.text) + HEADING_TOKENS + opens_atom * ATOM_HEADING_TOKENS
        if cost > budget:
            misses += 1
            continue
        budget -= cost
        texts.add(passage.text)
        role = messages[position]["role"]
        hit = Hit(text=passage.text, position=position, role=role, offset=offset, exact=False, atom=atom)
        groups.setdefault(passage.place if atom is None else atom, []).append(hit)
    in_time = (sorted(group, key=lambda hit: (hit.position, hit.offset)) for group in groups.values())
    return [*shown, *(hit for group in in_time for hit in group)]


def render_hits(hits: Iterable[Hit]) -> str:
    blocks = []
    for atom, members in groupby(hits, key=lambda hit: hit.atom):
        group = list(members)
        if atom is not None:
            positions = dict.fromkeys(str(hit.position) for hit in group)
            blocks.append(f"[atom {atom}: {', '.join(positions)}]")
        blocks += (f"{heading_of(hit)}\n{hit.text}" for hit in group)
    return "\n\n".join(blocks)


def heading_of(hit: Hit) -> str:
    return f"[message {hit.position}, {hit.role}, offset {hit.offset}{'' if hit.exact else ', similar'}]"


def _overlap(passage: Passage, hit: Hit) -> bool:
    position, offset = passage.place
    return position == hit.position and offset < hit.offset + len(hit.text) and hit.offset < offset + len(passage.text)
