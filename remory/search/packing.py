"""Packing whole chunks into a budget: grouped by atom, and in the order of time within each."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby

from remory.history.estimate import CountTokens
from remory.history.messages import Message
from remory.search.hits import HEADING_TOKENS, Hit
from remory.search.index import Passage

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
