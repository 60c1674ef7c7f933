"""Keeping the texts of files up to date with the agent's later edits, or marking them as old."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from remory.context.notes.file_edits import (
    Replacement,
    is_written_as_asked,
    replacements,
    whole_content,
)
from remory.context.notes.file_paths import KnownFiles, LatestChanges, may_be_same_file
from remory.context.notes.file_rewrites import unseen_changes
from remory.context.notes.step import Step
from remory.history.messages import Message
from remory.ledger.actions import actions_of, words_of
from remory.ledger.effects import effects_of

# The last word of a tool that shows a file's text, unlike `get_file_info` or `get_diagnostics`.
_VIEWERS = {"read", "view", "open", "cat", "load", "show", "file", "text", "content", "contents"}
# Any other argument beside the path may choose a part, and tools have many names for those.
_KEYS_THAT_CHOOSE_NO_PART = {
    *("command", "encoding", "description", "explanation", "reason", "summary", "thought"),
    *("security_risk", "task_progress"),
}
_MOST_VIEWS_OF_A_NAME = 10
"""Older views of files of one name are not kept up to date, so that the work stays linear."""
_MOST_EDITS_APPLIED = 40
_MOST_EDITS_TRIED = 400
"""Each try searches the whole view, even if it fails."""
_MOST_CHARACTERS_REPEATED = 4000
"""Without a limit, each edit that replaces every occurrence could double a view."""
# A viewer may cut a long file short, or say only that it has not changed.
_SHOWS_A_PART = re.compile(
    r"truncated|elided|omitted|clipped|more lines|showing (?:lines|the first)|too (?:long|large)"
    r"|unchanged|not changed|already (?:been )?read",
    re.IGNORECASE,
)


def follow_files(history: Sequence[Message], steps: Sequence[Step]) -> None:
    """Tell each view of a file what the rest of the history has made of that file."""
    views = _Views(steps)
    for step in steps:
        views.follow_changes(step)
        if step.has_ended_well:
            views.add(step)
    views.doubt_those_not_followed()

    unseen = unseen_changes(history, steps)
    for step in steps:
        view = step.written or step
        for file in _files_quoted(view):
            # A linter's notice can come with the very result that it outdates.
            _doubt(view, unseen.of(file), since=view.position)


class _Views:
    """The latest views of each file, by its name without the folder."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._known = KnownFiles(file for step in steps for file in _files_quoted(step))
        self._texts: dict[str, list[Step]] = defaultdict(list)
        # What edits put in is kept apart, so that a run of them cannot push out the file's text.
        self._passages: dict[str, list[Step]] = defaultdict(list)
        self._changes = LatestChanges()
        self._followed_until: dict[Step, int] = {}

    def add(self, step: Step) -> None:
        """Remember what a step has read or written, and compare a read with the earlier views."""
        for file in step.files:
            for view in self._of(file):
                self._compare(view, step)
            self._remember(step, self._texts[posixpath.basename(file)])
        step.written = _view_of_written(step)
        if step.written:
            by_name = self._texts if whole_content(step) else self._passages
            self._remember(step.written, by_name[posixpath.basename(step.action.target)])
        elif not step.files and _files_quoted(step):
            # The notes quote such a call as it was made.
            self._followed_until[step] = step.position

    def follow_changes(self, step: Step) -> None:
        """Tell the earlier views of each file that a step writes to."""
        # An edit that fails changes nothing, but `sed -i ... && pytest` may fail after its change.
        if not step.has_ended_well and step.action.kind != "command":
            return
        for file in _files_changed(step):
            self._changes.add(file, step.position)
            for view in self._of(file):
                if step.has_ended_well and self._is_change_to(view, step, file):
                    _bring_up_to_date(view, step)
                elif any(may_be_same_file(file, each) for each in view.files):
                    view.doubted_at = step.position

    def doubt_those_not_followed(self) -> None:
        for view, position in self._followed_until.items():
            for file in _files_quoted(view):
                _doubt(view, self._changes.of(file), since=position + 1)

    def _of(self, file: str) -> list[Step]:
        name = posixpath.basename(file)
        return self._texts[name] + self._passages[name]

    def _remember(self, view: Step, earlier: list[Step]) -> None:
        earlier[:] = [each for each in earlier if not each.is_replaced] + [view]
        if len(earlier) > _MOST_VIEWS_OF_A_NAME:
            self._followed_until.setdefault(earlier.pop(0), view.position)

    def _is_change_to(self, view: Step, change: Step, file: str) -> bool:
        if any(self._known.are_same(file, each) for each in view.files):
            return True
        is_likely = any(self._known.are_same(file, each, texts_agree=True) for each in view.files)
        first = next(replacements(change), None)
        return is_likely and first is not None and first.old in view.output

    def _compare(self, view: Step, read: Step) -> None:
        """Tell a view what a later read has found in its file."""
        if view is read or len(read.files) != 1 or len(view.files) != 1:
            return
        if read.action.folder != view.action.folder and not posixpath.isabs(read.files[0]):
            return
        files = read.files[0], view.files[0]
        if not self._known.are_same(*files, texts_agree=True):
            return
        is_sure = self._known.are_same(*files, texts_agree=read.output == view.output)
        is_whole = _asks_for_all(read)
        if is_sure and is_whole and _covers(read, view):
            view.is_replaced = True
        elif view.output in read.output:
            return
        elif (is_whole and not _SHOWS_A_PART.search(read.output)) or _lines_differ(read, view):
            view.doubted_at = read.position
            # A viewer may have stopped early without a word.
            view.is_contradicted |= is_sure and read.output not in view.output


def _doubt(view: Step, changed_at: int, since: int) -> None:
    if changed_at >= since:
        view.doubted_at = max(changed_at, view.doubted_at or 0)


def _files_quoted(step: Step) -> list[str]:
    """Return the files whose text is in a call or in its result."""
    if step.action.kind == "write":
        return [step.action.target]
    has_heredoc = step.action.kind == "command" and "<<" in step.action.target
    return _files_changed(step) if has_heredoc and not step.only_reads else step.files


def _files_changed(step: Step) -> list[str]:
    effects = [
        effect
        for action in actions_of(step.exchange.call)
        for effect in effects_of(action, step.exchange.result or {})
    ]
    return [effect.target for effect in effects if effect.kind == "write"]


def _view_of_written(step: Step) -> Step | None:
    """An agent edits a file that it has written without reading it, since it knows the text."""
    if step.status != "done" or step.action.kind != "write":
        return None
    content = whole_content(step)
    passages = [each.new for each in replacements(step)]
    text = content or (passages[0] if len(passages) == 1 else "")
    if not text.strip():
        return None
    return replace(
        step,
        files=[step.action.target],
        output=text.removesuffix("\n"),
        record=None,
        first_line_number=1 if content else None,
        edits=[],
        changed_at=None if is_written_as_asked(step) else step.position,
    )


def _asks_for_all(read: Step) -> bool:
    if read.action.kind != "read":
        return read.action.target.split() == ["cat", *read.files]
    words = words_of(str(read.arguments.get("command") or read.exchange.call.name))
    is_viewer = not _VIEWERS.isdisjoint(words[-1:]) and {"head", "tail"}.isdisjoint(words)
    given = {key for key, value in read.arguments.items() if value and value != read.action.target}
    return is_viewer and given <= _KEYS_THAT_CHOOSE_NO_PART


def _covers(read: Step, view: Step) -> bool:
    """A much shorter read may have been cut short in words that we do not know."""
    is_past_its_end = (view.first_line_number or 0) > read.output.count("\n") + 1
    return 2 * len(read.output) >= len(view.output) and not is_past_its_end


def _lines_differ(read: Step, view: Step) -> bool:
    """Tell whether two views differ in a numbered line, as they do after a script's edit."""
    if view.changed_at or not read.first_line_number or not view.first_line_number:
        return False
    # The last line may be the viewer's own.
    earlier = dict(enumerate(view.output.split("\n")[:-1], view.first_line_number))
    later = enumerate(read.output.split("\n")[:-1], read.first_line_number)
    return any(earlier.get(number, line) != line for number, line in later)


def _bring_up_to_date(view: Step, change: Step) -> None:
    is_certain = is_written_as_asked(change)
    if is_certain and whole_content(change) is not None and len(view.files) == 1:
        view.is_replaced = True
        return
    edits = list(replacements(change))
    view.num_edits_tried += len(edits)
    has_had_enough = (
        len(view.edits) + len(edits) > _MOST_EDITS_APPLIED
        or view.num_edits_tried > _MOST_EDITS_TRIED
    )
    if not is_certain or not edits or has_had_enough:
        view.changed_at = change.position
        return
    for edit in edits:
        # A view lacks its last line's break, which an edit may quote.
        text = f"{view.output}\n"
        if _can_apply(edit, text):
            view.output = text.replace(edit.old, edit.new).removesuffix("\n")
            view.edits.append(change.position)
        elif view.output.strip("\n") in edit.old and len(view.files) == 1:
            view.is_replaced = True
        else:
            view.changed_at = change.position


def _can_apply(edit: Replacement, text: str) -> bool:
    num_places = text.count(edit.old)
    if num_places <= 1 or not edit.is_everywhere:
        return num_places == 1
    return (num_places - 1) * (len(edit.new) - len(edit.old)) <= _MOST_CHARACTERS_REPEATED
