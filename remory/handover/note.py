"""CoReMem's note: what the next task on a repository should know of the earlier ones."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from remory.handover.anchors import Anchor, Kind, same_path
from remory.history.shorten import one_line

MOST_CHARACTERS = 1200
_HEADINGS: dict[Kind, str] = {"changed": "Files changed:", "check": "Checks:", "read": "Read, newest first:"}
_LONGEST_ANCHOR = 300
_FILES_SHARE = 2 / 3
"""Of the note, where more files would push out a check."""
_HEADER_CHARACTERS = 100
_ROOT, _ROOT_IS = "$R", "R="
"""Where anchors would be dropped, a long folder is named once, as a shell would."""


@dataclass(frozen=True, kw_only=True)
class Handover:
    """Get it from `Client.handover`."""

    text: str
    """At most 1,200 characters, for the next task's prompt. Empty if the repository has no session."""
    repository: str | None
    sessions: list[str]
    """Those that it was made from, newest first."""
    anchors: list[Anchor]
    """Those that `text` names, in its order."""
    omitted: int
    """How many more did not fit."""

    def __str__(self) -> str:
        return self.text


def merge(newest_first: Iterable[Sequence[Anchor]]) -> list[Anchor]:
    """The newest entry for a path or a command wins, and a file that has since been deleted is not offered to read."""
    merged: dict[Kind, dict[str, Anchor]] = {kind: {} for kind in _HEADINGS}
    deleted: set[str] = set()
    for anchors in newest_first:
        for anchor in anchors:
            if anchor.kind != "read" or anchor.target not in deleted:
                merged[anchor.kind].setdefault(anchor.target, anchor)
        deleted |= {each.target for each in merged["changed"].values() if each.detail == "deleted"}
    return [anchor for anchors in merged.values() for anchor in anchors.values()]


def write_note(
    anchors: Sequence[Anchor],
    sessions: Sequence[str] = (),
    repository: str | None = None,
    commit: str | None = None,
    outcome: str | None = None,
) -> Handover:
    """Whole anchors are dropped from the end. One too long for a line of the note is passed over."""
    facts = {"Repository": repository, "Commit": commit, "Outcome": outcome or _outcome_of(anchors)}
    lines = [f"{name}: {one_line(fact, _HEADER_CHARACTERS)}" for name, fact in facts.items() if fact]
    usable = [each for each in anchors if len(_line(each)) <= _LONGEST_ANCHOR and each.target.isprintable()]
    text, kept = _fitted(lines, usable, "")
    if len(kept) < len(usable) and (root := _root_of(usable)):
        text, kept = max(
            (text, kept), _fitted([*lines, f"{_ROOT_IS}{root}"], usable, root), key=lambda each: len(each[1])
        )
    return Handover(
        text=text, repository=repository, sessions=[*sessions], anchors=kept, omitted=len(anchors) - len(kept)
    )


def targets_in(note: str) -> tuple[set[str], set[str]]:
    """The paths and the commands that a note's text names."""
    paths, commands, heading, root = set(), set(), "", _ROOT
    for line in note.splitlines():
        target = line[2:].replace(_ROOT, root)
        if line.startswith(_ROOT_IS):
            root = line.removeprefix(_ROOT_IS)
        elif not line.startswith("- "):
            heading = line
        elif heading == _HEADINGS["check"]:
            commands.add(target.rsplit(" -> ", 1)[0])
        elif heading in _HEADINGS.values():
            paths.add(re.sub(r" \([\w-]+\)$", "", target))
    return paths, commands


def _fitted(header: Sequence[str], anchors: Sequence[Anchor], root: str) -> tuple[str, list[Anchor]]:
    checks = "\n".join(["", _HEADINGS["check"], *(_line(each, root) for each in anchors if each.kind == "check")])
    spared = min(len(checks), MOST_CHARACTERS * (1 - _FILES_SHARE))
    lines, kept = [*header], list[Anchor]()
    for kind, heading in _HEADINGS.items():
        limit, added = MOST_CHARACTERS - (spared if kind == "changed" else 0), [heading]
        for anchor in (each for each in anchors if each.kind == kind):
            if kind != "check" and any(each.kind == kind and same_path(each.target, anchor.target) for each in kept):
                continue
            if len("\n".join([*lines, *added, _line(anchor, root)])) > limit:
                break
            added.append(_line(anchor, root))
            kept.append(anchor)
        lines += added if len(added) > 1 else []
    return "\n".join(lines), kept


def _root_of(anchors: Sequence[Anchor]) -> str:
    """The folder whose name takes up most of the note."""
    paths = (PurePosixPath(each.target) for each in anchors if each.kind != "check" and each.target.startswith("/"))
    uses = Counter(str(folder) for path in paths for folder in path.parents if len(str(folder)) > 2 * len(_ROOT))
    if any(_ROOT in each.target for each in anchors):
        return ""
    return max(uses, key=lambda folder: uses[folder] * (len(folder) - len(_ROOT)), default="")


def _line(anchor: Anchor, root: str = "") -> str:
    target = re.sub(rf"{re.escape(root)}(?=[/ ]|$)", _ROOT, anchor.target) if root else anchor.target
    if not anchor.detail:
        return f"- {target}"
    return f"- {target} -> {anchor.detail}" if anchor.kind == "check" else f"- {target} ({anchor.detail})"


def _outcome_of(anchors: Sequence[Anchor]) -> str:
    """A history does not say whether its task was solved."""
    if not anchors:
        return "no file was changed or read, and no check was run"
    checks = [each for each in anchors if each.kind == "check"]
    if not checks:
        return "not stated; no check was run"
    last = max((each for each in checks if each.session == checks[0].session), key=lambda each: each.position)
    return f"not stated; last check: {last.detail.partition(';')[0]}"
