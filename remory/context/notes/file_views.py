"""Keeping the texts of files up to date with the agent's later edits, or marking them as old."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from remory.context.notes.step import Step
from remory.ledger.actions import actions_of
from remory.ledger.effects import effects_of
from remory.ledger.shell import Program, programs_in

OLD_TEXT_KEYS = ("old_string", "old_str", "oldText", "oldString", "old_text")
_NEW_TEXT_KEYS = ("new_string", "new_str", "newText", "newString", "new_text")
_CONTENT_KEYS = ("content", "file_text", "contents")
_RANGE_KEYS = ("offset", "limit", "view_range", "start_line", "end_line", "line_range", "range")
_MOST_VIEWS_OF_A_FILE = 8
"""Older views of one file are not kept up to date, so that the work stays linear."""
_MOST_EDITS_APPLIED = 40
_MOST_EDITS_TRIED = 400
"""Each try searches the whole view, even if it fails."""
# These rewrite files that their arguments need not name.
_APPLIES_A_PATCH = ("patch", "git apply", "git am")
_REWRITERS = {
    *("git checkout", "git switch", "git restore", "git reset", "git stash", "git pull"),
    *("git merge", "git rebase", "git revert", "git cherry-pick", "cargo fmt", "black", "isort"),
    *("rustfmt", *_APPLIES_A_PATCH),
}
_REWRITING_WORDS = {"--fix", "--write", "format", "fmt", "-pi"}
_HARMLESS_WORDS = {"--check", "--dry-run", "--diff", "--help", "--staged", "list", "show"}
_ADDS_TO_A_FILE = re.compile("append|prepend|insert", re.IGNORECASE)
_FILE_NAME = re.compile(r"[^-*][^*]*\.[A-Za-z]\w*")


def follow_files(steps: Sequence[Step]) -> None:
    """Tell each view of a file what the later steps have made of that file."""
    views = _Views()
    for step in steps:
        views.follow_changes(step)
        if step.has_ended_well:
            views.add(step)
    _doubt_views_before_rewrites(steps)


class _Views:
    """The latest views of each file, by its name without the folder."""

    def __init__(self) -> None:
        self._texts: dict[str, list[Step]] = defaultdict(list)
        # What edits put in is kept apart, so that a run of them cannot push out the file's text.
        self._passages: dict[str, list[Step]] = defaultdict(list)

    def add(self, step: Step) -> None:
        """Remember what a step has read or written, and compare a read with the earlier views."""
        for file in step.files:
            for view in self._of(file):
                if _shows_all_of(step, view):
                    view.is_replaced = True
                elif _contradicts(step, view):
                    view.doubted_at = step.position
            _remember(step, self._texts[posixpath.basename(file)])
        step.written = _view_of_written(step)
        if step.written:
            by_name = self._texts if _whole_content(step) else self._passages
            _remember(step.written, by_name[posixpath.basename(step.action.target)])

    def follow_changes(self, step: Step) -> None:
        """Tell the earlier views of each file that a step writes to."""
        # An edit that fails changes nothing, but `sed -i ... && pytest` may fail after its change.
        if not step.has_ended_well and step.action.kind != "command":
            return
        for file in _files_changed(step):
            for view in self._of(file):
                if step.has_ended_well and any(_is_same_file(file, each) for each in view.files):
                    _bring_up_to_date(view, step)
                elif any(_may_be_same_file(file, each) for each in view.files):
                    view.doubted_at = step.position

    def _of(self, file: str) -> list[Step]:
        name = posixpath.basename(file)
        return self._texts[name] + self._passages[name]


def _remember(view: Step, earlier: list[Step]) -> None:
    earlier[:] = [*earlier[-_MOST_VIEWS_OF_A_FILE:], view]


def _view_of_written(step: Step) -> Step | None:
    """An agent edits a file that it has written without reading it, since it knows the text."""
    if step.status != "done" or step.action.kind != "write":
        return None
    content = _whole_content(step)
    passages = [new for _, new, _ in _replacements(step.arguments)]
    text = content or (passages[0] if len(passages) == 1 else "")
    if not text.strip():
        return None
    return replace(
        step,
        files=[step.action.target],
        output=text.rstrip("\n"),
        record=None,
        first_line_number=1 if content else None,
        edits=[],
    )


def _whole_content(step: Step) -> str | None:
    """Return the text with which a call replaces all of a file, if it does that."""
    if _ADDS_TO_A_FILE.search(f"{step.exchange.call.name} {step.arguments.get('mode')}"):
        return None
    contents = (step.arguments.get(key) for key in _CONTENT_KEYS)
    return next((each for each in contents if isinstance(each, str)), None)


def _doubt_views_before_rewrites(steps: Sequence[Step]) -> None:
    """Mark the views that came before a checkout, a patch or a formatter's run."""
    any_file_at = 0
    named_at: dict[str, int] = {}
    for step in reversed(steps):
        view = step.written or step
        for file in view.files:
            later = max(any_file_at, named_at.get(posixpath.basename(file), 0))
            view.doubted_at = max(later, view.doubted_at or 0) or None
        if step.action.kind != "command":
            continue
        for program in filter(_rewrites_files, programs_in(step.action.target)):
            files = [word for word in program.arguments if _FILE_NAME.fullmatch(word)]
            if not files or program.name in _APPLIES_A_PATCH:
                any_file_at = max(any_file_at, step.position)
            for file in files:
                named_at.setdefault(posixpath.basename(file), step.position)


def _rewrites_files(program: Program) -> bool:
    if program.only_reads or not _HARMLESS_WORDS.isdisjoint(program.arguments):
        return False
    if program.name == "git checkout" and "-b" in program.arguments:
        return False
    return program.name in _REWRITERS or not _REWRITING_WORDS.isdisjoint(program.arguments)


def _shows_all_of(step: Step, view: Step) -> bool:
    """Tell whether a step has read the whole of the one file that an earlier view showed."""
    if view is step or len(step.files) != 1 or len(view.files) != 1:
        return False
    if step.action.folder != view.action.folder and not posixpath.isabs(step.files[0]):
        return False
    if step.action.kind == "read":
        is_whole = not any(step.arguments.get(key) for key in _RANGE_KEYS)
    else:
        is_whole = step.action.target.split() == ["cat", *step.files]
    # A viewer may cut a long file short, or say only that it has not changed.
    is_past_its_end = (view.first_line_number or 0) > step.output.count("\n") + 1
    is_complete = 2 * len(step.output) >= len(view.output) and not is_past_its_end
    return is_whole and is_complete and _is_same_file(step.files[0], view.files[0])


def _contradicts(step: Step, view: Step) -> bool:
    """Tell whether two views differ in a numbered line, as they do after a script's edit."""
    if view.edits or not step.first_line_number or not view.first_line_number:
        return False
    if len(step.files) != 1 or step.files != view.files:
        return False
    # The last line may be the viewer's own.
    earlier = dict(enumerate(view.output.split("\n")[:-1], view.first_line_number))
    later = enumerate(step.output.split("\n")[:-1], step.first_line_number)
    return any(earlier.get(number, line) != line for number, line in later)


def _files_changed(step: Step) -> list[str]:
    effects = [
        effect
        for action in actions_of(step.exchange.call)
        for effect in effects_of(action, step.exchange.result or {})
    ]
    return [effect.target for effect in effects if effect.kind == "write"]


def _is_same_file(one: str, other: str) -> bool:
    """`utils.py` and `tests/utils.py` are two files, unless the agent has changed its folder."""
    if posixpath.isabs(one) == posixpath.isabs(other):
        return posixpath.normpath(one) == posixpath.normpath(other)
    return _may_be_same_file(one, other)


def _may_be_same_file(one: str, other: str) -> bool:
    """One of the paths may be relative to a folder that the history does not show."""
    shorter, longer = sorted((posixpath.normpath(one), posixpath.normpath(other)), key=len)
    return longer == shorter or longer.endswith(f"/{shorter}")


def _bring_up_to_date(view: Step, change: Step) -> None:
    is_certain = change.status == "done" and change.action.kind == "write"
    if is_certain and _whole_content(change) is not None and len(view.files) == 1:
        view.is_replaced = True
        return
    replacements = list(_replacements(change.arguments))
    view.num_edits_tried += len(replacements)
    has_had_enough = (
        len(view.edits) >= _MOST_EDITS_APPLIED or view.num_edits_tried > _MOST_EDITS_TRIED
    )
    if not is_certain or not replacements or has_had_enough:
        view.changed_at = change.position
        return
    for old, new, is_everywhere in replacements:
        if view.output.count(old) == 1 or (is_everywhere and old in view.output):
            view.output = view.output.replace(old, new)
            view.edits.append(change.position)
        elif view.output in old and len(view.files) == 1:
            view.is_replaced = True
        else:
            view.changed_at = change.position


def _replacements(arguments: dict[str, Any]) -> Iterator[tuple[str, str, bool]]:
    """Yield an edit's old and new texts, and whether it replaces every occurrence."""
    listed = arguments.get("edits")
    for edit in listed if isinstance(listed, list) else [arguments]:
        if not isinstance(edit, dict):
            continue
        for old_key, new_key in zip(OLD_TEXT_KEYS, _NEW_TEXT_KEYS, strict=True):
            old = edit.get(old_key)
            new = edit.get(new_key)
            if old and isinstance(old, str) and isinstance(new, str):
                yield old, new, edit.get("replace_all") is True
