"""A set of paths that answers `same_path` and `covers` without comparing every pair."""

import re
from collections import defaultdict
from collections.abc import Iterable
from itertools import count, islice

from remory.handover.paths import covers

_MOST_PARTS = 32
"""A path is found by up to this many of its first or last parts."""
_LONGEST_GLOB = 300
_MOST_GLOB_TRIALS = 300_000
"""No index serves a glob. Once globs have been tried on this many paths, they match no more."""
_WILDCARD = re.compile(r"[*?\[]")


class PathIndex:
    """Paths, in the order in which they were last added."""

    def __init__(self) -> None:
        self._clock = count()
        self._added_at: dict[str, int] = {}
        # The inner dicts serve as sets that keep their order.
        self._by_ending: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._by_folder: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._glob_trials_left = _MOST_GLOB_TRIALS

    def add(self, path: str) -> None:
        self.discard(path)
        self._added_at[path] = next(self._clock)
        for group in self._groups_of(path):
            group[path] = None

    def discard(self, path: str) -> None:
        if self._added_at.pop(path, None) is not None:
            for group in self._groups_of(path):
                del group[path]

    def oldest_spelling(self, path: str) -> str | None:
        """Return the oldest path here that names the same file, if any does."""
        longer = islice(self._by_ending.get(path, ()), 1)
        spellings = [*self._same_or_shorter(path), *longer]
        return min(spellings, key=self._added_at.__getitem__, default=None)

    def covered_by(self, operand: str) -> set[str]:
        """Return the paths that a command's operand (a file, a folder or a glob) takes in."""
        if operand == ".":
            return set(self._added_at)
        return {
            *self._same_or_shorter(operand),
            *self._by_ending.get(operand, ()),
            *self._by_folder.get(operand, ()),
            *self._matching_glob(operand),
        }

    def _same_or_shorter(self, path: str) -> list[str]:
        return [each for each in (path, *_endings_of(path)) if each in self._added_at]

    def _matching_glob(self, glob: str) -> list[str]:
        wildcard = _WILDCARD.search(glob)
        if not wildcard or len(glob) > _LONGEST_GLOB:
            return []
        folder = glob[: wildcard.start()].rpartition("/")[0]
        paths: Iterable[str] = self._by_folder.get(folder, ()) if folder else self._added_at
        tried = list(islice(paths, self._glob_trials_left))
        self._glob_trials_left -= len(tried)
        return [path for path in tried if covers(glob, path)]

    def _groups_of(self, path: str) -> list[dict[str, None]]:
        endings = [self._by_ending[ending] for ending in _endings_of(path)]
        folders = [self._by_folder[folder] for folder in _folders_of(path)]
        return endings + folders


def _endings_of(path: str) -> list[str]:
    """Return an absolute path's relative spellings. A bare name is not one."""
    if not path.startswith("/"):
        return []
    parts = path.rsplit("/", _MOST_PARTS)
    return ["/".join(parts[start:]) for start in range(1, len(parts) - 1)]


def _folders_of(path: str) -> list[str]:
    parts = path.split("/", _MOST_PARTS)
    return ["/".join(parts[:end]) for end in range(1, len(parts))]
