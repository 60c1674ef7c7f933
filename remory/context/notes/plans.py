"""Notes of the agent's plan: its todo list as it last stood, and the latest plan that it wrote."""

import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from remory.context.notes.note import Fragment, Note, Section, fading, paragraphs, prose
from remory.context.notes.step import Step
from remory.history.shorten import one_line

_OPEN_ITEM = 150.0
_CLOSED_ITEM = 1.5
_WRITTEN_PLAN = 8.0
_LONGEST_ITEM = 400

_PLANNING_TOOL = re.compile(
    r"todo(?!ist)|to_do|checklist|task_?(?:tracker|create|update|list)|(?:update|set|write|create)_?plan"
    r"|plan_?mode",
    re.IGNORECASE,
)
_TEXT_KEYS = ("content", "step", "title", "subject", "task", "text", "name", "item", "description")
_STATUS_KEYS = ("status", "state")
_ID_KEYS = ("id", "taskId", "task_id", "todo_id")
_LIST_KEY = re.compile(r"todo|task|item|step|plan|list|update|change|entries", re.IGNORECASE)
_CLOSED = ("completed", "complete", "done", "cancelled", "canceled", "deleted", "x")
_CHECKBOX = re.compile(r"^[ \t]*(?:[-*] |\d+\. )?\[([ xX-])\] +(.+)", re.MULTILINE)
_NEW_ID = re.compile(r'(?:#|\b(?:task_?)?id"?: ?"?)([\w-]+)', re.IGNORECASE)


class _Item(NamedTuple):
    text: str
    status: str


def is_planning(step: Step) -> bool:
    """Tell whether a step only keeps the agent's plan, so that its note is made here."""
    if not _PLANNING_TOOL.search(step.exchange.call.name) or step.status == "failed":
        return False
    listed = _whole_list(step)
    # A list in an unknown form is better shown as the call that it was.
    is_understood = any(_text_of(each) or _id_of(each) for each in listed)
    return (
        is_understood or _clears_the_list(step) or _is_one_item(step) or bool(_written_plan(step))
    )


def plan_notes(steps: Sequence[Step], ages: Sequence[int]) -> Iterator[Note]:
    items: dict[str, _Item] = {}
    listed_at = 0
    written: Step | None = None
    for step in filter(is_planning, steps):
        if _written_plan(step):
            written = step
            continue
        # A list that is changed item by item is whole in no one message.
        if not items or _replaces_the_list(step):
            listed_at = step.exchange.call_at
        items = _updated(items, step)

    if written:
        at = written.exchange.call_at
        weight = _WRITTEN_PLAN * fading(ages[at], 15)
        body = prose(_written_plan(written), weight, half_length=2000)
        heading = Fragment(f"- (#{at}) ")
        yield Note(
            section=Section.PLAN, position=at, heading=heading, body=body, offers=paragraphs(body)
        )
    for index, item in enumerate(items.values()):
        weight = _CLOSED_ITEM * fading(ages[listed_at], 20)
        if item.status.lower() not in _CLOSED:
            weight = _OPEN_ITEM * fading(index, 20)
        line = Fragment(
            f"- [{one_line(item.status, 20)}] {one_line(item.text, _LONGEST_ITEM)}", weight
        )
        yield Note(section=Section.PLAN, position=listed_at, heading=line, offers=[[line]])


def _updated(items: dict[str, _Item], step: Step) -> dict[str, _Item]:
    if _clears_the_list(step):
        return {}
    if _replaces_the_list(step):
        items = {}
    changes = _whole_list(step)
    if not changes:
        created = _NEW_ID.search(step.output)
        new_id = created[1] if created else f"new {len(items)}"
        changes = [{**step.arguments, "id": _id_of(step.arguments) or new_id}]
    for index, fields in enumerate(changes):
        key = _id_of(fields) or str(index)
        earlier = items.get(key, _Item("", "pending"))
        is_ticked = fields.get("done") is True or fields.get("completed") is True
        stated = next((fields[name] for name in _STATUS_KEYS if fields.get(name)), earlier.status)
        text = _text_of(fields) or earlier.text
        if text:
            items[key] = _Item(text, "done" if is_ticked else str(stated))
    return items


def _text_of(fields: dict[str, Any]) -> str:
    return next((fields[name] for name in _TEXT_KEYS if isinstance(fields.get(name), str)), "")


def _id_of(fields: dict[str, Any]) -> str:
    return next((str(fields[name]) for name in _ID_KEYS if name in fields), "")


def _replaces_the_list(step: Step) -> bool:
    """Items that have no text only change the status of those that are there."""
    return any(map(_text_of, _whole_list(step))) and not step.arguments.get("merge")


def _clears_the_list(step: Step) -> bool:
    return len(step.arguments) == 1 and any(
        value == [] and _LIST_KEY.search(key) for key, value in step.arguments.items()
    )


def _whole_list(step: Step) -> list[dict[str, Any]]:
    """Return the items of a list that the call gives as JSON or as Markdown's checkboxes."""
    for key, value in step.arguments.items():
        # One item's labels are a list too.
        holds_items = isinstance(value, list) and value and _LIST_KEY.search(key)
        if holds_items and not _is_one_item(step):
            return [each if isinstance(each, dict) else {"text": str(each)} for each in value]
        if isinstance(value, str) and key != "plan" and not _is_one_item(step):
            boxes = _CHECKBOX.findall(value)
            if boxes:
                return [{"text": text, "done": mark in "xX"} for mark, text in boxes]
    return []


def _is_one_item(step: Step) -> bool:
    changes_one = _id_of(step.arguments) and any(key in step.arguments for key in _STATUS_KEYS)
    return bool(changes_one) or "taskId" in step.arguments or "subject" in step.arguments


def _written_plan(step: Step) -> str:
    plan = step.arguments.get("plan")
    return plan if isinstance(plan, str) else ""
