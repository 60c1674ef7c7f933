"""Telling which paths name one file, in a history that does not show the working folder."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from fnmatch import fnmatchcase

_MOST_PARTS = 16
"""Only the end of a deeper path is compared, so that the work stays linear."""
_MOST_GLOBS = 32
_LONGEST_GLOB = 200
# A path up to the last folder that only the shell knows, as in `~/`, `$REPO/` or `$(pwd)/`.
_UNKNOWN_FOLDER = re.compile(r"\A(?:.*/)?(?:~|[^/$]*+\$)[^/]*+/")
_ALTERNATIVES = re.compile(r"\{[^{},]*+,[^{}]*+\}")

_Parts = tuple[str, ...]


class KnownFiles:
    """The files that a history names by their absolute paths."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._ending_with: dict[_Parts, set[_Parts]] = defaultdict(set)
        for parts in map(_parts_of, filter(posixpath.isabs, paths)):
            for ending in _endings(parts):
                self._ending_with[ending].add(parts)

    def are_same(self, one: str, other: str, *, texts_agree: bool = False) -> bool:
        """Tell whether two paths surely name one file.

        A bare `utils.py` may be in any folder, so it is `/app/utils.py` only if `texts_agree`.
        """
        if posixpath.isabs(one) == posixpath.isabs(other):
            return posixpath.normpath(one) == posixpath.normpath(other)
        relative, absolute = sorted((one, other), key=posixpath.isabs)
        if relative.startswith("../") or _UNKNOWN_FOLDER.match(relative):
            return False
        parts = _parts_of(relative)
        is_only_match = self._ending_with.get(parts) == {_parts_of(absolute)}
        return is_only_match and (len(parts) > 1 or texts_agree)


class LatestChanges:
    """The position at which each file may last have changed, by itself or with its folder."""

    def __init__(self) -> None:
        self._of_any_file = 0
        self._of_path: dict[_Parts, int] = {}
        self._of_ending: dict[_Parts, int] = {}
        self._of_glob: dict[_Parts, int] = {}

    def add(self, path: str, position: int) -> None:
        """Record a change to a file, a folder or a glob's matches. `.` stands for every file."""
        path = _ALTERNATIVES.sub("*", path)
        parts = _parts_of(path)
        while parts and not parts[-1].strip("*"):
            parts = parts[:-1]
        is_glob = any(sign in path for sign in "*?")
        if not parts or (is_glob and len(path) > _LONGEST_GLOB):
            self._of_any_file = max(self._of_any_file, position)
        elif is_glob:
            self._add_glob(parts, position)
        else:
            self._of_path[parts] = max(position, self._of_path.get(parts, 0))
            for ending in _endings(parts):
                self._of_ending[ending] = max(position, self._of_ending.get(ending, 0))

    def of(self, file: str) -> int:
        """Return the latest position at which the file may have changed, or else 0."""
        parts = _parts_of(file)
        positions = [self._of_any_file]
        for depth in range(1, len(parts) + 1):
            place = parts[:depth]
            positions.append(self._of_ending.get(place, 0))
            positions += [self._of_path.get(ending, 0) for ending in _endings(place)]
            positions += [at for glob, at in self._of_glob.items() if _matches(place, glob)]
        return max(positions)

    def _add_glob(self, glob: _Parts, position: int) -> None:
        self._of_glob[glob] = max(position, self._of_glob.pop(glob, 0))
        if len(self._of_glob) > _MOST_GLOBS:
            oldest_at = self._of_glob.pop(next(iter(self._of_glob)))
            self._of_any_file = max(self._of_any_file, oldest_at)


def may_be_same_file(one: str, other: str) -> bool:
    """One of the paths may be relative to a folder that the history does not show."""
    shorter, longer = sorted((_parts_of(one), _parts_of(other)), key=len)
    return shorter in _endings(longer)


def _parts_of(path: str) -> _Parts:
    """Return `("/", "app", "a.py")` for `/app/a.py`, and `("a.py",)` for `../a.py` or `~/a.py`."""
    path = _UNKNOWN_FOLDER.sub("./", path.replace("\\", "/"))
    names = [name for name in posixpath.normpath(path).split("/") if name not in ("", ".", "..")]
    root = ["/"] if posixpath.isabs(path) else []
    return tuple((root + names)[-_MOST_PARTS:])


def _endings(parts: _Parts) -> list[_Parts]:
    return [parts[start:] for start in range(len(parts))]


def _matches(place: _Parts, glob: _Parts) -> bool:
    """Compare from the right, since either may be relative."""
    return all(map(fnmatchcase, reversed(place), reversed(glob)))
