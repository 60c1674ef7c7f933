"""Which nodes merge into parents, so that a memory fits its budget. Arithmetic only."""

from collections.abc import Sequence
from dataclasses import dataclass

from remory.errors import BudgetError


@dataclass(frozen=True)
class Hierarchy:
    """A plan for merging nodes. They are numbered leaves first, then parents as they are made."""

    depths: tuple[int, ...]
    parents: tuple[tuple[int, ...], ...]
    """Each parent's children, oldest first."""
    frontier: tuple[int, ...]
    """The nodes that make up the memory, oldest first."""
    merged_short_runs: bool
    """Whether any merge had to go beyond the published rule."""

    @property
    def frontier_depths(self) -> tuple[int, ...]:
        return tuple(self.depths[node] for node in self.frontier)


def plan_hierarchy(
    leaf_depths: Sequence[int], *, ratio: int, max_nodes: int, allow_short_runs: bool = False
) -> Hierarchy:
    """Merge the leftmost run of `ratio` nodes of equal depth until `max_nodes` are left.

    The published rule fails when no such run exists. `allow_short_runs` goes on from there.
    """
    depths = list(leaf_depths)
    frontier = list(range(len(depths)))
    parents: list[tuple[int, ...]] = []
    merged_short_runs = False
    while len(frontier) > max_nodes:
        frontier_depths = [depths[node] for node in frontier]
        run = _leftmost_full_run(frontier_depths, ratio)
        if run is None:
            if not allow_short_runs or max_nodes < 1:
                raise BudgetError(
                    f"{len(frontier)} nodes cannot be merged into the {max_nodes} that fit"
                )
            surplus = len(frontier) - max_nodes
            run = _shallowest_run(frontier_depths, min(ratio, surplus + 1))
            merged_short_runs = True
        parents.append(tuple(frontier[run]))
        frontier[run] = [len(depths)]
        depths.append(max(frontier_depths[run]) + 1)
    return Hierarchy(tuple(depths), tuple(parents), tuple(frontier), merged_short_runs)


def _leftmost_full_run(depths: list[int], length: int) -> slice | None:
    start = 0
    for index, depth in enumerate(depths):
        if depth != depths[start]:
            start = index
        if index - start + 1 == length:
            return slice(start, index + 1)
    return None


def _shallowest_run(depths: list[int], length: int) -> slice:
    """Return the oldest of the least compressed runs, since every further merge loses detail."""
    starts = range(len(depths) - length + 1)
    start = min(starts, key=lambda index: max(depths[index : index + length]))
    return slice(start, start + length)
