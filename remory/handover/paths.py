"""Comparing the paths that an agent wrote, with no file system to look at."""

import re
from fnmatch import fnmatchcase

_NOT_A_REPOSITORY_FILE = re.compile(
    r"^/(?:tmp|dev|var/tmp)/"
    r"|[$`{]"  # The shell would have expanded it, so the real path is not known.
    r"|^\.\.?$"
    r"|\.(?:bak|orig|rej|pyc|log|tmp)$"
    r"|__pycache__"
)


def same_path(one: str, other: str) -> bool:
    """Return whether two paths name one file.

    Agents name a file both from the repository's root and from the file system's. So an absolute
    path equals a relative one that it ends with, unless that is a bare name.
    """
    if one == other:
        return True
    longer = one if len(one) > len(other) else other
    shorter = other if len(one) > len(other) else one
    return longer.endswith(f"/{shorter}") and longer.startswith("/") and "/" in shorter


def covers(pattern: str, path: str) -> bool:
    """Return whether a command's operand (a file, a folder or a glob) takes in the path."""
    return (
        pattern == "."
        or same_path(pattern, path)
        or path.startswith(f"{pattern}/")
        or fnmatchcase(path, pattern)
    )


def is_repository_file(path: str) -> bool:
    """Return whether a path may be the repository's own, and not a temporary file or litter."""
    return not _NOT_A_REPOSITORY_FILE.search(path)
