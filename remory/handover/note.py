"""Writing a handover note from anchors, as in the CoReMem method, and reading one back."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath

from remory.handover.anchors import Anchor, Kind
from remory.handover.paths import same_path
from remory.history.secrets import mask_secrets
from remory.history.shorten import one_line

MOST_CHARACTERS = 1200
_HEADINGS: dict[Kind, str] = {
    "changed": "Files changed:",
    "check": "Checks:",
    "read": "Read, newest first:",
}
_LONGEST_ANCHOR = 300
_FILES_SHARE = 2 / 3
"""The share of the note that changed files may fill, where more would push out a check."""
_HEADER_CHARACTERS = 100
# Where anchors would be dropped, a long folder is named once, like a shell's variable.
_ROOT_VARIABLE = "$R"
_ROOT_ASSIGNMENT = "R="
# What follows a path in its line, such as ` (10-40)`.
_PATH_DETAIL = re.compile(r" \([\w-]+\)$")


@dataclass(frozen=True, kw_only=True)
class Handover:
    """What the next task should know of the earlier ones. Get it from `Client.handover`."""

    text: str
    """At most 1,200 characters, for the next task's prompt. It is empty if the repository has no
    session."""
    repository: str | None
    sessions: list[str]
    """The sessions that it was made from, newest first."""
    anchors: list[Anchor]
    """The anchors that `text` names, in its order."""
    omitted: int
    """How many more did not fit."""

    def __str__(self) -> str:
        return self.text


def merge(newest_first: Iterable[Sequence[Anchor]]) -> list[Anchor]:
    """Merge the anchors of several sessions.

    The newest entry for a path or a command wins, and a file that has since been deleted is not
    offered to read.
    """
    merged: dict[Kind, dict[str, Anchor]] = {kind: {} for kind in _HEADINGS}
    deleted: set[str] = set()
    for anchors in newest_first:
        for anchor in anchors:
            if anchor.kind != "read" or anchor.target not in deleted:
                merged[anchor.kind].setdefault(anchor.target, anchor)
        deleted |= {each.target for each in merged["changed"].values() if each.detail == "deleted"}
    return [anchor for of_kind in merged.values() for anchor in of_kind.values()]


def write_note(
    anchors: Sequence[Anchor],
    sessions: Sequence[str] = (),
    repository: str | None = None,
    commit: str | None = None,
    outcome: str | None = None,
) -> Handover:
    """Write a note with as many of the anchors as fit.

    Whole anchors are dropped from the end. One that is too long for a line is passed over.
    """
    facts = {"Repository": repository, "Commit": commit, "Outcome": outcome or _outcome_of(anchors)}
    header = [
        f"{name}: {one_line(mask_secrets(fact), _HEADER_CHARACTERS)}"
        for name, fact in facts.items()
        if fact
    ]
    usable = [each for each in anchors if _fits_on_a_line(each)]
    text, kept = _fit_to_cap(header, usable, root="")

    root = _costliest_folder(usable) if len(kept) < len(usable) else ""
    if root:
        text_with_root, kept_with_root = _fit_to_cap(
            [*header, _ROOT_ASSIGNMENT + root], usable, root
        )
        if len(kept_with_root) > len(kept):
            text = text_with_root
            kept = kept_with_root
    return Handover(
        text=text,
        repository=repository,
        sessions=list(sessions),
        anchors=kept,
        omitted=len(anchors) - len(kept),
    )


def targets_in(note: str) -> tuple[set[str], set[str]]:
    """Return the paths and the commands that a note's text names."""
    paths = set()
    commands = set()
    heading = ""
    root = _ROOT_VARIABLE  # Until a line gives it a value, it stands for itself.
    for line in note.splitlines():
        entry = line.removeprefix("- ").replace(_ROOT_VARIABLE, root)
        if line.startswith(_ROOT_ASSIGNMENT):
            root = line.removeprefix(_ROOT_ASSIGNMENT)
        elif not line.startswith("- "):
            heading = line
        elif heading == _HEADINGS["check"]:
            commands.add(entry.rsplit(" -> ", 1)[0])
        elif heading in _HEADINGS.values():
            paths.add(_PATH_DETAIL.sub("", entry))
    return paths, commands


def _fits_on_a_line(anchor: Anchor) -> bool:
    return len(_line(anchor)) <= _LONGEST_ANCHOR and anchor.target.isprintable()


def _fit_to_cap(
    header: Sequence[str], anchors: Sequence[Anchor], root: str
) -> tuple[str, list[Anchor]]:
    """Return the note's text, and the anchors that found room in it."""
    check_lines = [_line(anchor, root) for anchor in anchors if anchor.kind == "check"]
    checks_length = len("\n".join(["", _HEADINGS["check"], *check_lines]))
    kept_for_checks = min(checks_length, MOST_CHARACTERS * (1 - _FILES_SHARE))

    lines = list(header)
    kept: list[Anchor] = []
    for kind, heading in _HEADINGS.items():
        limit = MOST_CHARACTERS - kept_for_checks if kind == "changed" else MOST_CHARACTERS
        section: list[str] = []
        for anchor in anchors:
            if anchor.kind != kind or _repeats_a_path(anchor, kept):
                continue
            line = _line(anchor, root)
            if len("\n".join([*lines, heading, *section, line])) > limit:
                break
            section.append(line)
            kept.append(anchor)
        if section:
            lines += [heading, *section]
    return "\n".join(lines), kept


def _repeats_a_path(anchor: Anchor, kept: Sequence[Anchor]) -> bool:
    if anchor.kind == "check":
        return False
    return any(each.kind == anchor.kind and same_path(each.target, anchor.target) for each in kept)


def _costliest_folder(anchors: Sequence[Anchor]) -> str:
    """Return the folder whose name takes up most of the note, or nothing if none can be named."""
    if any(_ROOT_VARIABLE in anchor.target for anchor in anchors):
        return ""
    characters_saved: Counter[str] = Counter()
    for anchor in anchors:
        if anchor.kind == "check" or not anchor.target.startswith("/"):
            continue
        for parent in PurePosixPath(anchor.target).parents:
            folder = str(parent)
            if len(folder) > 2 * len(_ROOT_VARIABLE):
                characters_saved[folder] += len(folder) - len(_ROOT_VARIABLE)
    return max(characters_saved, key=lambda folder: characters_saved[folder], default="")


def _line(anchor: Anchor, root: str = "") -> str:
    target = anchor.target
    if root:
        target = re.sub(rf"{re.escape(root)}(?=[/ ]|$)", _ROOT_VARIABLE, target)
    if not anchor.detail:
        return f"- {target}"
    if anchor.kind == "check":
        return f"- {target} -> {anchor.detail}"
    return f"- {target} ({anchor.detail})"


def _outcome_of(anchors: Sequence[Anchor]) -> str:
    """Say how the last check ended, since a history does not say whether its task was solved."""
    if not anchors:
        return "no file was changed or read, and no check was run"
    checks = [each for each in anchors if each.kind == "check"]
    if not checks:
        return "not stated; no check was run"
    of_newest_session = [each for each in checks if each.session == checks[0].session]
    last = max(of_newest_session, key=lambda each: each.position)
    ending, _, _ = last.detail.partition(";")
    return f"not stated; last check: {ending}"
